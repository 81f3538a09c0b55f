"""An env's public calls, as calls of the engine."""

from __future__ import annotations

from typing import Any

from tensordict import TensorDict, TensorDictBase

from torchrl_devicekit import upstream
from torchrl_devicekit.engine import PolicySteps, Position, Stepper, run
from torchrl_devicekit.engine.recorder import joined
from torchrl_devicekit.flat import Flat, nest
from torchrl_devicekit.transfer import move_tensordict


def accepts(stepper: Stepper, tensordict: TensorDictBase) -> bool:
    """Whether this is an ordinary input. Partial steps, lazy stacks and mistakes are left to TorchRL."""
    return (
        type(tensordict) is TensorDict
        and tensordict.batch_size == stepper.site.batch_size
        and tensordict.device in (None, stepper.site.device)
        and not tensordict.is_locked
        and "_step" not in upstream.entries(tensordict)
    )


def reset(stepper: Stepper) -> TensorDictBase:
    """As ``EnvBase.reset()``."""
    return _delivered(stepper, stepper.reset())


def outcome(stepper: Stepper, tensordict: TensorDictBase) -> TensorDictBase:
    """Take a step, and return the entries of ``"next"``."""
    return _delivered(stepper, stepper.step(stepper.inputs(tensordict)))


def step_and_maybe_reset(stepper: Stepper, tensordict: TensorDictBase) -> tuple[TensorDictBase, TensorDictBase]:
    """As ``EnvBase.step_and_maybe_reset``."""
    site = stepper.site
    stored = tensordict if tensordict.device is not None else move_tensordict(tensordict, site.env.device)
    given = stepper.inputs(stored)

    def record(row: Flat, outputs: Flat) -> None:
        nonlocal stored
        if row is given:
            upstream.entries(stored)["next"] = nest(outputs, site.batch_size, site.device, site.groups)
        else:
            stored = site.nest(joined(row, outputs))

    following, _ = stepper.advance(given, record, restart=True, deliver=True)
    return stored, site.nest(following)


def rollout(stepper: Stepper, policy: Any, start: TensorDictBase | None, steps: int, stop: bool) -> TensorDictBase:
    """As ``EnvBase.rollout``, from ``start`` or else from a reset."""
    site = stepper.site
    position = Position(stepper.reset() if start is None else site.flatten(start))
    act = PolicySteps(policy, site, stepper)
    return run(stepper, act, position, steps, stop_at_done=stop, continues=False).on(site.device)


def _delivered(stepper: Stepper, flat: Flat) -> TensorDictBase:
    if stepper.crosses:
        stepper.site.fetch(flat)
    return stepper.site.nest(flat)
