"""Collects the loop's steps into one tensordict, in little more memory than the result."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase, is_non_tensor

from torchrl_devicekit.core.arrays import Array, Shape
from torchrl_devicekit.core.devices import HOST
from torchrl_devicekit.core.flat import Flat, Groups, Value, as_tensor, nest
from torchrl_devicekit.core.keys import Key
from torchrl_devicekit.core.transfer import move, move_tensordict
from torchrl_devicekit.engine.placement import WHOLE, Placement

# A device joins few tensors at once far better than many.
_CHUNK_STEPS = 128


class Batch:
    """Holds a column for each key, on the host or the device, with time after the env's batch dimensions.

    Steps that cannot be taken apart by key, such as a lazy stack, are one tensordict under the key ``WHOLE``.
    """

    def __init__(self, columns: Flat, shape: torch.Size, groups: Groups | None = None) -> None:
        self.columns, self.shape, self._groups = columns, shape, groups

    @classmethod
    def whole(cls, tensordict: TensorDictBase) -> Batch:
        """Return a batch of steps that are stacked already."""
        return cls({WHOLE: tensordict.clear_device_()}, tensordict.shape)

    def get(self, key: Key) -> Value | None:
        """The column, or ``None``."""
        return self.columns.get(WHOLE, self.columns).get(key, None)

    def set(self, key: Key, column: Value) -> None:
        """Add or replace a column."""
        if WHOLE in self.columns:
            self.columns[WHOLE].set(key, as_tensor(column))
        else:
            self.columns[key] = column

    def drop(self, keys: Iterable[Key]) -> None:
        """Remove these columns, if they are there."""
        for key in keys:
            self.columns.get(WHOLE, self.columns).pop(key, None)

    def on(self, device: torch.device | None) -> TensorDictBase:
        """Return the batch as a tensordict on ``device``. Without one, each entry stays where it is."""
        if WHOLE in self.columns:
            whole = self.columns[WHOLE]
            return (whole if device is None else move_tensordict(whole, device)).refine_names(..., "time")
        values, away, leaves_host = {}, {}, device != HOST
        for key, value in self.columns.items():
            values[key] = tensor = torch.from_numpy(value) if type(value) is np.ndarray else value
            if device is not None and (tensor is value or leaves_host):
                if isinstance(tensor, torch.Tensor):
                    away[key] = tensor
                else:
                    values[key] = move_tensordict(value, device)
        if device is not None and away:
            values.update(move(away, device))
        return nest(values, self.shape, device, self._groups, time=len(self.shape) - 1)


class _Columns:
    """Values that keep their keys, shapes and dtypes from step to step. Arrays are copied, and the rest is kept."""

    def __init__(self, first: Flat, axis: int, capacity: int) -> None:
        self._count, self._axis = len(first), axis
        self._arrays: list[tuple[Key, Array, Shape, np.dtype]] = []
        #: For each key a first value, the values that are stacked already, and the latest.
        self._others: list[tuple[Key, Any, list[Any], list[Any]]] = []
        for key, value in first.items():
            if type(value) is np.ndarray:
                column = np.empty((*value.shape[:axis], capacity, *value.shape[axis:]), value.dtype)
                self._arrays.append((key, _move_time_first(column, axis), value.shape, value.dtype))
            else:
                self._others.append((key, value, [], []))

    def add(self, flat: Flat, time: int) -> bool:
        """Record a step, if it fits."""
        if len(flat) != self._count:
            return False
        try:
            for key, column, shape, dtype in self._arrays:
                value = flat[key]
                if value.shape != shape or (value.dtype is not dtype and value.dtype != dtype):
                    return False
                column[time] = value
        except KeyError:
            return False
        for key, first, chunks, latest in self._others:
            value = flat.get(key)
            if isinstance(first, torch.Tensor):
                if not isinstance(value, torch.Tensor) or _get_signature(value) != _get_signature(first):
                    return False
                if len(latest) == _CHUNK_STEPS:
                    chunks.append(torch.stack(latest, self._axis))
                    latest.clear()
            elif not isinstance(value, TensorDictBase) and not is_non_tensor(value) and type(value) is not type(first):
                return False
            latest.append(value)
        return True

    def grow(self) -> None:
        """Make room for as many steps again."""
        for index, (key, column, shape, dtype) in enumerate(self._arrays):
            larger = np.concatenate([_move_time_back(column, self._axis)] * 2, self._axis)
            self._arrays[index] = key, _move_time_first(larger, self._axis), shape, dtype

    def stack(self, length: int) -> Flat:
        """Return the first ``length`` steps, with time after the batch's dimensions."""
        axis = self._axis
        flat: Flat = {}
        for key, column, _, _ in self._arrays:
            full = length == len(column)
            flat[key] = _move_time_back(column, axis) if full else _move_time_back(column[:length], axis).copy()
        for key, first, chunks, latest in self._others:
            if isinstance(first, torch.Tensor):
                parts = [*chunks, torch.stack(latest, axis)] if latest else chunks
                flat[key] = (torch.cat(parts, axis) if len(parts) > 1 else parts[0]).narrow(axis, 0, length)
            else:
                stack = torch.stack if is_non_tensor(first) else TensorDict.maybe_dense_stack
                flat[key] = stack(latest[:length], axis)
        return flat


