"""Stock transforms that map or join values. On the host they run in NumPy, on their own buffers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torchrl import envs
from torchrl.envs import Transform

from torchrl_devicekit.compat import torch_compat, torchrl_compat
from torchrl_devicekit.core.arrays import FLOAT32, FLOAT64, Array
from torchrl_devicekit.core.dtypes import to_numpy_dtype
from torchrl_devicekit.core.flat import Flat, Value, as_tensor, as_value
from torchrl_devicekit.core.keys import Key
from torchrl_devicekit.engine.placement import Hook, Placement
from torchrl_devicekit.engine.stages import Stage, transform_fast_path
from torchrl_devicekit.transforms.chain import flatten_specs

ValueFunction = Callable[[Value], Value]


def _clip(transform: Transform, value: Array, low: Array | None, high: Array | None) -> Array:
    value = value if low is None else np.maximum(value, low)
    return value if high is None else np.minimum(value, high)


def _scale(transform: Transform, value: Array, loc: Array, scale: Array) -> Array:
    return (value - loc) / scale if transform.standard_normal else value * scale + loc


#: Each transform's formula, and the buffers that it takes.
_FORMULAS: dict[type, tuple[Callable[..., Array], tuple[str, ...]]] = {
    envs.ClipTransform: (_clip, ("low", "high")),
    envs.RewardClipping: (_clip, ("clamp_min", "clamp_max")),
    envs.ObservationNorm: (_scale, ("loc", "scale")),
    envs.RewardScaling: (_scale, ("loc", "scale")),
    envs.SignTransform: (lambda transform, value: (value > 0).astype(value.dtype) - (value < 0), ()),
}


@transform_fast_path(*_FORMULAS)
def build_elementwise(transform: Transform, placement: Placement) -> Stage | None:
    """Fast path for the transforms of ``_FORMULAS``. Falls back for a key that the specs lack."""
    parent, (forward, backward) = transform.parent, torchrl_compat.get_value_functions(transform)
    known = {*flatten_specs(parent.full_observation_spec, parent.full_reward_spec, parent.full_done_spec)}
    known.update(transform.out_keys)
    if len(transform.in_keys) != len(transform.out_keys) or not known.issuperset(transform.in_keys):
        return None
    return _build_stage(transform, _prefer_numpy(transform, forward), partial(_call_in_torch, backward))


@transform_fast_path(envs.DoubleToFloat)
def build_stock_double_to_float(transform: envs.DoubleToFloat, placement: Placement) -> Stage:
    """Fast path for TorchRL's own ``DoubleToFloat``. NumPy rounds as torch does, and is several times as fast."""
    return _build_stage(transform, _make_cast(transform.dtype_out), _make_cast(transform.dtype_in))


def _build_stage(transform: Transform, forward: ValueFunction, backward: ValueFunction) -> Stage:
    """Apply ``forward`` to the transform's output keys, and ``backward`` to its input keys."""

    def map_keys(function: ValueFunction, sources: Sequence[Key], targets: Sequence[Key], strict: bool) -> Hook | None:
        pairs = list(zip(sources, targets, strict=False))

        def hook(*flats: Flat) -> None:
            flat = flats[-1]
            for source, target in pairs:
                if source in flat:
                    flat[target] = function(flat[source])
                elif strict and not transform.missing_tolerance:
                    raise KeyError(f"{type(transform).__name__} needs {source!r}, but got only {list(flat)}.")

        return hook if pairs else None

    has_reset = torchrl_compat.get_hooks(transform).reset
    return Stage(
        inverse=map_keys(backward, transform.out_keys_inv, transform.in_keys_inv, strict=True),
        step=map_keys(forward, transform.in_keys, transform.out_keys, strict=True),
        reset=map_keys(forward, transform.in_keys, transform.out_keys, strict=False) if has_reset else None,
        reads=transform.out_keys_inv,
    )


def _make_cast(dtype: torch.dtype) -> ValueFunction:
    array_dtype = to_numpy_dtype(dtype)
    return lambda value: value.astype(array_dtype) if isinstance(value, np.ndarray) else as_value(value.to(dtype))


def _prefer_numpy(transform: Transform, own: Callable[[torch.Tensor], torch.Tensor]) -> ValueFunction:
    """Use the NumPy formula where it keeps the value's dtype, and the transform's ``own`` function elsewhere."""
    (formula, names), buffers = _FORMULAS[type(transform)], torch_compat.get_buffers(transform)
    if any(name not in buffers and getattr(transform, name) is not None for name in names):
        return partial(_call_in_torch, own)
    marks: Sequence[object] = [...]
    arrays: list[Array] | None = None

    def apply(value: Value) -> Value:
        nonlocal marks, arrays
        if type(value) is not np.ndarray or not value.ndim or value.dtype not in (FLOAT32, FLOAT64):
            return _call_in_torch(own, value)
        # A view follows a change in place, but not a new tensor or new memory.
        now = [(id(b), b.data_ptr()) if type(b) is torch.Tensor else id(b) for b in map(buffers.get, names)]
        if now != marks:
            marks, arrays = now, [as_value(buffers.get(name)) for name in names]
            if not all(array is None or (type(array) is np.ndarray and array.dtype.kind == "f") for array in arrays):
                arrays = None
        result = None if arrays is None else formula(transform, value, *arrays)
        if result is None or result is value or result.dtype != value.dtype:
            return _call_in_torch(own, value)
        return result

    return apply


def _call_in_torch(function: Callable[[torch.Tensor], torch.Tensor], value: Value) -> Value:
    return as_value(function(as_tensor(value)))


@transform_fast_path(envs.CatTensors)
def build_cat_tensors(transform: envs.CatTensors, placement: Placement) -> Stage | None:
    """Fast path for ``CatTensors`` of root observations. Deleting a nested one could leave an empty node."""
    specs, keys = flatten_specs(transform.parent.full_observation_spec), list(transform.in_keys)
    if transform.unsqueeze_if_oor or not all(type(key) is str and key in specs for key in keys):
        return None
    target, dim = transform.out_keys[0], transform.dim
    kept = transform.transform_observation_spec(transform.parent.full_observation_spec.clone())
    dropped = {key for key in keys if key not in kept}

    def join(inputs: Flat, outputs: Flat) -> None:
        parts = [outputs[key] for key in keys]
        # NumPy promotes mixed dtypes otherwise than torch.
        if all(type(part) is np.ndarray and part.dtype == parts[0].dtype for part in parts):
            outputs[target] = np.concatenate(parts, dim)
        else:
            outputs[target] = as_value(torch.cat([as_tensor(part) for part in parts], dim))
        for key in dropped:
            del outputs[key]

    return Stage(step=join, reset=join, runs_anywhere=True)
