"""An env's public calls, as calls of the engine."""

from __future__ import annotations

from tensordict import TensorDict, TensorDictBase

from torchrl_devicekit.compat import tensordict_compat
from torchrl_devicekit.compat.torchrl_compat import Policy
from torchrl_devicekit.core.flat import Flat, nest
from torchrl_devicekit.core.transfer import move_tensordict
from torchrl_devicekit.engine import PolicySteps, RolloutState, Stepper, run
from torchrl_devicekit.engine.recorder import join_step


def accepts(stepper: Stepper, tensordict: TensorDictBase) -> bool:
    """Whether this is an ordinary input. Partial steps, lazy stacks and mistakes are left to TorchRL."""
    return (
        type(tensordict) is TensorDict
        and tensordict.batch_size == stepper.placement.batch_size
        and tensordict.device in (None, stepper.placement.device)
        and not tensordict.is_locked
        and "_step" not in tensordict_compat.get_entries(tensordict)
    )


def reset(stepper: Stepper) -> TensorDictBase:
    """As ``EnvBase.reset()``."""
    return _deliver(stepper, stepper.reset())


def take_step(stepper: Stepper, tensordict: TensorDictBase) -> TensorDictBase:
    """Take a step, and return the entries of ``"next"``."""
    outputs = stepper.step(data := stepper.read_inputs(tensordict))
    _store_derived(stepper, data, tensordict)
    return _deliver(stepper, outputs)


def step_and_maybe_reset(stepper: Stepper, tensordict: TensorDictBase) -> tuple[TensorDictBase, TensorDictBase]:
    """As ``EnvBase.step_and_maybe_reset``."""
    placement = stepper.placement
    stored = tensordict if tensordict.device is not None else move_tensordict(tensordict, placement.env.device)
    given = stepper.read_inputs(stored)

    def record(data: Flat, outputs: Flat) -> None:
        nonlocal stored
        if data is given:
            _store_derived(stepper, data, stored)
            tensordict_compat.get_entries(stored)["next"] = nest(
                outputs, placement.batch_size, placement.device, placement.groups
            )
        else:
            stored = placement.nest(join_step(data, outputs))

    following, _ = stepper.advance(given, record, restart=lambda reset: reset(), deliver=True)
    return stored, placement.nest(following)


def rollout(stepper: Stepper, policy: Policy, start: TensorDictBase | None, steps: int, stop: bool) -> TensorDictBase:
    """As ``EnvBase.rollout``, from ``start`` or else from a reset."""
    placement = stepper.placement
    state = RolloutState(stepper.admit(stepper.reset() if start is None else placement.flatten(start)))
    act = PolicySteps(policy, placement, stepper)
    return run(stepper, act, state, steps, stop_at_done=stop, continues=False).on(placement.device)


def _store_derived(stepper: Stepper, data: Flat, tensordict: TensorDictBase) -> None:
    if stepper.derived:
        tensordict.update(_deliver(stepper, {key: data[key] for key in stepper.derived}))


def _deliver(stepper: Stepper, flat: Flat) -> TensorDictBase:
    if stepper.uses_device:
        stepper.placement.fetch(flat)
    return stepper.placement.nest(flat)
