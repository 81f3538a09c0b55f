"""Stock ``GymEnv``, ``GymWrapper`` and ``SerialEnv``, stepped past their TensorDicts. All else stays theirs."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torchrl.envs import EnvBase, GymEnv, GymWrapper, SerialEnv, TransformedEnv

from torchrl_devicekit.compat import torchrl_compat
from torchrl_devicekit.compat.gymnasium_compat import has_members, members, reset_buffer
from torchrl_devicekit.core.arrays import Arrays
from torchrl_devicekit.core.devices import HOST, is_host
from torchrl_devicekit.core.dtypes import numpy_dtype, to_array
from torchrl_devicekit.core.flat import Flat
from torchrl_devicekit.engine.base_envs import Simulator, adapter, over_arrays, register_simulator
from torchrl_devicekit.engine.placement import Placement
from torchrl_devicekit.engine.stepper import Stepper
from torchrl_devicekit.libs.gymnasium import stock
from torchrl_devicekit.transforms.chain import iter_transforms


def gym_wrapper(env: GymWrapper, placement: Placement) -> Simulator | None:
    """Only where the data is certain to be the wrapper's own."""
    if not stock.can_step_directly(env):
        return None
    arrays = stock.StockEnv(env)
    simulator = over_arrays(env, placement, arrays)
    if simulator is not None:
        simulator.is_current = arrays.is_current
    return simulator


def serial_env(env: SerialEnv, placement: Placement) -> Simulator | None:
    """For members that are alike and have a lean simulator, each under any transforms of its own."""
    entries = stock.describe_entries(env, batch_dims=1)
    if len(env.batch_size) != 1 or not is_host(env.device) or entries is None:
        return None
    envs = members(env)
    steppers = [
        stepper for member in envs if stock.describe_entries(member) == entries and (stepper := _stepper(member))
    ]
    if len(steppers) < len(envs):
        return None
    # As in SerialEnv, each env's latest values are kept in the specs' dtypes.
    rows: Arrays = {
        key: np.zeros((len(envs), *shape), numpy_dtype(dtype))
        for key, (shape, dtype) in entries.items()
        if key in (*env.observation_keys, *env.reward_keys, *env.done_keys)
    }
    first_keys, flags = list(env.observation_keys), list(env.done_keys)
    own_reads = [stepper.reads for stepper in steppers]
    reads = None if None in own_reads else list({key: None for keys in own_reads for key in keys or ()})

    def step(inputs: Flat) -> Flat:
        if "_step" in inputs:
            return adapter(env, placement).step(inputs)
        given = inputs if reads is None else {key: inputs[key] for key in reads if key in inputs}
        for index, stepper in enumerate(steppers):
            _keep(rows, index, stepper.step({key: _row(value, index) for key, value in given.items()}))
        return {key: array.copy() for key, array in rows.items()}

    def reset(inputs: Flat) -> Flat:
        # A later transform, such as VecNorm, also counts the rows that are not reset: they must be the stock ones.
        if (buffer := reset_buffer(env)) is None:
            return adapter(env, placement).reset(inputs)
        firsts = {key: to_array(buffer.get(key)) for key in first_keys}
        for index, stepper in enumerate(steppers):
            masks = {key: _row(value, index) for key, value in inputs.items()}
            if "_reset" not in masks or masks["_reset"].any():
                _keep(firsts, index, stepper.reset(masks))
        outputs = {key: array.copy() for key, array in firsts.items()}
        return outputs | {key: np.zeros_like(rows[key]) for key in flags}

    def is_current() -> bool:
        return has_members(env, envs) and all(stepper.is_current() for stepper in steppers)

    return Simulator(step, reset, reads, is_current) if env.reset_keys == ["_reset"] else None


def _stepper(member: EnvBase) -> Stepper | None:
    transformed = type(member) is TransformedEnv
    base, transforms = (
        (member.base_env, list(iter_transforms(member.transform, by_hooks=True))) if transformed else (member, [])
    )
    if (
        not is_host(member.device)
        or torchrl_compat.has_own_hooks(member)
        or not Stepper.takes(member, base, transforms)
    ):
        return None
    stepper = Stepper(Placement(member, HOST), base, transforms, [])
    return None if any(part is base for part in stepper.adapted) else stepper


def _keep(rows: Arrays, index: int, outputs: Flat) -> None:
    for key, value in outputs.items():
        if key in rows:
            rows[key][index] = to_array(value) if isinstance(value, torch.Tensor) else value


def _row(value: Any, index: int) -> Any:
    return value[index, ...] if type(value) is np.ndarray else value[index]


register_simulator(GymEnv, gym_wrapper)
register_simulator(GymWrapper, gym_wrapper)
register_simulator(SerialEnv, serial_env)
