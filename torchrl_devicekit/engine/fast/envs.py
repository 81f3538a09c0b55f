"""Our base envs, and stock ``GymEnv``, ``GymWrapper`` and ``SerialEnv``, stepped without TensorDicts."""

from __future__ import annotations

import numpy as np
import torch
from torchrl.data import NonTensor
from torchrl.envs import EnvBase, GymEnv, GymWrapper, SerialEnv, TransformedEnv

from torchrl_devicekit.compat import torchrl_compat
from torchrl_devicekit.compat.gymnasium_compat import get_reset_buffer, get_sub_envs, has_sub_envs
from torchrl_devicekit.core.arrays import Arrays
from torchrl_devicekit.core.devices import HOST, is_host
from torchrl_devicekit.core.dtypes import to_array, to_env_flags, to_numpy_dtype
from torchrl_devicekit.core.flat import Flat, Value, as_tensor
from torchrl_devicekit.engine.base_envs import BaseSteps, build_env_fallback, env_fast_path
from torchrl_devicekit.engine.placement import Placement, join_reads
from torchrl_devicekit.engine.stepper import Stepper
from torchrl_devicekit.libs.common.host_env import HostEnv, require_input
from torchrl_devicekit.libs.gymnasium import stock
from torchrl_devicekit.libs.gymnasium.env import GymnasiumEnv
from torchrl_devicekit.libs.pettingzoo.env import PettingZooEnv
from torchrl_devicekit.transforms.chain import flatten_specs, iter_transforms


@env_fast_path(HostEnv, GymnasiumEnv, PettingZooEnv)
def build_array_steps(env: EnvBase, placement: Placement, arrays: stock.StockEnv | None = None) -> BaseSteps | None:
    """Fast path for an env that ``arrays`` can step. The default is the ``runner`` of a ``HostEnv``."""
    runner = arrays or env.runner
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

    return BaseSteps(step, reset, actions) if arrays is None else BaseSteps(step, reset, actions, arrays.is_current)


@env_fast_path(GymEnv, GymWrapper)
def build_gym_wrapper(env: GymWrapper, placement: Placement) -> BaseSteps | None:
    """Fast path for ``GymEnv`` and ``GymWrapper``. Falls back unless it is certain to give the wrapper's own data."""
    return build_array_steps(env, placement, stock.StockEnv(env)) if stock.can_step_directly(env) else None


@env_fast_path(SerialEnv)
def build_serial_env(env: SerialEnv, placement: Placement) -> BaseSteps | None:
    """Fast path for a ``SerialEnv`` of alike sub-envs that have fast paths, under any transforms of their own."""
    entries = stock.describe_entries(env, batch_dims=1)
    if len(env.batch_size) != 1 or not is_host(env.device) or entries is None:
        return None
    envs = get_sub_envs(env)
    alike = [sub_env for sub_env in envs if stock.describe_entries(sub_env) == entries]
    steppers = list(filter(None, map(_build_stepper, alike)))
    if len(steppers) < len(envs):
        return None
    # As in SerialEnv, each env's latest values are kept in the specs' dtypes.
    latest: Arrays = {
        key: np.zeros((len(envs), *shape), to_numpy_dtype(dtype))
        for key, (shape, dtype) in entries.items()
        if key in (*env.observation_keys, *env.reward_keys, *env.done_keys)
    }
    first_keys, flags = list(env.observation_keys), list(env.done_keys)
    reads = join_reads([stepper.reads for stepper in steppers])

    def step(inputs: Flat) -> Flat:
        if "_step" in inputs:
            return build_env_fallback(env, placement).step(inputs)
        given = inputs if reads is None else {key: inputs[key] for key in reads if key in inputs}
        for index, stepper in enumerate(steppers):
            _store(latest, index, stepper.step({key: _select(value, index) for key, value in given.items()}))
        return {key: array.copy() for key, array in latest.items()}

    def reset(inputs: Flat) -> Flat:
        # A later transform, such as VecNorm, also counts the envs that are not reset: they must be the stock ones.
        if (buffer := get_reset_buffer(env)) is None:
            return build_env_fallback(env, placement).reset(inputs)
        firsts = {key: to_array(buffer.get(key)) for key in first_keys}
        for index, stepper in enumerate(steppers):
            masks = {key: _select(value, index) for key, value in inputs.items()}
            if "_reset" not in masks or masks["_reset"].any():
                _store(firsts, index, stepper.reset(masks))
        outputs = {key: array.copy() for key, array in firsts.items()}
        return outputs | {key: np.zeros_like(latest[key]) for key in flags}

    def is_current() -> bool:
        return has_sub_envs(env, envs) and all(stepper.is_current() for stepper in steppers)

    return BaseSteps(step, reset, reads, is_current) if env.reset_keys == ["_reset"] else None


def _build_stepper(sub_env: EnvBase) -> Stepper | None:
    base, transforms = sub_env, []
    if type(sub_env) is TransformedEnv:
        base, transforms = sub_env.base_env, list(iter_transforms(sub_env.transform, by_hooks=True))
    is_plain = is_host(sub_env.device) and not torchrl_compat.has_own_hooks(sub_env)
    if not is_plain or not Stepper.takes(sub_env, base, transforms):
        return None
    stepper = Stepper(Placement(sub_env, HOST), base, transforms, [])
    return None if any(part is base for part in stepper.fallbacks) else stepper


def _store(latest: Arrays, index: int, outputs: Flat) -> None:
    for key, value in outputs.items():
        if key in latest:
            latest[key][index] = to_array(value) if isinstance(value, torch.Tensor) else value


def _select(value: Value, index: int) -> Value:
    return value[index, ...] if type(value) is np.ndarray else value[index]
