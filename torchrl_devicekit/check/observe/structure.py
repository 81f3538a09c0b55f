"""What a TorchRL env is made of: its simulators, and the transforms between each and the policy."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import gymnasium
import torch
from gymnasium.vector import VectorEnv
from tensordict import TensorDictBase
from torchrl.envs import DeviceCastTransform, DTypeCastTransform, EnvBase, SerialEnv, Transform, TransformedEnv

from torchrl_devicekit.core.devices import HOST
from torchrl_devicekit.core.dtypes import Arrays, Key, to_array
from torchrl_devicekit.env import DeviceEnv
from torchrl_devicekit.libs.gymnasium import GymnasiumEnv
from torchrl_devicekit.transforms import DoubleToFloat, FloatAction
from torchrl_devicekit.transforms.chain import is_env_cast, iter_transforms

#: Transforms that promise to change a value's dtype or device and nothing else.
CASTS = (DeviceCastTransform, DTypeCastTransform, DoubleToFloat, FloatAction)


@dataclass
class Branch:
    """A base env, the transforms that its data meets in order, and its index in the whole env's batch."""

    base: EnvBase
    chain: list[Transform]
    row: tuple[int, ...]


def branches(env: EnvBase) -> list[Branch]:
    """One branch for each member of a ``SerialEnv`` that has started, and otherwise just one."""
    base, chain = peel(env)
    lists = [value for value in vars(base).values() if isinstance(value, list)] if isinstance(base, SerialEnv) else []
    members = next((value for value in lists if value and all(isinstance(item, EnvBase) for item in value)), None)
    if members is None:
        return [Branch(base, chain, ())]
    return [
        Branch(inner.base, inner.chain + chain, (index, *inner.row))
        for index, member in enumerate(members)
        for inner in branches(member)
    ]


def peel(env: EnvBase) -> tuple[EnvBase, list[Transform]]:
    """The env under all ``TransformedEnv`` layers, and their transforms."""
    chain: list[Transform] = []
    while isinstance(env, TransformedEnv):
        chain[:0] = iter_transforms(env.transform)
        env = env.base_env
    return env, chain


def sides(env: EnvBase) -> Iterator[tuple[Transform, torch.device]]:
    """Each transform outside any batch, with the device of the data that reaches it."""
    base, chain = peel(env)
    device = base.device or HOST
    for transform in chain:
        yield transform, device
        if is_env_cast(transform):
            device = torch.device(transform.device)


def wrapped_gym_env(holder: object) -> Any:
    """The first Gymnasium env that a wrapper holds. TorchRL's keep theirs under a private name."""
    if isinstance(holder, DeviceEnv):  # Its fast path steps the simulator without a call to the base env.
        holder = getattr(holder, "base_env", None)
    values = [*getattr(holder, "__dict__", {}).values()]
    if isinstance(holder, GymnasiumEnv):
        wrapped = getattr(holder, "gym_env", None)  # Absent if it crashed while it was built.
        values = wrapped if isinstance(wrapped, list) else [wrapped]
    return next((value for value in values if isinstance(value, (gymnasium.Env, VectorEnv))), None)


def tensors(tensordict: object) -> dict[Key, torch.Tensor]:
    """The tensors in a tensordict by key, leaving out those that cannot be stacked."""
    found: dict[Key, torch.Tensor] = {}
    if isinstance(tensordict, TensorDictBase):
        for key in tensordict.keys(True, True):
            try:
                value = tensordict.get(key)
            except (RuntimeError, KeyError):
                continue
            if isinstance(value, torch.Tensor) and not value.is_nested:
                found[key] = value
    return found


def snapshot(tensordict: object) -> Arrays:
    """A copy of a tensordict's tensors on the host."""
    return {key: to_array(value).copy() for key, value in tensors(tensordict).items()}


def state_of(holder: object) -> Iterator[tuple[str, torch.Tensor, bool]]:
    """The name of each tensor that a module holds, the tensor, and whether ``.to()`` moves it."""
    modules = holder.named_modules() if isinstance(holder, torch.nn.Module) else [("", holder)]
    for prefix, module in modules:
        prefix += "." * bool(prefix)
        if isinstance(module, torch.nn.Module):
            for name, tensor in (*module.named_buffers(recurse=False), *module.named_parameters(recurse=False)):
                if not torch.nn.parameter.is_lazy(tensor):
                    yield prefix + name, tensor, True
        for name, value in getattr(module, "__dict__", {}).items():
            if isinstance(value, torch.Tensor):
                yield prefix + name, value, False
