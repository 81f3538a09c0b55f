"""Specs for Gymnasium spaces."""

from __future__ import annotations

import copy

import numpy as np
import torch
from gymnasium import Space, spaces
from torchrl.data import Binary, Categorical, Composite, MultiCategorical, MultiOneHot, NonTensor, OneHot, TensorSpec

from torchrl_devicekit.core.arrays import choose_host_dtype, make_bounds_signed
from torchrl_devicekit.core.devices import HOST, DeviceLike, host_default, resolve_device
from torchrl_devicekit.core.dtypes import PORTABLE
from torchrl_devicekit.core.keys import Key, KeyPath, as_key
from torchrl_devicekit.core.spaces import CONTAINERS, RAGGED, is_text, make_space_error, require_settable, walk_space
from torchrl_devicekit.specs.box import make_box_spec
from torchrl_devicekit.specs.convert import downcast_spec


def spec_from_space(
    space: Space, *, device: DeviceLike | None = None, categorical_action_encoding: bool = False
) -> TensorSpec:
    """Return the spec of a Gymnasium space.

    Args:
        space: The space. A Dict or Tuple gives a ``Composite``.
        device: The spec's device, or ``"auto"``. With one, floats are float32 and their bounds round inward. Without,
            the spec is on the host and keeps the space's floats.
        categorical_action_encoding: Whether discrete spaces are indices from 0, and not one-hot vectors.

    Returns:
        A new spec.

    Raises:
        DeviceKitError: If a space has no layout in tensors, or a key has a name that a ``Composite`` reserves.

    Example:
        >>> spec_from_space(spaces.Box(-1, 1, (3,), np.float64), device="cpu").dtype
        torch.float32
    """
    with host_default():
        specs: dict[KeyPath, TensorSpec] = {}
        for path, part, _ in walk_space(space):
            require_settable(path)
            if isinstance(part, CONTAINERS):
                specs[path] = Composite(device=HOST)
            else:
                specs[path] = make_leaf_spec(part, categorical_action_encoding, as_key(path) if path else "the space")
            if path:
                specs[()][path] = specs[path]
        spec = specs[()]
        return spec if device is None else downcast_spec(spec, PORTABLE, resolve_device(device))


def make_leaf_spec(space: Space, categorical: bool, key: Key) -> TensorSpec:
    """Return the host spec of a space that is no container."""
    if isinstance(space, spaces.Box) and (dtype := choose_host_dtype(space.low.dtype)) is not None:
        return make_box_spec(*make_bounds_signed(space.low, space.high), space.shape, getattr(torch, dtype.name))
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
    if isinstance(space, spaces.Space) and (is_text(space) or isinstance(space, RAGGED)):
        example = copy.deepcopy(space)  # Sampling would advance the generator of the env's own space.
        example.seed(0)
        return NonTensor(shape=(), device=HOST, example_data=example.sample())
    raise make_space_error(space, key)
