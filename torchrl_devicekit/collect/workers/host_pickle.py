"""``HostPickle``: an object on its way to a worker, where all its tensors and devices are the host's."""

from __future__ import annotations

import io
import marshal
import pickle
import random
import types
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from torchrl_devicekit.collect.workers import graph
from torchrl_devicekit.core.devices import HOST, names_device
from torchrl_devicekit.core.transfer import download
from torchrl_devicekit.processes import pickling

GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)


class _Shared(NamedTuple):
    name: Any


class _Generator(NamedTuple):
    number: int
    state: bytes


class HostPickle:
    """Its tensors come down in one copy.

    Each side has its own of the ``shared`` objects, such as the env and its specs, under the same names. A generator
    keeps its number in ``generators`` from one pickle to the next, so that a worker can go on with its own.
    """

    def __init__(
        self, value: Any, shared: Mapping[Any, Any] | None = None, generators: list[Any] | None = None
    ) -> None:
        file = io.BytesIO()
        packer = _Packer(file, {id(part): _Shared(name) for name, part in (shared or {}).items()}, generators)
        packer.dump(value)
        self._data, self._items = file.getvalue(), packer.items
        tensors = {index: item for index, item in enumerate(self._items) if isinstance(item, torch.Tensor)}
        # Outside inference mode, so that modules may change their copies in place whatever mode they run in.
        with torch.inference_mode(False):
            for index, copy in download({index: t.detach() for index, t in tensors.items() if not t.is_meta}).items():
                is_parameter = isinstance(tensors[index], nn.Parameter)
                self._items[index] = nn.Parameter(copy, tensors[index].requires_grad) if is_parameter else copy

    def generator_states(self) -> dict[int, bytes]:
        """Each numbered generator, pickled."""
        return dict(item for item in self._items if type(item) is _Generator)

    def open(self, shared: Mapping[Any, Any] | None = None, generators: Mapping[int, Any] | None = None) -> Any:
        """The object, with tensors of its own."""

        def opened(item: Any) -> Any:
            if isinstance(item, torch.Tensor):
                copy = item.detach().clone()
                return nn.Parameter(copy, item.requires_grad) if isinstance(item, nn.Parameter) else copy
            if type(item) is _Shared:
                return (shared or {})[item.name]
            return (generators or {})[item.number] if type(item) is _Generator else item

        return _Unpacker(io.BytesIO(self._data), list(map(opened, self._items))).load()


class _Packer(pickling.Pickler):
    def __init__(self, file: io.BytesIO, shared: Mapping[int, _Shared], generators: list[Any] | None) -> None:
        super().__init__(file)
        self.items: list[Any] = []
        self._shared, self._generators = shared, generators
        self._seen: dict[int, tuple[int, Any]] = {}

    def reducer_override(self, value: Any) -> Any:
        if type(value) is types.CodeType:  # Whole, or the name in torch.backends.mps would be taken for a device.
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)

    def persistent_id(self, value: Any) -> int | list[tuple[Any, ...]] | None:
        if type(value) is str:
            return self._keep(value, "cpu") if names_device(value) else None
        if type(value) is dict:
            return _with_names_kept(value)
        if id(value) in self._shared:
            return self._keep(value, self._shared[id(value)])
        if type(value) is torch.device:
            return self._keep(value, value if value.type == "meta" else HOST)
        if isinstance(value, GENERATORS):
            return self._generator(value)
        return self._keep(value, value) if isinstance(value, torch.Tensor) and not nn.parameter.is_lazy(value) else None

    def _generator(self, value: Any) -> int | None:
        if isinstance(value, torch.Generator) and value.device.type != "cpu":
            raise pickle.PicklingError(f"it holds a random generator on {value.device}")
        if self._generators is None:
            return None
        if not any(value is known for known in self._generators):
            self._generators.append(value)
        number = next(number for number, known in enumerate(self._generators) if known is value)
        state = bytes(value.get_state().numpy()) if isinstance(value, torch.Generator) else value
        return self._keep(value, _Generator(number, pickle.dumps(state)))

    def _keep(self, value: Any, item: Any) -> int:
        if id(value) not in self._seen:
            self._seen[id(value)] = len(self.items), value  # Held, or a later object could take its id.
            self.items.append(item)
        return self._seen[id(value)][0]


def _with_names_kept(entries: dict[Any, Any]) -> list[tuple[Any, ...]] | None:
    """Neither the name in ``args.cuda`` nor a data key is a device: such entries go as bytes."""

    def is_key(name: Any, value: Any) -> bool:
        if type(name) is not str or "key" not in name:
            return False
        return any(map(names_device, graph.leaves(tuple(value) if type(value) is list else value)))

    marked = [(name, names_device(name), value, is_key(name, value)) for name, value in entries.items()]
    if not any(name_is_sealed or value_is_sealed for _, name_is_sealed, _, value_is_sealed in marked):
        return None
    return [(pickle.dumps(k) if a else k, a, pickle.dumps(v) if b else v, b) for k, a, v, b in marked]


class _Unpacker(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, items: list[Any]) -> None:
        super().__init__(file)
        self._items = items

    def persistent_load(self, found: Any) -> Any:
        if isinstance(found, int):
            return self._items[found]
        return {
            pickle.loads(name) if name_is_sealed else name: pickle.loads(value) if value_is_sealed else value
            for name, name_is_sealed, value, value_is_sealed in found
        }
