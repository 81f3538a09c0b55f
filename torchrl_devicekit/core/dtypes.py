"""The one definition of each dtype conversion: pure functions over NumPy arrays that never lose data quietly."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch

from torchrl_devicekit.errors import DeviceKitError

Key = str | tuple[str, ...]
Array = np.ndarray[Any, np.dtype[Any]]
Arrays = dict[Key, Array]

FLOAT32 = np.dtype(np.float32)
FLOAT64 = np.dtype(np.float64)
FLOAT32_MAX = float(np.finfo(np.float32).max)

#: Few torch ops take these dtypes on any device, so they travel as signed integers.
SIGNED = {torch.uint16: torch.int32, torch.uint32: torch.int64, torch.uint64: torch.int64}
#: What some accelerator cannot hold or compute with.
DOWNCAST = {torch.float64: torch.float32, torch.complex128: torch.complex64, **SIGNED}
#: What a learner is given.
PORTABLE = {**DOWNCAST, torch.float16: torch.float32, torch.bfloat16: torch.float32}

_NAMES = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 float32 float64 complex64 complex128"
_TO_TORCH: dict[np.dtype[Any], torch.dtype] = {np.dtype(name): getattr(torch, name) for name in _NAMES.split()}
_TO_NUMPY = {value: key for key, value in _TO_TORCH.items()}

RESCALE = "Rescale it in the env, or pass normalize_obs=True to normalise it before the cast."
REDECLARE = "Declare the dtype that the env really uses, or convert the value in the env."


def torch_dtype(dtype: np.dtype[Any]) -> torch.dtype | None:
    """The torch dtype for a NumPy one of any byte order; ``None`` if it is not a number."""
    return torch.float64 if dtype.kind == "f" and dtype.itemsize > 8 else _TO_TORCH.get(dtype.newbyteorder("="))


def numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    """The NumPy dtype that holds every value of a torch one."""
    return _TO_NUMPY.get(dtype, FLOAT32)


def to_array(tensor: torch.Tensor) -> Array:
    """A tensor's values, sharing its memory where it is on the host."""
    if not tensor.is_cpu:
        tensor = downloadable(tensor.detach()).cpu()
    return (tensor if tensor.dtype in _TO_NUMPY else tensor.float()).numpy(force=True)


def marked_rows(mask: torch.Tensor, rows: int) -> Array:
    """A ``_reset`` or ``_step`` mask as one flag for each env."""
    return np.asarray(to_array(mask).reshape(rows, -1).any(-1))


def downloadable(tensor: torch.Tensor) -> torch.Tensor:
    """``tensor`` without offset or gaps: copies from MPS through such views have come out wrong."""
    if tensor.storage_offset() or not tensor.is_contiguous():
        return tensor.clone(memory_format=torch.contiguous_format)
    return tensor


def convert(array: Array, dtype: np.dtype[Any], key: Key, fix: str | None = None) -> Array:
    """A new, contiguous ``array`` in ``dtype``. Floats may round; any other change of a value is an error.

    >>> convert(np.array([0.5, 300.0]), FLOAT32, "x").dtype
    dtype('float32')
    """
    source = array.dtype
    if source == FLOAT64 and dtype == FLOAT32 and np.vdot(array, array) < 1e76:
        return array.astype(dtype, order="C")
    if source.kind not in "biufc" or (source.kind == "c" and dtype.kind != "c"):
        raise DeviceKitError(
            f"{key!r} holds {_show(array)} of dtype {source}, expected {dtype}. {fix or REDECLARE}",
            code="bad-value",
            key=key,
        )
    if np.can_cast(source, dtype):
        return array.astype(dtype, order="C")
    with np.errstate(over="ignore", invalid="ignore"):
        result = array.astype(dtype, order="C")
        if dtype.kind in "fc":
            lost, verb = np.isinf(result) & np.isfinite(array), "overflows"
            fix = fix or (RESCALE if key != "reward" else "Rescale it in the env or in a host transform.")
        elif source.kind == "f":
            lost, verb = result.astype(source) != array, "does not fit"
        else:
            # A wrap-around between signed and unsigned survives the round trip, but changes the sign.
            lost, verb = (result.astype(source) != array) | ((result < 0) != (array < 0)), "overflows"
    if lost.any():
        raise DeviceKitError(
            f"{key!r} holds {locate(array, lost)}, which {verb} {dtype}. {fix or REDECLARE}",
            code="overflow" if verb == "overflows" else "bad-value",
            key=key,
        )
    return result


