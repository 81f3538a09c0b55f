"""Stock transforms that map each value by itself. On the host they run in NumPy, on their own buffers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torchrl.envs import ClipTransform, ObservationNorm, RewardClipping, RewardScaling, SignTransform, Transform

from torchrl_devicekit.compat import torch_compat, torchrl_compat
from torchrl_devicekit.core.dtypes import FLOAT32, FLOAT64, Array, Key
from torchrl_devicekit.core.flat import Flat
from torchrl_devicekit.engine.placement import Placement, as_tensor, as_value
from torchrl_devicekit.engine.stages import Stage, transform_fast_path
from torchrl_devicekit.transforms.chain import leaf_specs


def _clip(transform: Transform, value: Array, low: Array | None, high: Array | None) -> Array:
    value = value if low is None else np.maximum(value, low)
    return value if high is None else np.minimum(value, high)


def _affine(transform: Transform, value: Array, loc: Array, scale: Array) -> Array:
    return (value - loc) / scale if transform.standard_normal else value * scale + loc


#: Each transform's formula, and the buffers that it takes.
_FORMULAS: dict[type, tuple[Callable[..., Array], tuple[str, ...]]] = {
    ClipTransform: (_clip, ("low", "high")),
    RewardClipping: (_clip, ("clamp_min", "clamp_max")),
    ObservationNorm: (_affine, ("loc", "scale")),
    RewardScaling: (_affine, ("loc", "scale")),
    SignTransform: (lambda transform, value: (value > 0).astype(value.dtype) - (value < 0), ()),
}


@transform_fast_path(*_FORMULAS)
def elementwise(transform: Transform, placement: Placement) -> Stage | None:
    """Only for keys that the specs have: TorchRL's own code deals with the rest."""
    parent, (forward, backward) = transform.parent, torchrl_compat.value_functions(transform)
    known = {*leaf_specs(parent.full_observation_spec, parent.full_reward_spec, parent.full_done_spec)}
    if len(transform.in_keys) != len(transform.out_keys) or not known.union(transform.out_keys).issuperset(
        transform.in_keys
    ):
        return None
    forward = _on_arrays(transform, forward)
    stage = Stage(reads=transform.out_keys_inv)
    if transform.in_keys_inv:
        inverse = partial(_in_torch, backward)
        stage.inverse = partial(_apply, transform, inverse, transform.out_keys_inv, transform.in_keys_inv, False, None)
    if transform.in_keys:
        stage.step = partial(_apply, transform, forward, transform.in_keys, transform.out_keys, False)
        if torchrl_compat.transform_hooks(transform).reset:
            stage.reset = partial(_apply, transform, forward, transform.in_keys, transform.out_keys, True)
    return stage


def _on_arrays(transform: Transform, own: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """The transform's ``own`` code takes whatever NumPy would give another dtype."""
    (formula, names), buffers = _FORMULAS[type(transform)], torch_compat.buffers(transform)
    if any(name not in buffers and getattr(transform, name) is not None for name in names):
        return partial(_in_torch, own)
    marks: list[Any] = [...]
    arrays: list[Any] | None = None

    def apply(value: Any) -> Any:
        nonlocal marks, arrays
        if type(value) is not np.ndarray or not value.ndim or value.dtype not in (FLOAT32, FLOAT64):
            return _in_torch(own, value)
        # A view follows a change in place, but not a new tensor or new memory.
        now = [(id(b), b.data_ptr()) if type(b) is torch.Tensor else id(b) for b in map(buffers.get, names)]
        if now != marks:
            marks, arrays = now, [as_value(buffers.get(name)) for name in names]
            if not all(array is None or (type(array) is np.ndarray and array.dtype.kind == "f") for array in arrays):
                arrays = None
        result = None if arrays is None else formula(transform, value, *arrays)
        return _in_torch(own, value) if result is None or result is value or result.dtype != value.dtype else result

    return apply


def _in_torch(function: Callable[[Any], Any], value: Any) -> Any:
    return as_value(function(as_tensor(value)))


def _apply(
    transform: Transform,
    function: Callable[[Any], Any],
    sources: Sequence[Key],
    targets: Sequence[Key],
    tolerant: bool,
    inputs: Flat | None,
    flat: Flat,
) -> None:
    for source, target in zip(sources, targets, strict=False):
        if source in flat:
            flat[target] = function(flat[source])
        elif not tolerant and not transform.missing_tolerance:
            raise KeyError(f"{type(transform).__name__} needs {source!r}, but got only {list(flat)}.")
