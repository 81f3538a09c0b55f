"""The one definition of each dtype conversion: pure functions over NumPy arrays that never lose data quietly.

Nothing here imports torch, so that a child process that only steps envs need not. ``dtypes`` has the torch side.
"""

from __future__ import annotations

import math
from typing import TypeAlias

import numpy as np

from torchrl_devicekit.core.keys import Key
from torchrl_devicekit.errors import DeviceKitError

Array: TypeAlias = np.ndarray
Shape = tuple[int, ...]
Arrays = dict[Key, Array]

FLOAT32 = np.dtype(np.float32)
FLOAT64 = np.dtype(np.float64)
FLOAT32_MAX = float(np.finfo(np.float32).max)
#: Up to this length, Python checks the values of a vector sooner than NumPy does.
_SHORT = 32

#: Few torch ops take these dtypes on any device, so they travel as signed integers.
SIGNED_NAMES = {"uint16": "int32", "uint32": "int64", "uint64": "int64"}

RESCALE = "Rescale it in the env, or pass normalize_obs=True to normalise it before the cast."
REDECLARE = "Declare the dtype that the env really uses, or convert the value in the env."


def choose_host_dtype(dtype: np.dtype) -> np.dtype | None:
    """Return the dtype in which a base env reports values of ``dtype``, or ``None`` if torch has no such numbers.

    >>> choose_host_dtype(np.dtype(">u2"))
    dtype('int32')
    """
    if dtype.kind not in "biufc" or (dtype.kind == "c" and dtype.itemsize > 16):
        return None
    return FLOAT64 if dtype.kind == "f" and dtype.itemsize > 8 else np.dtype(SIGNED_NAMES.get(dtype.name, dtype.name))


def choose_portable_dtype(host_dtype: np.dtype) -> np.dtype:
    """Return the dtype in which a learner gets the values that a base env reports in ``host_dtype``."""
    return {"f": FLOAT32, "c": np.dtype(np.complex64)}.get(host_dtype.kind, host_dtype)


def make_bounds_signed(low: Array, high: Array) -> tuple[Array, Array]:
    """Return bounds in the dtype of :func:`choose_host_dtype`. Unsigned ones end where that dtype does."""
    dtype = choose_host_dtype(low.dtype)
    if low.dtype.kind == "u":
        largest = low.dtype.type(min(np.iinfo(low.dtype).max, np.iinfo(dtype).max))
        low, high = np.minimum(low, largest), np.minimum(high, largest)
    return np.asarray(low, dtype), np.asarray(high, dtype)


def convert(array: Array, dtype: np.dtype, key: Key, fix: str | None = None) -> Array:
    """Return a new, contiguous ``array`` in ``dtype``. Floats may round; any other change of a value is an error.

    >>> convert(np.array([0.5, 300.0]), FLOAT32, "x").dtype
    dtype('float32')
    """
    source = array.dtype
    if source == FLOAT64 and dtype == FLOAT32:
        is_short = array.ndim == 1 and len(array) <= _SHORT
        if math.hypot(*array.tolist()) < 1e38 if is_short else np.vdot(array, array) < 1e76:
            return array.astype(dtype, order="C")
    if source.kind not in "biufc" or (source.kind == "c" and dtype.kind != "c"):
        message = f"{key!r} holds {array.tolist()!r:.60} of dtype {source}, expected {dtype}. {fix or REDECLARE}"
        raise DeviceKitError(message, code="bad-value", key=key)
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
        message = f"{key!r} holds {describe_first(array, lost)}, which {verb} {dtype}. {fix or REDECLARE}"
        raise DeviceKitError(message, code="overflow" if verb == "overflows" else "bad-value", key=key)
    return result


def refuse_nan(action: Array, key: Key) -> None:
    """Raise if a floating action holds a NaN."""
    is_short = action.ndim == 1 and len(action) <= _SHORT
    if math.isnan(sum(map(abs, action.tolist())) if is_short else np.vdot(action, action)):
        raise DeviceKitError(
            f"{key!r} holds {describe_first(action, np.isnan(action))}, expected a number. The policy has diverged "
            "or was given a NaN: check the observations, the loss and the learning rate.",
            code="bad-action",
            key=key,
        )


def to_action(action: Array, low: Array, high: Array, key: Key) -> Array:
    """Return the nearest value between ``low`` and ``high`` in their dtype, for a float ``action``.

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


def round_bounds(low: Array, high: Array, *, inward: bool) -> tuple[Array, Array]:
    """Round bounds to float32. One that float32 cannot reach becomes infinite.

    Actions round ``inward``, so that all of the result is legal. Observations round to nearest, as their data does.
    An interval that holds no float32 at all gets the nearest one.
    """
    with np.errstate(over="ignore"):
        near_low, near_high = np.asarray(low).astype(FLOAT32), np.asarray(high).astype(FLOAT32)
        if inward:
            in_low = np.where(_exceeds(low, near_low), np.nextafter(near_low, np.float32(np.inf)), near_low)
            in_high = np.where(_exceeds(near_high, high), np.nextafter(near_high, np.float32(-np.inf)), near_high)
            empty = in_low > in_high
            near_low, near_high = np.where(empty, near_low, in_low), np.where(empty, near_low, in_high)
    infinity = np.float32(np.inf)
    return (
        np.where(np.abs(near_low) >= FLOAT32_MAX, -infinity, near_low),
        np.where(np.abs(near_high) >= FLOAT32_MAX, infinity, near_high),
    )


def describe_first(array: Array, where: Array) -> str:
    """Describe, for an error message, the first value of ``array`` that ``where`` marks and its index."""
    index = tuple(int(i) for i in np.argwhere(np.broadcast_to(where, array.shape))[0])
    place = "" if not index else f" at index {index[0] if len(index) == 1 else index}"
    return f"{array[index].item()}{place}"


def _exceeds(left: Array, right: Array) -> Array:
    if any(side.dtype.kind in "iu" and side.dtype.itemsize == 8 for side in (left, right)):
        # NumPy would compare in float64, which cannot tell 2**63 from 2**63 - 1; Python compares exactly.
        return np.asarray(left.astype(object) > right.astype(object), dtype=bool)
    return np.asarray(left > right)