class Recorder:
    """Keeps each entry on the device where the loop left it. It makes room for ``capacity`` steps, and then more.

    With a ``capacity`` of 1 it takes one step only.
    """

    def __init__(self, placement: Placement, capacity: int) -> None:
        self._placement, self._capacity, self._length = placement, capacity, 0
        self._columns: tuple[_Columns, _Columns] | None = None
        #: One tensordict a step, once they have stopped being alike.
        self._steps: list[TensorDictBase] = []
        #: The columns of a batch of one step, for which making room first would cost more than the step.
        self._single: Flat = {}

    def add(self, data: Flat, outputs: Flat) -> None:
        """Record a step's root entries, and those of its ``"next"``."""
        time, columns = self._length, self._columns
        if time == 0 and WHOLE not in data:
            axis = len(self._placement.batch_size)
            if self._capacity == 1 and {*map(type, data.values()), *map(type, outputs.values())} == {np.ndarray}:
                with_time, self._length = (slice(None),) * axis + (None,), 1
                self._single = {key: value[with_time].copy() for key, value in join_step(data, outputs).items()}
                return
            columns = self._columns = _Columns(data, axis, self._capacity), _Columns(outputs, axis, self._capacity)
        if columns is not None and time == self._capacity:
            self._capacity *= 2
            for part in columns:
                part.grow()
        if columns is None or not (columns[0].add(data, time) and columns[1].add(outputs, time)):
            if columns is not None:
                self._steps, self._columns = list(self.finish().on(None).unbind(-1)), None
            step = {
                key: value.copy() if type(value) is np.ndarray else value
                for key, value in join_step(data, outputs).items()
            }
            self._steps.append(self._placement.at(None).nest(step))
        self._length += 1

    def finish(self) -> Batch:
        """Return all recorded steps."""
        placement, device, length = self._placement, self._placement.device, self._length
        if self._steps:
            # As in TorchRL, steps that differ in their keys or shapes stack lazily.
            steps = [move_tensordict(step, device) for step in self._steps] if device else self._steps
            return Batch.whole(TensorDict.maybe_dense_stack(steps, steps[0].ndim))
        axis = len(placement.batch_size)
        columns = self._single or join_step(*(part.stack(length) for part in self._columns or ()))
        groups = {path: torch.Size((*size[:axis], length, *size[axis:])) for path, size in placement.groups.items()}
        return Batch(columns, torch.Size((*placement.batch_size, length)), groups)


def join_step(data: Flat, outputs: Flat) -> Flat:
    """Return a step's root entries with its outputs under ``"next"``."""
    return {**data, **{("next", key) if type(key) is str else ("next", *key): v for key, v in outputs.items()}}


def _move_time_first(column: Array, axis: int) -> Array:
    return np.moveaxis(column, axis, 0) if axis > 1 else column.swapaxes(0, 1) if axis else column


def _move_time_back(column: Array, axis: int) -> Array:
    return np.moveaxis(column, 0, axis) if axis > 1 else _move_time_first(column, axis)


def _get_signature(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.dtype, tensor.device
