"""Specs for Gymnasium spaces."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torchrl.data import Binary, Categorical, Composite, MultiCategorical, MultiOneHot, NonTensor, OneHot, TensorSpec

from torchrl_devicekit.core.devices import HOST, DeviceLike, host_default, resolve_device
from torchrl_devicekit.core.dtypes import PORTABLE, SIGNED, Key, numpy_dtype, torch_dtype
from torchrl_devicekit.core.flat import as_key
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.specs.box import box_spec
from torchrl_devicekit.specs.convert import narrow_spec

Space = spaces.Space[Any]

#: Spaces whose samples change in size or structure.
RAGGED = (spaces.Sequence, spaces.Graph, spaces.OneOf)
_ATTRIBUTES = frozenset({"shape", "device", "dtype", "space"})


def spec_from_space(
    space: Space, *, device: DeviceLike | None = None, categorical_action_encoding: bool = False
) -> TensorSpec:
    """Return the spec of a Gymnasium space.

    Without ``device`` it is on the host and keeps the space's floats; with one, they are float32 and their bounds
    round inward. Discrete spaces are one-hot, or indices from 0 with ``categorical_action_encoding``.

    >>> spec_from_space(spaces.Box(-1, 1, (3,), np.float64), device="cpu").dtype
    torch.float32
    """
    with host_default():
        spec = _tree_spec(space, categorical_action_encoding, ())
        return spec if device is None else narrow_spec(spec, PORTABLE, resolve_device(device))


def parts(space: Space) -> Iterator[tuple[Any, Space]] | None:
    """The index and space of each part of a Dict or Tuple space; ``None`` for any other."""
    if isinstance(space, spaces.Dict):
        return iter(space.spaces.items())
    return enumerate(space.spaces) if isinstance(space, spaces.Tuple) else None


def is_text(space: Space) -> bool:
    """Whether ``space`` holds strings, as Text and MiniGrid's MissionSpace do."""
    # Envs assign a class such as np.float32 to a space's dtype. None counts as float64.
    return isinstance(space, spaces.Text) or (np.dtype(space.dtype).kind == "U" and not space.shape)


def leaf_spec(space: Space, categorical: bool, key: Key) -> TensorSpec:
    """The host spec of a space that has no parts."""
    if isinstance(space, spaces.Box) and (dtype := torch_dtype(space.low.dtype)) is not None:
        low, high = space.low, space.high
        if dtype in SIGNED:
            dtype = SIGNED[dtype]
            largest = low.dtype.type(min(np.iinfo(low.dtype).max, torch.iinfo(dtype).max))
            low, high = np.minimum(low, largest), np.minimum(high, largest)
        return box_spec(low.astype(numpy_dtype(dtype)), high.astype(numpy_dtype(dtype)), space.shape, dtype)
    if isinstance(space, spaces.Discrete):
        return (Categorical if categorical else OneHot)(int(space.n), device=HOST, dtype=torch.int64)
    if isinstance(space, spaces.MultiDiscrete):
        sizes = space.nvec.astype(np.int64)
        if not categorical:
            return MultiOneHot(sizes.ravel().tolist(), device=HOST, dtype=torch.int64)
        if sizes.size == 1:  # MultiCategorical samples a single part without its dimension.
            return Categorical(sizes.item(), shape=torch.Size(sizes.shape), device=HOST, dtype=torch.int64)
        return MultiCategorical(torch.from_numpy(sizes), device=HOST, dtype=torch.int64)
    if isinstance(space, spaces.MultiBinary):
        return Binary(shape=torch.Size(space.shape), device=HOST, dtype=torch.int8)
    if is_text(space) or isinstance(space, RAGGED):
        example = copy.deepcopy(space)  # Sampling would advance the generator of the env's own space.
        example.seed(0)
        return NonTensor(shape=(), device=HOST, example_data=example.sample())
    raise unsupported(space, key)


def unsupported(space: object, key: Key) -> DeviceKitError:
    """The error for a space whose values do not fit in tensors of a fixed shape."""
    return DeviceKitError(
        f"{key!r} has the space {type(space).__name__}, which has no fixed layout in tensors. Expected Box, Discrete, "
        "MultiDiscrete, MultiBinary, Text, or a Dict or Tuple of these: wrap the env to pad or encode it as one.",
        code="bad-space",
        key=key,
    )


def require_settable(path: tuple[str, ...]) -> None:
    """Raise if a key has a name that ``Composite`` keeps for its own attributes."""
    for name in _ATTRIBUTES.intersection(path):
        raise DeviceKitError(
            f"The key {as_key(path)!r} cannot be used, since a TorchRL spec takes {name!r} for its own attribute. "
            "Rename it in the env, for instance with gymnasium.wrappers.TransformObservation.",
            code="bad-key",
            key=as_key(path),
        )


def _tree_spec(space: Space, categorical: bool, path: tuple[str, ...]) -> TensorSpec:
    key = as_key(path) if path else "the space"
    require_settable(path)
    if not isinstance(space, spaces.Space):
        raise unsupported(space, key)
    children = parts(space)
    if children is None:
        return leaf_spec(space, categorical, key)
    return Composite(
        {str(name): _tree_spec(sub, categorical, (*path, str(name))) for name, sub in children}, device=HOST
    )
