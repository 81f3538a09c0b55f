"""One value of an env, on its way between Gymnasium's form and a spec's."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torchrl.data import TensorSpec

from torchrl_devicekit.core.dtypes import Array, Key, convert, locate, numpy_dtype, refuse_nan, to_array
from torchrl_devicekit.errors import ACTION_FIX, SPACE_FIX, DeviceKitError

_INT64 = np.dtype(np.int64)
_MOST_DECODED = 256
_SHORT = 32


def as_array(value: Any, key: Key) -> Array:
    """Whatever an env returned, as an array that may share its memory."""
    if type(value) is np.ndarray and not value.dtype.hasobject:
        return value
    if isinstance(value, torch.Tensor):
        return to_array(value)
    if isinstance(value, (list, tuple)) and any(isinstance(item, torch.Tensor) for item in value):
        value = [as_array(item, key) for item in value]
    if np.ma.is_masked(value):
        raise DeviceKitError(
            f"{key!r} holds masked values, expected numbers. Fill them in the env, with filled().",
            code="bad-value",
            key=key,
        )
    try:
        array = np.asarray(value)
        return np.asarray(array.tolist()) if array.dtype == object else array
    except (ValueError, TypeError, RuntimeError) as error:
        raise DeviceKitError(
            f"{key!r} holds {value!r:.60}, expected a number or a regular array. Convert it in the env.",
            code="bad-value",
            key=key,
        ) from error


def fit(array: Array, shape: tuple[int, ...], key: Key, fix: str) -> Array:
    """``array`` in ``shape``, if the two differ only by dimensions of size one."""
    if array.shape == shape:
        return array
    if [size for size in array.shape if size != 1] != [size for size in shape if size != 1]:
        found = "holds None" if array.dtype == object and array.size == 1 and array.item() is None else "has shape"
        raise DeviceKitError(f"{key!r} {found} {array.shape}, expected shape {shape}. {fix}", code="bad-value", key=key)
    return array.reshape(shape)


class Leaf:
    """A numeric value, under ``key`` in the tensordict."""

    def __init__(self, key: Key, spec: TensorSpec, fix: str | None = None) -> None:
        self.key, self.spec, self.fix = key, spec, fix
        self.shape: tuple[int, ...] = tuple(spec.shape)
        self.dtype = numpy_dtype(spec.dtype)
        #: The dtype and shape in which the env takes it as an action.
        self.declared, self.declared_shape = self.dtype, self.shape

    def read(self, value: Any, batch: tuple[int, ...] = ()) -> Array:
        """``value``, or a ``batch`` of them, in the spec's shape and dtype. It may share memory with ``value``."""
        shape = batch + self.shape
        if type(value) is np.ndarray and value.dtype == self.dtype and value.shape == shape:
            return value
        fix = self.fix or SPACE_FIX
        return convert(fit(as_array(value, self.key), shape, self.key, fix), self.dtype, self.key, self.fix)

    def store(self, batch: Array, index: Any, value: Array) -> None:
        """Copy what :meth:`read` gave into a row of ``batch``."""
        batch[index] = value

    def write(self, action: Array, batch: tuple[int, ...]) -> Any:
        """A batch of actions as the env declared them, sharing no memory with ``action``."""
        raise NotImplementedError

    def write_one(self, action: Array) -> Any:
        """The action of an env that is in no batch."""
        return self.pick(self.write(action, ()), ...)

    def pick(self, actions: Any, index: Any) -> Any:
        """One env's action out of what :meth:`write` gave."""
        return actions if index is ... else actions[index, ...]

    def pick_each(self, actions: Array) -> list[Any]:
        """Each env's action out of what :meth:`write` gave."""
        return list(actions) if actions.ndim > 1 else [self.pick(actions, index) for index in range(len(actions))]


class ArrayLeaf(Leaf):
    """A Box or a MultiBinary."""

    def __init__(self, key: Key, spec: TensorSpec, space: spaces.Space[Any]) -> None:
        super().__init__(key, spec)
        self.declared = np.dtype(space.dtype)
        self.binary = isinstance(space, spaces.MultiBinary)
        # Python finds a NaN in a short vector sooner than NumPy does.
        is_short = self.declared.kind == "f" and len(self.shape) == 1 and self.shape[0] <= _SHORT
        self._short = self.shape if is_short else None

    def write(self, action: Array, batch: tuple[int, ...]) -> Array:
        action = fit(action, batch + self.shape, self.key, ACTION_FIX)
        if action.dtype.kind == "f":
            refuse_nan(action, self.key)
        if self.binary and (wrong := (action != 0) & (action != 1)).any():
            raise DeviceKitError(
                f"{self.key!r} holds {locate(action, wrong)}, expected 0 or 1. {ACTION_FIX}",
                code="bad-action",
                key=self.key,
            )
        if action.dtype == self.declared:
            return action.copy()
        return convert(action, self.declared, self.key, "Add FloatAction to round and clamp it, as make_env does.")

    def write_one(self, action: Array) -> Array:
        if action.shape == self._short and action.dtype == self.declared and not math.isnan(sum(action.tolist())):
            return action.copy()
        return self.write(action, ())


