"""What a pickle takes to a worker, where all tensors and devices are the CPU's."""

from __future__ import annotations

import contextlib
import io
import pickle
import warnings
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import torch
from torch import nn
from torchrl.data import TensorSpec
from torchrl.envs import EnvBase
from torchrl.modules import RandomPolicy

from torchrl_devicekit.collect.workers.generators import Generator, dump_generator
from torchrl_devicekit.core.devices import HOST, names_device
from torchrl_devicekit.core.libraries import get_library
from torchrl_devicekit.core.transfer import download
from torchrl_devicekit.processes import pickling


class _SharedName(NamedTuple):
    name: Hashable


class _GeneratorState(NamedTuple):
    number: int
    state: bytes


class HostPickle:
    """A pickle in which every tensor, ``torch.device`` and device name is the CPU's. The tensors take one download.

    Args:
        value: What to pickle. It is not changed.
        shared: Objects that the worker has its own of, such as the env and its specs. Only their names are pickled.
        generators: The random generators met so far, to which new ones are appended. A generator's index is its
            number in every pickle, so that a worker can go on with its own. Without this they are copied.
    """

    def __init__(
        self, value: object, shared: Mapping[Hashable, object] | None = None, generators: list[Generator] | None = None
    ) -> None:
        pickler = _HostPickler(file := io.BytesIO(), shared or {}, generators)
        pickler.dump(value)
        self._data, self._items = file.getvalue(), pickler.items
        tensors = {index: item for index, item in enumerate(self._items) if isinstance(item, torch.Tensor)}
        # Outside inference mode, so that modules may change their copies in place whatever mode they run in.
        with torch.inference_mode(False):
            for index, copy in download({index: t.detach() for index, t in tensors.items() if not t.is_meta}).items():
                self._items[index] = _wrap_like(tensors[index], copy)

    def get_generator_states(self) -> dict[int, bytes]:
        """The state of each generator, by its number."""
        return dict(item for item in self._items if type(item) is _GeneratorState)

    def load(
        self, shared: Mapping[Hashable, object] | None = None, generators: Mapping[int, Generator] | None = None
    ) -> Any:
        """A new copy of the object, which holds the worker's own ``shared`` objects and ``generators``."""

        def resolve(item: object) -> object:
            if isinstance(item, torch.Tensor):
                return _wrap_like(item, item.detach().clone())
            if type(item) is _SharedName:
                return (shared or {})[item.name]
            return (generators or {})[item.number] if type(item) is _GeneratorState else item

        return _HostUnpickler(io.BytesIO(self._data), list(map(resolve, self._items))).load()


class _HostPickler(pickling.Pickler):
    """Keeps what must be replaced out of the pickle, in ``items``, and writes its index there instead."""

    def __init__(self, file: io.BytesIO, shared: Mapping[Hashable, object], generators: list[Generator] | None) -> None:
        super().__init__(file)
        self.items: list[object] = []
        self._shared = {id(value): _SharedName(name) for name, value in shared.items()}
        self._generators = generators
        self._indices: dict[int, tuple[int, object]] = {}

    def persistent_id(self, value: object) -> int | list[tuple[object, object]] | None:
        if type(value) is str:
            return self._set_aside(value, "cpu") if names_device(value) else None
        if type(value) is dict:
            return _protect_names(value)
        if id(value) in self._shared:
            return self._set_aside(value, self._shared[id(value)])
        if type(value) is torch.device:
            return self._set_aside(value, value if value.type == "meta" else HOST)
        if isinstance(value, torch.Tensor):
            return None if nn.parameter.is_lazy(value) else self._set_aside(value, value)
        if isinstance(value, torch.Generator) and value.device.type != "cpu":
            raise pickle.PicklingError(f"it holds a random generator on {value.device}")
        if isinstance(value, Generator) and self._generators is not None:
            if value not in self._generators:
                self._generators.append(value)
            return self._set_aside(value, _GeneratorState(self._generators.index(value), dump_generator(value)))
        return None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, nn.parallel.DistributedDataParallel):
            return _Undistributed, (value.module,)
        return super().reducer_override(value)

    def _set_aside(self, value: object, item: object) -> int:
        if id(value) not in self._indices:
            self._indices[id(value)] = len(self.items), value  # Held, or a later object could take its id.
            self.items.append(item)
        return self._indices[id(value)][0]


class _Undistributed(nn.Module):
    """Stands in for ``DistributedDataParallel`` in a worker, which belongs to no process group."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)


class _HostUnpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, items: list[object]) -> None:
        super().__init__(file)
        self._items = items

    def persistent_load(self, found: int | list[tuple[object, object]]) -> object:
        return self._items[found] if isinstance(found, int) else dict(found)


def _protect_names(entries: dict[object, object]) -> list[tuple[object, object]] | None:
    """The entries of a dict in which a device's name means no device, with those names hidden from the pickler.

    Such are an attribute's name, as in ``args.cuda``, and a data key, as in ``in_keys=["mps"]``.
    """

    def has_device_name(value: object) -> bool:
        return any(map(has_device_name, value)) if isinstance(value, (list, tuple)) else names_device(value)

    def hide(value: object) -> pickling.Call:
        return pickling.Call(pickle.loads, pickle.dumps(value))

    keys = [name for name, value in entries.items() if type(name) is str and "key" in name and has_device_name(value)]
    if not keys and not any(map(names_device, entries)):
        return None
    return [
        (hide(name) if names_device(name) else name, hide(value) if type(name) is str and name in keys else value)
        for name, value in entries.items()
    ]


def _wrap_like(original: torch.Tensor, copy: torch.Tensor) -> torch.Tensor:
    return nn.Parameter(copy, original.requires_grad) if isinstance(original, nn.Parameter) else copy


_NO_WEIGHTS = TensorSpec | gymnasium.Space | gymnasium.Env | EnvBase | Generator


def find_networks(policy: object) -> list[nn.Module]:
    """Return the modules that reach the workers with ``policy``, as by a closure, and warn if no weights do.

    A function of an importable module is pickled by its name, so a worker imports an untrained network with it.
    """
    finder = _WeightFinder(io.BytesIO())
    with contextlib.suppress(Exception):  # What cannot be pickled gets its own error, at the first batch.
        finder.dump(policy)
    if not finder.found and policy is not None and not isinstance(policy, RandomPolicy):
        warnings.warn(
            "No weights were found in the policy, so the workers cannot follow its training. If it uses a network, "
            "pass a module that holds that network, such as TensorDictModule(network, in_keys, out_keys).",
            stacklevel=2,
        )
    return list(finder.networks)


class _WeightFinder(_HostPickler):
    """Any parameter, tensor or array in a pickle counts, but for the bounds and schedules of TorchRL's own objects."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, {}, None)
        self.found, self.networks = False, nn.ModuleList()
        self._settings: set[int] = set()

    def persistent_id(self, value: object) -> bool | None:
        """Return ``True`` for what need not be looked into."""
        if isinstance(value, _NO_WEIGHTS):
            return True
        if isinstance(value, nn.Module) and not any(value is known for known in self.networks.modules()):
            self.networks.append(value)
        if isinstance(value, (nn.Parameter, torch.jit.ScriptModule)):
            self.found = True
            return True
        if isinstance(value, (torch.Tensor, np.ndarray)):
            self.found |= id(value) not in self._settings
            return True
        if isinstance(value, nn.Module) and get_library(type(value)) in ("torchrl", "tensordict"):
            self.found |= any(True for _ in value.parameters())
            for held in vars(value).values():
                self._settings.update(map(id, held.values() if type(held) is dict else [held]))
        return None
