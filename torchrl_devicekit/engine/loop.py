"""The loop behind every rollout and every batch."""

from __future__ import annotations

from torchrl_devicekit.core.flat import Flat
from torchrl_devicekit.engine.batch import Batch
from torchrl_devicekit.engine.policy import PolicySteps
from torchrl_devicekit.engine.recorder import Recorder
from torchrl_devicekit.engine.stepper import Stepper
from torchrl_devicekit.engine.stock_stepper import StockStepper

_FIRST_CAPACITY = 256


class RolloutState:
    """The inputs from which an env can go on; ``None`` while it steps, and once anything else has moved it."""

    def __init__(self, row: Flat | None = None) -> None:
        self.row = row


def run(
    stepper: Stepper | StockStepper,
    policy: PolicySteps,
    position: RolloutState,
    steps: int,
    *,
    stop_at_done: bool = False,
    continues: bool = True,
) -> Batch:
    """Act for ``steps`` steps from ``position``, which stays true whatever is raised.

    Unless the run ``continues`` later, an episode that ends at the last step is not restarted.
    """
    recorder = Recorder(stepper.placement, min(steps, _FIRST_CAPACITY) if stop_at_done else steps)
    assert position.row is not None
    advance, record, following = stepper.advance, recorder.add, stepper.admit(position.row)
    acts, restart = policy.runs, None if stop_at_done else policy.around_reset
    for remaining in range(steps - 1, -1, -1):
        row = following.copy()
        for act in acts:
            act(row)
        position.row = None
        following, ended = advance(row, record, restart if continues or remaining else None)
        if ended:
            break
        position.row = following
    return recorder.finish()
