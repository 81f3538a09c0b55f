"""The loop behind every rollout and every batch."""

from __future__ import annotations

from torchrl_devicekit.core.flat import Flat
from torchrl_devicekit.engine.policy import PolicySteps
from torchrl_devicekit.engine.recorder import Batch, Recorder
from torchrl_devicekit.engine.stepper import Stepper, StockStepper

_FIRST_CAPACITY = 256


class RolloutState:
    """The inputs of an env's next step. They are ``None`` during a step, and so after one that was interrupted."""

    def __init__(self, data: Flat | None = None) -> None:
        self.data = data


def run(
    stepper: Stepper | StockStepper,
    policy: PolicySteps,
    state: RolloutState,
    steps: int,
    *,
    stop_at_done: bool = False,
    continues: bool = True,
) -> Batch:
    """Act for ``steps`` steps from ``state``, which stays true whatever is raised.

    Its data must have passed ``stepper.admit``. Unless the run ``continues`` later, an episode that ends at the last
    step is not restarted.
    """
    recorder = Recorder(stepper.placement, min(steps, _FIRST_CAPACITY) if stop_at_done else steps)
    assert state.data is not None
    advance, record, following = stepper.advance, recorder.add, state.data
    acts, restart = policy.runs, None if stop_at_done else policy.around_reset
    for remaining in range(steps - 1, -1, -1):
        data = following.copy()
        for act in acts:
            act(data)
        state.data = None
        following, ended = advance(data, record, restart if continues or remaining else None)
        if ended:
            break
        state.data = following
    return recorder.finish()
