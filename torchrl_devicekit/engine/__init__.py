"""The one loop that steps every env, over a simulator, a stage for each transform, and the steps of a policy.

Each of the three kinds has a table from exact type to lean form, and an adapter for everything else.
"""

from torchrl_devicekit.engine.batch import Batch
from torchrl_devicekit.engine.loop import RolloutState, run
from torchrl_devicekit.engine.placement import Placement
from torchrl_devicekit.engine.policy import PolicySteps
from torchrl_devicekit.engine.stepper import Stepper
from torchrl_devicekit.engine.stock_stepper import StockStepper

__all__ = ["Batch", "Placement", "PolicySteps", "RolloutState", "Stepper", "StockStepper", "run"]
