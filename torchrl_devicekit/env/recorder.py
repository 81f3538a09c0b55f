"""Collects the steps of a lean loop into one tensordict, in little more memory than the result."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase

from torchrl_devicekit.dtypes import Arrays, Key
from torchrl_devicekit.flat import Flat, as_path, nest

# Stacking many small tensors at once is several times cheaper than copying each into place.
_CHUNK_STEPS = 128
_CHUNK_BYTES = 1 << 20


class Recorder:
    """Keeps the env's outputs on the host, and the policy's inputs and outputs where the policy left them.

    It makes room for ``capacity`` steps, and more as needed.
    """

    def __init__(self, batch_size: torch.Size, capacity: int) -> None:
        self._batch_size, self._capacity = batch_size, capacity
        self._time: tuple[Any, ...] = (slice(None),) * len(batch_size)
        self._length = self._stacked = 0
        self._held: Arrays = {}
        self._outputs: Arrays = {}
        self._columns: dict[Key, torch.Tensor] = {}
        self._rows: list[Flat] = []
        self._chunk: float = _CHUNK_STEPS

    def add(self, row: Flat, held: Arrays, outputs: Arrays) -> None:
        """Record a step: its root entries, those of them ``held`` on the host, and the env's entries of ``"next"``."""
        if self._length == 0:
            self._start(row, held, outputs)
        elif self._length == self._capacity:
            self._grow()
        index = (*self._time, self._length)
        for key, column in self._held.items():
            column[index] = held[key]
        for key, column in self._outputs.items():
            column[index] = outputs[key]
        self._length += 1
        self._rows.append(row)
        if len(self._rows) >= self._chunk:
            self._flush()

    def finish(self) -> TensorDictBase:
        """The steps, with time as the last dimension, each entry on the device where it was kept."""
        self._flush()
        arrays: Arrays = {**self._held, **{("next", *as_path(key)): array for key, array in self._outputs.items()}}
        outputs = {key: self._trim(torch.from_numpy(array), self._length) for key, array in arrays.items()}
        columns = {key: self._trim(column, self._stacked) for key, column in self._columns.items()}
        if not self._rows:
            return nest({**columns, **outputs}, torch.Size((*self._batch_size, self._length)), None)
        # The policy's outputs change in keys, shape or kind, so the steps stack as they do in TorchRL: lazily.
        stacked = [{key: column[(*self._time, t)] for key, column in columns.items()} for t in range(self._stacked)]
        steps = [
            nest({**row, **{key: column[(*self._time, t)] for key, column in outputs.items()}}, self._batch_size, None)
            for t, row in enumerate([*stacked, *self._rows])
        ]
        return TensorDict.maybe_dense_stack(steps, len(self._batch_size))

    def _start(self, row: Flat, held: Arrays, outputs: Arrays) -> None:
        self._outputs = {key: np.empty(self._shape(array.shape), array.dtype) for key, array in outputs.items()}
        self._held = {key: np.empty_like(self._outputs[key]) for key in held}
        size = sum(value.numel() * value.element_size() for value in row.values() if isinstance(value, torch.Tensor))
        self._chunk = min(_CHUNK_STEPS, 1 + _CHUNK_BYTES // max(size, 1))

    def _flush(self) -> None:
        rows = self._rows
        if not rows or not self._is_regular(rows):
            self._chunk = float("inf") if rows else self._chunk
            return
        index = (*self._time, slice(self._stacked, self._stacked + len(rows)))
        for key, first in rows[0].items():
            if key not in self._columns:
                self._columns[key] = first.new_empty(self._shape(first.shape))
            self._columns[key][index] = torch.stack([row[key] for row in rows], len(self._time))
        self._stacked += len(rows)
        self._rows = []

    def _is_regular(self, rows: list[Flat]) -> bool:
        keys = (self._columns or rows[0]).keys()
        if any(row.keys() != keys for row in rows):
            return False
        for key in keys:
            values = {id(row[key]): row[key] for row in rows}.values()
            if not all(isinstance(value, torch.Tensor) for value in values):
                return False
            kinds = {(value.dtype, value.shape) for value in values}
            if key in self._columns:
                column = self._columns[key]
                kinds.add((column.dtype, self._batch_size + column.shape[len(self._time) + 1 :]))
            if len(kinds) > 1:
                return False
        return True

    def _grow(self) -> None:
        self._capacity *= 2
        axis = len(self._time)
        self._held = {key: np.concatenate([old, old], axis) for key, old in self._held.items()}
        self._outputs = {key: np.concatenate([old, old], axis) for key, old in self._outputs.items()}
        self._columns = {key: torch.cat([old, old.detach()], axis) for key, old in self._columns.items()}

    def _shape(self, step_shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*self._batch_size, self._capacity, *step_shape[len(self._time) :])

    def _trim(self, column: torch.Tensor, length: int) -> torch.Tensor:
        if length == self._capacity:
            return column
        return column[(*self._time, slice(length))].clone(memory_format=torch.contiguous_format)