def convert_tensor(tensor: torch.Tensor, dtype: torch.dtype, key: Key) -> torch.Tensor:
    """:func:`convert` for a tensor, keeping its device and its gradient."""
    if tensor.dtype == dtype:
        return tensor
    if tensor.is_cpu and not tensor.requires_grad and dtype in _TO_NUMPY:
        return torch.from_numpy(convert(to_array(tensor), numpy_dtype(dtype), key))
    result = tensor.to(dtype)
    if dtype.itemsize <= tensor.dtype.itemsize and (not dtype.is_floating_point or result.isinf().any()):
        convert(to_array(tensor), numpy_dtype(dtype), key)
    return result


def refuse_nan(action: Array, key: Key) -> None:
    """Raise if a floating action holds a NaN."""
    if math.isnan(np.vdot(action, action)):
        raise DeviceKitError(
            f"{key!r} holds {locate(action, np.isnan(action))}, expected a number. The policy has diverged or was "
            "given a NaN: check the observations, the loss and the learning rate.",
            code="bad-action",
            key=key,
        )


def to_action(action: Array, low: Array, high: Array, key: Key) -> Array:
    """The nearest value between ``low`` and ``high`` in their dtype, for a float ``action``.

    >>> to_action(np.array([0.9, 200.0]), np.int8(-128), np.int8(127), "action")
    array([  1, 127], dtype=int8)
    """
    if action.dtype.kind == "i" and low.dtype == np.uint64:
        action = np.asarray(np.maximum(action, 0)).astype(np.uint64)
    if action.dtype.kind in "iu" and low.dtype.kind in "iu" and np.can_cast(action.dtype, low.dtype):
        return np.asarray(np.clip(action.astype(low.dtype), low, high))
    wide = action.astype(FLOAT64)
    refuse_nan(wide, key)
    if low.dtype.kind == "f":
        largest = np.finfo(low.dtype).max
        return np.asarray(np.clip(wide, np.maximum(low, -largest), np.minimum(high, largest))).astype(low.dtype)
    wide = np.rint(wide)
    # Not np.clip: a float cannot hold the largest 64-bit bounds, and the cast would then wrap around.
    below, above = wide <= low, wide >= high
    inside = np.where(below | above, 0, wide).astype(low.dtype)
    return np.where(below, low, np.where(above, high, inside))


def float32_bounds(low: Array, high: Array, *, inward: bool) -> tuple[Array, Array]:
    """Round bounds to float32. One that float32 cannot reach becomes infinite.

    Actions round ``inward``, so that all of the result is legal. Observations round to nearest, as their data does.
    An interval that holds no float32 at all gets the nearest one.
    """
    with np.errstate(over="ignore"):
        near_low, near_high = np.asarray(low).astype(FLOAT32), np.asarray(high).astype(FLOAT32)
    if inward:
        with np.errstate(over="ignore"):
            in_low = np.where(_exceeds(low, near_low), np.nextafter(near_low, np.float32(np.inf)), near_low)
            in_high = np.where(_exceeds(near_high, high), np.nextafter(near_high, np.float32(-np.inf)), near_high)
        empty = in_low > in_high
        near_low, near_high = np.where(empty, near_low, in_low), np.where(empty, near_low, in_high)
    infinity = np.float32(np.inf)
    return (
        np.where(np.abs(near_low) >= FLOAT32_MAX, -infinity, near_low),
        np.where(np.abs(near_high) >= FLOAT32_MAX, infinity, near_high),
    )


def locate(array: Array, where: Array) -> str:
    """The first value of ``array`` that ``where`` marks, with its index."""
    index = tuple(int(i) for i in np.argwhere(np.broadcast_to(where, array.shape))[0])
    place = "" if not index else f" at index {index[0] if len(index) == 1 else index}"
    return f"{array[index].item()}{place}"


def _exceeds(left: Array, right: Array) -> Array:
    if any(side.dtype.kind in "iu" and side.dtype.itemsize == 8 for side in (left, right)):
        # NumPy would compare in float64, which cannot tell 2**63 from 2**63 - 1; Python compares exactly.
        return np.asarray(left.astype(object) > right.astype(object), dtype=bool)
    return np.asarray(left > right)


def _show(array: Array) -> str:
    return f"{array.tolist()!r:.60}"
