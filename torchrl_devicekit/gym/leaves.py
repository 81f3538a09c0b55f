"""One value of an env, on its way between Gymnasium's form and a spec's."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torchrl.data import TensorSpec

from torchrl_devicekit.dtypes import Array, Key, convert, locate, numpy_dtype, refuse_nan, to_array
from torchrl_devicekit.errors import ACTION_FIX, SPACE_FIX, DeviceKitError

_INT64 = np.dtype(np.int64)


def as_array(value: Any, key: Key) -> Array:
    """Whatever an env returned, as an array that may share its memory."""
    if isinstance(value, torch.Tensor):
        return to_array(value)
    if isinstance(value, (list, tuple)) and any(isinstance(item, torch.Tensor) for item in value):
        value = [as_array(item, key) for item in value]
    if np.ma.is_masked(value):
        raise DeviceKitError(f"{key!r} holds masked values, expected numbers. Fill them in the env, with filled().")
    try:
        array = np.asarray(value)
        return np.asarray(array.tolist()) if array.dtype == object else array
    except (ValueError, TypeError, RuntimeError) as error:
        raise DeviceKitError(
            f"{key!r} holds {value!r:.60}, expected a number or a regular array. Convert it in the env."
        ) from error


def fit(array: Array, shape: tuple[int, ...], key: Key, fix: str) -> Array:
    """``array`` in ``shape``, if the two differ only by dimensions of size one."""
    if array.shape == shape:
        return array
    if [size for size in array.shape if size != 1] != [size for size in shape if size != 1]:
        found = "holds None" if array.dtype == object and array.size == 1 and array.item() is None else "has shape"
        raise DeviceKitError(f"{key!r} {found} {array.shape}, expected shape {shape}. {fix}")
    return array.reshape(shape)


class Leaf:
    """A numeric value, under ``key`` in the tensordict."""

    def __init__(self, key: Key, spec: TensorSpec, fix: str | None = None) -> None:
        self.key, self.spec, self.fix = key, spec, fix
        self.shape: tuple[int, ...] = tuple(spec.shape)
        self.dtype = numpy_dtype(spec.dtype)

    def read(self, value: Any) -> Array:
        """``value`` in the spec's shape and dtype. It may share memory with ``value``."""
        if type(value) is np.ndarray and value.dtype == self.dtype and value.shape == self.shape:
            return value
        fix = self.fix or SPACE_FIX
        return convert(fit(as_array(value, self.key), self.shape, self.key, fix), self.dtype, self.key, self.fix)

    def store(self, batch: Array, index: Any, value: Array) -> None:
        """Copy what :meth:`read` gave into a row of ``batch``."""
        batch[index] = value

    def write(self, action: Array, batch: tuple[int, ...]) -> Any:
        """A batch of actions as the env declared them, sharing no memory with ``action``."""
        raise NotImplementedError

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

    def write(self, action: Array, batch: tuple[int, ...]) -> Array:
        action = fit(action, batch + self.shape, self.key, ACTION_FIX)
        if action.dtype.kind == "f":
            refuse_nan(action, self.key)
        if self.binary and (wrong := (action != 0) & (action != 1)).any():
            raise DeviceKitError(f"{self.key!r} holds {locate(action, wrong)}, expected 0 or 1. {ACTION_FIX}")
        if action.dtype == self.declared:
            return action.copy()
        return convert(action, self.declared, self.key, "Add FloatAction to round and clamp it, as make_env does.")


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
        self.start = np.asarray(space.start, dtype=_INT64)
        self.offsets = np.cumsum(self.sizes) - self.sizes.ravel()
        self.spans = [slice(int(at), int(at + size)) for at, size in zip(self.offsets, self.sizes.ravel(), strict=True)]

    def read(self, value: Any) -> Array:
        array = convert(fit(as_array(value, self.key), self.sizes.shape, self.key, SPACE_FIX), _INT64, self.key)
        self._require_range(array, self.start, SPACE_FIX)
        index = np.asarray(array - self.start)
        if not self.one_hot:
            return index
        result = np.zeros(self.shape, _INT64)
        result[self.offsets + index.ravel()] = 1
        return result

    def write(self, action: Array, batch: tuple[int, ...]) -> Array:
        action = fit(action, batch + self.shape, self.key, ACTION_FIX)
        if action.dtype.kind == "f":
            refuse_nan(action, self.key)
        if self.one_hot:
            index = np.empty((*batch, len(self.spans)), _INT64)
            for column, span in enumerate(self.spans):
                part = action[..., span]
                if not part.any(-1).all():
                    raise DeviceKitError(f"{self.key!r} is all zeros, expected a one-hot vector. {ACTION_FIX}")
                index[..., column] = part.argmax(-1)  # Not exactly one: TorchRL's Q-value actor marks every tie.
            index = index.reshape(batch + self.sizes.shape)
        else:
            index = convert(action, _INT64, self.key, ACTION_FIX)
            self._require_range(index, np.zeros_like(self.start), ACTION_FIX)
        return np.asarray(index + self.start, dtype=self.declared)

    def pick(self, actions: Array, index: Any) -> Any:
        return actions[index][()] if self.scalar else super().pick(actions, index)

    def _require_range(self, array: Array, start: Array, fix: str) -> None:
        wrong = (array < start) | (array >= start + self.sizes)
        if wrong.any():
            first, last = start.tolist(), (start + self.sizes - 1).tolist()
            raise DeviceKitError(f"{self.key!r} holds {locate(array, wrong)}, expected {first} to {last}. {fix}")


class TextLeaf(Leaf):
    """A string, kept in an array of objects."""

    def __init__(self, key: Key, spec: TensorSpec) -> None:
        super().__init__(key, spec)
        self.dtype = np.dtype(object)

    def read(self, value: Any) -> Array:
        if not isinstance(value, str):
            raise DeviceKitError(f"{self.key!r} holds {value!r:.60}, expected a string. Correct the env or its space.")
        return np.array(str(value), dtype=object)

    def store(self, batch: Array, index: Any, value: Array) -> None:
        batch[index] = value.item()

    def write(self, action: Array, batch: tuple[int, ...]) -> Array:
        action = fit(action, batch, self.key, ACTION_FIX)
        if not all(isinstance(item, str) for item in action.flat):
            raise DeviceKitError(f"{self.key!r} holds {action.tolist()!r:.60}, expected a string. {ACTION_FIX}")
        return action

    def pick(self, actions: Array, index: Any) -> Any:
        return actions.item() if index is ... else actions[index]
