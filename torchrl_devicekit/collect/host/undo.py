"""Undoing a part's first call on the CPU."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from torchrl_devicekit.collect.contents import iter_nested, read_contents, write_contents
from torchrl_devicekit.collect.host.cpu_copy import CpuCopy
from torchrl_devicekit.collect.host.tensors import TensorPair
from torchrl_devicekit.compat import torch_compat
from torchrl_devicekit.core.flat import Flat
from torchrl_devicekit.state.values.generators import (
    read_generator,
    read_global_generators,
    write_generator,
    write_global_generators,
)

Restore = Callable[[], object]


class Savepoint:
    """The state of the CPU copy, its originals, a call's inputs and the global generators before that call."""

    def __init__(self, cpu_copy: CpuCopy, inputs: Sequence[Flat]) -> None:
        self._pairs = [(pair, pair.read_mark(), pair.twin.detach().clone()) for pair in cpu_copy.tensors.values()]
        self._inputs = [(flat, {key: _clone(value) for key, value in flat.items()}) for flat in inputs]
        holders = [side for holder in cpu_copy.holders for side in (holder.original, holder.twin)]
        self._contents = [(holder, read_contents(holder)) for holder in (*holders, *cpu_copy.logs)]
        held = [value for holder in cpu_copy.holders for value in holder.original_contents.values()]
        leaves = {id(leaf): leaf for value in held for leaf in iter_nested(value)}
        self._restores = list(filter(None, map(_save, leaves.values())))
        self._restores.append(partial(write_global_generators, read_global_generators()))

    def list_changed_originals(self) -> list[TensorPair]:
        """Return the tensors that the call has changed on the device, where their twins do not see it."""
        return [pair for pair, mark, _ in self._pairs if pair.read_mark() != mark]

    def restore(self) -> None:
        """Undo the call."""
        for holder, contents in self._contents:
            write_contents(holder, contents)
        for pair, mark, value in self._pairs:
            pair.set_twin(value)
            pair.twin.grad = None
            if pair.read_mark() != mark:
                pair.original.data.copy_(value)
        for flat, values in self._inputs:
            flat.clear()
            flat.update(values)
        for restore in self._restores:
            restore()


def _clone(value: object) -> object:
    return value.clone() if isinstance(value, (torch.Tensor, TensorDictBase)) else copy.copy(value)


def _save(value: Any) -> Restore | None:
    """Return a function that gives a host tensor, an array or a generator its present state again."""
    if isinstance(value, torch.Tensor):
        if not value.is_cpu or torch.nn.parameter.is_lazy(value) or torch_compat.is_vmapped(value):
            return None
        before = value.detach().clone()
        return lambda: value.shape != before.shape or torch.equal(value, before) or value.data.copy_(before)
    if type(value) is np.ndarray and value.flags.writeable:
        return partial(np.copyto, value, value.copy())
    return None if (state := read_generator(value)) is None else partial(write_generator, state, value)