class IndexLeaf(Leaf):
    """A Discrete or a MultiDiscrete, as one-hot vectors end to end or as indices counted from 0."""

    def __init__(
        self,
        key: Key,
        spec: TensorSpec,
        space: spaces.Discrete[Any] | spaces.MultiDiscrete[Any],
        one_hot: bool,
    ) -> None:
        super().__init__(key, spec)
        self.declared, self.one_hot = np.dtype(space.dtype), one_hot
        self.scalar = isinstance(space, spaces.Discrete)
        self.sizes = np.asarray(space.n if isinstance(space, spaces.Discrete) else space.nvec, dtype=_INT64)
        self.start, self.declared_shape = np.asarray(space.start, dtype=_INT64), self.sizes.shape
        self.offsets = np.cumsum(self.sizes) - self.sizes.ravel()
        self.spans = [slice(int(at), int(at + size)) for at, size in zip(self.offsets, self.sizes.ravel(), strict=True)]
        # A Discrete's own values, as Python integers: NumPy takes ten times as long over one number.
        self._values = range(int(self.start), int(self.start) + int(self.sizes)) if self.scalar else range(0)
        # For the same reason, the value of each action that it has been given.
        self._decoded: dict[tuple[Any, ...], Any] = {}

    def read(self, value: Any, batch: tuple[int, ...] = ()) -> Array:
        if type(value) in (int, np.int64) and not batch and int(value) in self._values:
            if not self.one_hot:
                return np.array(value - self._values.start, _INT64)
            result = np.zeros(self.shape, _INT64)
            result[value - self._values.start] = 1
            return result
        array = fit(as_array(value, self.key), batch + self.sizes.shape, self.key, SPACE_FIX)
        array = convert(array, _INT64, self.key)
        self._require_range(array, self.start, SPACE_FIX)
        index = np.asarray(array - self.start)
        if not self.one_hot:
            return index
        result = np.zeros(batch + self.shape, _INT64)
        np.put_along_axis(result, self.offsets + index.reshape(*batch, len(self.spans)), 1, -1)
        return result

    def write(self, action: Array, batch: tuple[int, ...]) -> Array:
        action = fit(action, batch + self.shape, self.key, ACTION_FIX)
        if action.dtype.kind == "f":
            refuse_nan(action, self.key)
        if not self.one_hot:
            index = convert(action, _INT64, self.key, ACTION_FIX)
            if np.count_nonzero(index.view(np.uint64) >= self.sizes.view(np.uint64)):  # Negatives wrap around.
                self._require_range(index, np.zeros_like(self.start), ACTION_FIX)
        elif self.scalar:
            index = self._hottest(action)
        else:
            index = np.stack([self._hottest(action[..., span]) for span in self.spans], -1)
            index = index.reshape(batch + self.sizes.shape)
        return np.asarray(index + self.start, dtype=self.declared)

    def write_one(self, action: Array) -> Any:
        given = action.tobytes(), action.dtype, action.shape
        value = self._decoded.get(given)
        if value is None:
            value = super().write_one(action)
            if self.scalar and len(self._decoded) < _MOST_DECODED and not action.dtype.hasobject:
                self._decoded[given] = value
        return value

    def pick(self, actions: Array, index: Any) -> Any:
        return actions[index][()] if self.scalar else super().pick(actions, index)

    def pick_each(self, actions: Array) -> list[Any]:
        return list(actions) if self.scalar else super().pick_each(actions)

    def _hottest(self, vectors: Array) -> Any:
        marked = vectors.any(-1)
        if np.count_nonzero(marked) < marked.size:
            raise DeviceKitError(
                f"{self.key!r} is all zeros, expected a one-hot vector. {ACTION_FIX}", code="bad-action", key=self.key
            )
        return vectors.argmax(-1)  # Not exactly one: TorchRL's Q-value actor marks every tie.

    def _require_range(self, array: Array, start: Array, fix: str) -> None:
        wrong = (array < start) | (array >= start + self.sizes)
        if wrong.any():
            first, last = start.tolist(), (start + self.sizes - 1).tolist()
            raise DeviceKitError(
                f"{self.key!r} holds {locate(array, wrong)}, expected {first} to {last}. {fix}",
                code="bad-value",
                key=self.key,
            )


class TextLeaf(Leaf):
    """A string, kept in an array of objects."""

    def __init__(self, key: Key, spec: TensorSpec) -> None:
        super().__init__(key, spec)
        self.dtype = self.declared = np.dtype(object)

    def read(self, value: Any, batch: tuple[int, ...] = ()) -> Array:
        if batch:
            return fit(np.array([self.read(item).item() for item in value], dtype=object), batch, self.key, SPACE_FIX)
        if not isinstance(value, str):
            raise DeviceKitError(
                f"{self.key!r} holds {value!r:.60}, expected a string. Correct the env or its space.",
                code="bad-value",
                key=self.key,
            )
        return np.array(str(value), dtype=object)

    def store(self, batch: Array, index: Any, value: Array) -> None:
        batch[index] = value.item()

    def write(self, action: Array, batch: tuple[int, ...]) -> Array:
        action = fit(action, batch, self.key, ACTION_FIX)
        if not all(isinstance(item, str) for item in action.flat):
            raise DeviceKitError(
                f"{self.key!r} holds {action.tolist()!r:.60}, expected a string. {ACTION_FIX}",
                code="bad-action",
                key=self.key,
            )
        return action

    def pick(self, actions: Array, index: Any) -> Any:
        return actions.item() if index is ... else actions[index]
