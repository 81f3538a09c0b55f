"""The one loop that steps every env. Its parts are the base env, each transform, and each module of the policy.

For each kind of part, a registry maps an exact type to its fast path. Any other part takes the fallback, which calls
its own code with a TensorDict. docs/engine.md has more.
"""

from torchrl_devicekit.engine.loop import RolloutState, run
from torchrl_devicekit.engine.placement import Placement
from torchrl_devicekit.engine.policy import PolicySteps
from torchrl_devicekit.engine.recorder import Batch
from torchrl_devicekit.engine.stepper import Stepper, StockStepper

__all__ = ["Batch", "Placement", "PolicySteps", "RolloutState", "Stepper", "StockStepper", "run"]
