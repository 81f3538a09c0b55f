"""What a TorchRL env is made of: its base envs, and the transforms between each of them and the policy."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import gymnasium
import torch
from gymnasium.vector import VectorEnv
from tensordict import TensorDictBase
from torchrl.envs import DeviceCastTransform, DTypeCastTransform, EnvBase, SerialEnv, Transform

from torchrl_devicekit.compat import gymnasium_compat
from torchrl_devicekit.core.arrays import Arrays
from torchrl_devicekit.core.devices import HOST
from torchrl_devicekit.core.dtypes import to_array
from torchrl_devicekit.core.keys import Key
from torchrl_devicekit.core.layers import list_layers
from torchrl_devicekit.env import DeviceEnv
from torchrl_devicekit.libs.gymnasium.env import GymnasiumEnv
from torchrl_devicekit.transforms import DoubleToFloat, FloatAction
from torchrl_devicekit.transforms.chain import is_env_cast, iter_transforms

#: Transforms that promise to change a value's dtype or device and nothing else.
CASTS = (DeviceCastTransform, DTypeCastTransform, DoubleToFloat, FloatAction)


@dataclass
class Branch:
    """A base env, the transforms that its data meets in order, and its index in the whole env's batch."""

    base: EnvBase
    transforms: list[Transform]
    env_index: tuple[int, ...]


def list_branches(env: EnvBase) -> list[Branch]:
    """Return a branch for each sub-env of a ``SerialEnv`` that has started. Any other env has one branch."""
    base, transforms = unwrap(env)
    if not isinstance(base, SerialEnv) or base.is_closed:
        return [Branch(base, transforms, ())]
    return [
        Branch(inner.base, inner.transforms + transforms, (index, *inner.env_index))
        for index, sub_env in enumerate(gymnasium_compat.get_sub_envs(base))
        for inner in list_branches(sub_env)
    ]


def unwrap(env: EnvBase) -> tuple[EnvBase, list[Transform]]:
    """Return the base env under all ``TransformedEnv`` layers, and their transforms, innermost first."""
    *wrappers, base = list_layers(env)
    return base, [transform for layer in reversed(wrappers) for transform in iter_transforms(layer.transform)]


def iter_placements(env: EnvBase) -> Iterator[tuple[Transform, torch.device]]:
    """Yield each transform of ``env`` with the device of the data that reaches it. Sub-envs are not entered."""
    base, transforms = unwrap(env)
    device = base.device or HOST
    for transform in transforms:
        yield transform, device
        if is_env_cast(transform):
            device = torch.device(transform.device)


def find_gym_env(wrapper: object) -> Any:
    """Return the first Gymnasium env that ``wrapper`` wraps. TorchRL's wrappers keep theirs under a private name."""
    if isinstance(wrapper, DeviceEnv):
        # Its fast path steps the Gymnasium env directly, so no frame of the base env shows.
        wrapper = getattr(wrapper, "base_env", None)
    values = [*getattr(wrapper, "__dict__", {}).values()]
    if isinstance(wrapper, GymnasiumEnv):
        wrapped = getattr(wrapper, "gym_env", None)  # Absent if it crashed while it was built.
        values = wrapped if isinstance(wrapped, list) else [wrapped]
    return next((value for value in values if isinstance(value, (gymnasium.Env, VectorEnv))), None)


def find_tensors(tensordict: object) -> dict[Key, torch.Tensor]:
    """Return the tensors in a tensordict by key, leaving out those that cannot be stacked."""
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


def copy_to_arrays(tensordict: object) -> Arrays:
    """Return a NumPy copy of each tensor in a tensordict."""
    return {key: to_array(value).copy() for key, value in find_tensors(tensordict).items()}


def iter_state(root: object) -> Iterator[tuple[str, torch.Tensor, bool]]:
    """Yield the name of each tensor that a module holds, the tensor, and whether ``.to()`` moves it."""
    modules = root.named_modules() if isinstance(root, torch.nn.Module) else [("", root)]
    for prefix, module in modules:
        prefix += "." * bool(prefix)
        if isinstance(module, torch.nn.Module):
            for name, tensor in (*module.named_buffers(recurse=False), *module.named_parameters(recurse=False)):
                if not torch.nn.parameter.is_lazy(tensor):
                    yield prefix + name, tensor, True
        for name, value in getattr(module, "__dict__", {}).items():
            if isinstance(value, torch.Tensor):
                yield prefix + name, value, False
