"""An env's public calls, as calls of the engine."""

from __future__ import annotations

from typing import Any

from tensordict import TensorDict, TensorDictBase

from torchrl_devicekit.compat import tensordict_compat
from torchrl_devicekit.core.flat import Flat, nest
from torchrl_devicekit.core.transfer import move_tensordict
from torchrl_devicekit.engine import PolicySteps, RolloutState, Stepper, run
from torchrl_devicekit.engine.recorder import joined


def accepts(stepper: Stepper, tensordict: TensorDictBase) -> bool:
    """Whether this is an ordinary input. Partial steps, lazy stacks and mistakes are left to TorchRL."""
    return (
        type(tensordict) is TensorDict
        and tensordict.batch_size == stepper.placement.batch_size
        and tensordict.device in (None, stepper.placement.device)
        and not tensordict.is_locked
        and "_step" not in tensordict_compat.entries(tensordict)
    )


def reset(stepper: Stepper) -> TensorDictBase:
    """As ``EnvBase.reset()``."""
    return _delivered(stepper, stepper.reset())


def outcome(stepper: Stepper, tensordict: TensorDictBase) -> TensorDictBase:
    """Take a step, and return the entries of ``"next"``."""
    return _delivered(stepper, stepper.step(stepper.inputs(tensordict)))


def step_and_maybe_reset(stepper: Stepper, tensordict: TensorDictBase) -> tuple[TensorDictBase, TensorDictBase]:
    """As ``EnvBase.step_and_maybe_reset``."""
    placement = stepper.placement
    stored = tensordict if tensordict.device is not None else move_tensordict(tensordict, placement.env.device)
    given = stepper.inputs(stored)

    def record(row: Flat, outputs: Flat) -> None:
        nonlocal stored
        if row is given:
            tensordict_compat.entries(stored)["next"] = nest(
                outputs, placement.batch_size, placement.device, placement.groups
            )
        else:
            stored = placement.nest(joined(row, outputs))

    following, _ = stepper.advance(given, record, restart=True, deliver=True)
    return stored, placement.nest(following)


def rollout(stepper: Stepper, policy: Any, start: TensorDictBase | None, steps: int, stop: bool) -> TensorDictBase:
    """As ``EnvBase.rollout``, from ``start`` or else from a reset."""
    placement = stepper.placement
    position = RolloutState(stepper.reset() if start is None else placement.flatten(start))
    act = PolicySteps(policy, placement, stepper)
    return run(stepper, act, position, steps, stop_at_done=stop, continues=False).on(placement.device)


def _delivered(stepper: Stepper, flat: Flat) -> TensorDictBase:
    if stepper.crosses:
        stepper.placement.fetch(flat)
    return stepper.placement.nest(flat)
