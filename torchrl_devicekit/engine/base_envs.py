"""A base env as two functions over flat dicts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from tensordict import TensorDictBase
from torchrl.data import NonTensor
from torchrl.envs import EnvBase

from torchrl_devicekit.compat import torchrl_compat
from torchrl_devicekit.core.arrays import Array, Arrays
from torchrl_devicekit.core.dtypes import to_array, to_env_flags
from torchrl_devicekit.core.flat import Flat, as_tensor
from torchrl_devicekit.core.keys import Key
from torchrl_devicekit.engine.placement import Placement
from torchrl_devicekit.libs.common.host_env import HostEnv, require_input
from torchrl_devicekit.libs.gymnasium.env import GymnasiumEnv
from torchrl_devicekit.libs.pettingzoo.env import PettingZooEnv
from torchrl_devicekit.transforms.chain import flatten_specs


@dataclass
class BaseSteps:
    """Each function returns new entries: all of the specs' outputs, but no reward from a reset."""

    step: Callable[[Flat], Flat]
    #: Its argument is empty, or has the masks of the envs to reset.
    reset: Callable[[Flat], Flat]
    #: The keys that a step looks at; ``None`` for the fallback, which is handed all.
    reads: Sequence[Key] | None = None
    #: Returns ``False`` once the env has changed so that these steps must be built anew.
    is_current: Callable[[], bool] = lambda: True


class ArraySteps(Protocol):
    """Steps a base env over NumPy arrays, as ``BatchRunner`` and ``StockEnv`` do."""

    def step(self, inputs: Arrays, /) -> Arrays:
        """Take a step with these actions, and return the entries of ``"next"``."""

    def reset(self, mask: Array | None, /) -> Arrays:
        """Reset the envs that ``mask`` marks, or all, and return the first entries."""


FastPath = Callable[[EnvBase, Placement], BaseSteps | None]

_FAST_PATHS: dict[type, FastPath] = {}


def register_env_fast_path(kind: type, fast_path: FastPath) -> None:
    """Give base envs of exactly this type a fast path. It may return ``None`` for one that it cannot step."""
    _FAST_PATHS[kind] = fast_path


def build_base_steps(env: EnvBase, placement: Placement) -> BaseSteps:
    """Return the fast path of ``env``, or else its fallback."""
    fast_path = _FAST_PATHS.get(type(env))
    steps = fast_path(env, placement) if fast_path and not torchrl_compat.has_own_hooks(env) else None
    return steps or build_env_fallback(env, placement)


def build_env_fallback(env: EnvBase, placement: Placement) -> BaseSteps:
    """Step any TorchRL env through its own ``_step`` and ``_reset``."""
    shapes = {key: spec.shape for key, spec in flatten_specs(env.full_done_spec).items()}

    def complete(result: TensorDictBase) -> Flat:
        outputs = placement.flatten(result)
        if all(key in outputs and outputs[key].shape == shape for key, shape in shapes.items()):
            return outputs
        placement.run(torchrl_compat.complete_done, env, result)
        return placement.flatten(result)

    def step(inputs: Flat) -> Flat:
        return complete(placement.run(torchrl_compat.step_base_env, env, placement.nest(inputs)))

    def reset(inputs: Flat) -> Flat:
        return complete(placement.run(torchrl_compat.reset_base_env, env, placement.nest(inputs) if inputs else None))

    return BaseSteps(step, reset)


def build_array_steps(env: EnvBase, placement: Placement, arrays: ArraySteps | None = None) -> BaseSteps | None:
    """Fast path for an env that ``arrays`` can step. The default is the ``runner`` of a ``HostEnv``."""
    runner: ArraySteps = arrays or env.runner
    actions, count = list(env.action_keys), placement.batch_size.numel()
    specs = flatten_specs(env.full_observation_spec, env.full_action_spec)
    if any(isinstance(spec, NonTensor) for spec in specs.values()):
        return None

    def step(inputs: Flat) -> Flat:
        if "_step" in inputs:
            return build_env_fallback(env, placement).step(inputs)
        for key in actions:
            if type(inputs.get(key)) is not np.ndarray:
                inputs = {**inputs, key: to_array(require_input(inputs, key))}
        return placement.run(runner.step, inputs)

    def reset(inputs: Flat) -> Flat:
        mask = inputs.get("_reset")
        return placement.run(runner.reset, None if mask is None else to_env_flags(as_tensor(mask), count))

    return BaseSteps(step, reset, actions)


register_env_fast_path(HostEnv, build_array_steps)
register_env_fast_path(GymnasiumEnv, build_array_steps)
register_env_fast_path(PettingZooEnv, build_array_steps)
