"""Simulators: a base env as two functions over flat dicts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tensordict import TensorDictBase
from torchrl.data import NonTensor
from torchrl.envs import EnvBase

from torchrl_devicekit.compat import torchrl_compat
from torchrl_devicekit.core.dtypes import marked_rows, to_array
from torchrl_devicekit.core.flat import Flat
from torchrl_devicekit.core.keys import Key
from torchrl_devicekit.engine.placement import Placement, as_tensor
from torchrl_devicekit.libs.common.host_env import HostEnv, require_input
from torchrl_devicekit.libs.gymnasium.env import GymnasiumEnv
from torchrl_devicekit.libs.pettingzoo.env import PettingZooEnv
from torchrl_devicekit.transforms.chain import leaf_specs


@dataclass
class Simulator:
    """Each function returns new entries: all of the specs' outputs, but no reward from a reset."""

    step: Callable[[Flat], Flat]
    #: Its argument is empty, or has the masks of the envs to reset.
    reset: Callable[[Flat], Flat]
    #: The keys that a step looks at; ``None`` for the adapter, which is handed all.
    reads: Sequence[Key] | None = None
    #: Whether what it was built from is still as it was.
    is_current: Callable[[], bool] = lambda: True


Form = Callable[[Any, Placement], Simulator | None]

_FORMS: dict[type, Form] = {}


def register_simulator(kind: type, form: Form) -> None:
    """Give base envs of exactly this type a lean form. It may return ``None`` for one that it cannot step."""
    _FORMS[kind] = form


def simulator_for(env: EnvBase, placement: Placement) -> Simulator:
    """The lean form of ``env``, or else its adapter."""
    form = _FORMS.get(type(env))
    return (form and not torchrl_compat.has_own_hooks(env) and form(env, placement)) or adapter(env, placement)


def adapter(env: EnvBase, placement: Placement) -> Simulator:
    """Steps any TorchRL env through its own hooks."""
    shapes = {key: spec.shape for key, spec in leaf_specs(env.full_done_spec).items()}

    def completed(result: TensorDictBase) -> Flat:
        outputs = placement.flatten(result)
        if all(key in outputs and outputs[key].shape == shape for key, shape in shapes.items()):
            return outputs
        placement.run(torchrl_compat.complete_done, env, result)
        return placement.flatten(result)

    def step(inputs: Flat) -> Flat:
        return completed(placement.run(torchrl_compat.step_base_env, env, placement.nest(inputs)))

    def reset(inputs: Flat) -> Flat:
        return completed(placement.run(torchrl_compat.reset_base_env, env, placement.nest(inputs) if inputs else None))

    return Simulator(step, reset)


def over_arrays(env: Any, placement: Placement, arrays: Any = None) -> Simulator | None:
    """The form of an env whose ``arrays`` has ``step(inputs)`` and ``reset(mask)`` over NumPy arrays."""
    arrays, actions, rows = arrays or env.runner, list(env.action_keys), placement.batch_size.numel()
    if any(
        isinstance(spec, NonTensor) for spec in leaf_specs(env.full_observation_spec, env.full_action_spec).values()
    ):
        return None

    def step(inputs: Flat) -> Flat:
        if "_step" in inputs:
            return adapter(env, placement).step(inputs)
        for key in actions:
            if type(inputs.get(key)) is not np.ndarray:
                inputs = {**inputs, key: to_array(require_input(inputs, key))}
        return placement.run(arrays.step, inputs)

    def reset(inputs: Flat) -> Flat:
        mask = inputs.get("_reset")
        return placement.run(arrays.reset, None if mask is None else marked_rows(as_tensor(mask), rows))

    return Simulator(step, reset, actions)


register_simulator(HostEnv, over_arrays)
register_simulator(GymnasiumEnv, over_arrays)
register_simulator(PettingZooEnv, over_arrays)
