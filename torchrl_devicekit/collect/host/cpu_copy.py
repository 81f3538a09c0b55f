"""``CpuCopy``: twins of a policy's and an env's modules, which hold CPU tensors in place of their device tensors.

The originals are never moved. Whatever needs no twin, such as a generator, a hook or a dict of counters, is the same
object in both, and so stays live.
"""

from __future__ import annotations

import copy
import types
import weakref
from collections import deque
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from tensordict import TensorDictBase
from torch import nn
from torchrl.data import TensorSpec
from torchrl.data.tensor_specs import Box
from torchrl.envs import EnvBase
from torchrl.modules import RandomPolicy

from torchrl_devicekit.collect.contents import (
    Contents,
    find_changes,
    is_container,
    iter_nested,
    list_caches,
    read_contents,
    rebuild_tuple,
    write_contents,
)
from torchrl_devicekit.collect.host import rule
from torchrl_devicekit.collect.host.tensors import TensorPair, download_values, upload_twin, upload_values
from torchrl_devicekit.compat import torch_compat
from torchrl_devicekit.core.devices import HOST, supported_dtypes
from torchrl_devicekit.engine.watch import Watch
from torchrl_devicekit.env.sampling import RandomActions
from torchrl_devicekit.transforms.normalizer import Normalizer

T = TypeVar("T")

_ATOMS = frozenset({type(None), bool, int, float, str, torch.Size, torch.dtype})
_ALWAYS_TWINNED = (nn.Module, TensorSpec, Box, TensorDictBase, RandomPolicy, RandomActions)
_HOLDS_TENSORS = (torch.Tensor, TensorDictBase, TensorSpec, nn.Module)


@dataclass(frozen=True)
class Origin:
    """Where a value was found."""

    #: The module's class and the attribute, such as ``"Actor.state"``.
    path: str
    #: Whether that module is torch's or TorchRL's own, whose calls may cache what they like.
    in_library: bool = True
    in_spec: bool = False
    #: For the dicts in which a module keeps its parameters, buffers and submodules: which of them it is.
    registry: str | None = None


@dataclass
class Holder:
    """An object or a container, and its twin. A container that holds nothing of the device is its own twin."""

    original: object
    twin: object
    origin: Origin
    #: What each of the two held when they last agreed.
    original_contents: Contents
    twin_contents: Contents

    def describe(self, key: object) -> str:
        """Return the module and the attribute under which the user finds ``key``."""
        return _locate(self.original, key, self.origin).path


class CpuCopy:
    """A copy of all that ``roots`` hold, but for the ``shared`` objects. Sync it from the device before its use."""

    def __init__(self, roots: Sequence[object], shared: Iterable[object], device: torch.device) -> None:
        self._roots, self._shared, self._device = roots, list(shared), device
        #: Why the copy must not be used, once there is a reason.
        self.unusable_reason: str | None = None
        #: Why the copy should be used only if the user insists, such as an attribute of an unknown kind.
        self.unsuitable_reason: str | None = None
        #: The first tensor of a lazy module, if there is one.
        self.lazy: str | None = None
        self.holders: list[Holder] = []
        #: The long containers of plain data, which are shared and not watched.
        self.logs: list[object] = []
        self.tensors: dict[int, TensorPair] = {}
        #: By the id of an original, that object and its twin.
        self._twins: dict[int, tuple[Any, Any]] = {}
        #: Whether an attribute has gone back to its original since the last walk.
        self._needs_build = False
        self._build()

    def get_twin(self, original: T) -> T:
        """Return what stands for ``original`` in the copy."""
        return self._twins.get(id(original), (original, original))[1]

    def get_original(self, twin: object) -> object:
        """Return what ``twin`` stands for."""
        return self._originals.get(id(twin), twin)

    def count_numbers(self) -> int:
        """Return how many numbers each batch downloads, the bounds of specs aside."""
        return sum(pair.twin.numel() for pair in self.tensors.values()) - sum(map(torch.numel, self._spec_tensors))

    def is_stale(self) -> bool:
        """Return whether an original shows a change since the last sync. This uses no transfer."""
        return self._attributes.has_changed() or any(map(TensorPair.has_original_changed, self.tensors.values()))

    def sync_from_device(self) -> None:
        """Give the twins the originals' attributes and values."""
        with torch.inference_mode(False):
            watches = self._attributes, self._live_containers, self._twin_attributes
            if self._needs_build or any(watch.has_changed() for watch in watches):
                self._give_attributes_back(live_too=False)
                self._build()
            if self.unusable_reason is None:
                download_values(list(self.tensors.values()))

    def sync_to_device(self) -> None:
        """Give the originals all that has changed in their twins."""
        self._give_attributes_back()
        upload_values(self.tensors.values(), self._device)

    def list_changed_state(self) -> list[TensorPair]:
        """Return the originals that have changed since the last sync, but no weights: a learner may be running."""
        changed = (pair for pair in self.tensors.values() if pair.has_original_changed())
        return [pair for pair in changed if not isinstance(pair.original, nn.Parameter)]

    def check_originals(self, written: Iterable[TensorPair] = ()) -> None:
        """Mark the copy unusable if tensors were ``written`` on the device, or an original's attribute is rebound."""
        paths = [pair.path for pair in written]
        for holder in self.holders if self._attributes.has_changed() else ():
            if holder.twin is not holder.original and not isinstance(holder.original, EnvBase):
                paths += map(holder.describe, find_changes(read_contents(holder.original), holder.original_contents))
        if paths:
            self._mark_unusable(f"{paths[0]} is changed in the original while its copy acts")

    def check_twins(self) -> None:
        """Mark the copy unusable if a call has changed a twin in a way that the rule does not allow."""
        for holder, now, keys in self._find_changed_twins():
            if holder.twin is holder.original:
                if any(self._holds_new_tensor(now.get(key)) for key in keys):
                    self._mark_unusable(f"{holder.origin.path} keeps a new tensor outside a buffer")
            elif not holder.origin.in_library and holder.origin.registry != torch_compat.BUFFER_DICT:
                self._mark_unusable(f"{holder.describe(keys[0])} is rebound or changed by a call")
        for pair in self.tensors.values():
            if pair.twin.grad is not None:
                self._mark_unusable(f"{pair.path} gets a gradient in a call")

    def _mark_unusable(self, reason: str | None) -> None:
        self.unusable_reason = self.unusable_reason or reason

    # From the originals to the twins.

    def _build(self) -> None:
        """Walk the originals. A twin from an earlier walk is kept, since steppers and fast paths refer to it."""
        self._earlier_twins, self._earlier_tensors = self._twins, self.tensors
        self._twins, self.tensors, self.holders = {id(part): (part, part) for part in self._shared}, {}, []
        self._spec_tensors: list[torch.Tensor] = []
        self.unsuitable_reason, self.lazy, self.logs, self._needs_build = None, None, [], False
        self._items = 0
        for root in self._roots:
            self._convert(root, Origin(type(root).__name__))
        self._earlier_twins, self._earlier_tensors = {}, {}
        self._originals = {id(twin): original for original, twin in self._twins.values()}
        self._mark_unusable(rule.check_memory(self.tensors.values(), self._spec_tensors))
        self._attributes = Watch(holder.original for holder in self.holders if holder.twin is not holder.original)
        self._live_containers = Watch(holder.original for holder in self.holders if holder.twin is holder.original)
        self._watch_twins()

    def _convert(self, value: Any, origin: Origin) -> object:
        """Return what the twin holds in place of ``value``."""
        if type(value) in _ATOMS:
            return value
        if id(value) in self._twins:
            return self._twins[id(value)][1]
        if type(value) is torch.device:
            return value if value.type in ("cpu", "meta") else HOST
        if type(value) is types.MethodType:
            owner = self._convert(value.__self__, origin)
            return value if owner is value.__self__ else types.MethodType(value.__func__, owner)
        if type(value) is weakref.ref:  # A recurrent layer knows its weights by these, and a transform its env.
            is_inside = isinstance(value(), torch.Tensor) or id(value()) in self._twins
            return weakref.ref(self._convert(value(), origin)) if is_inside else value
        self._twins[id(value)] = value, value
        if reason := rule.check_copyable(value):
            self._mark_unusable(f"{origin.path} {reason}")
        elif isinstance(value, torch.Tensor):
            self._add_tensor(value, origin)
        elif self._is_root(value) if isinstance(value, EnvBase) else isinstance(value, _ALWAYS_TWINNED):
            self._add_object(value, origin)
        elif rule.is_long_log(value):
            self.logs.append(value)
        elif is_container(value):
            self._add_container(value, origin)
        elif not rule.is_known_kind(value, origin.in_library) and self.unsuitable_reason is None:
            self.unsuitable_reason = f"{origin.path} holds a {type(value).__name__}, a kind that is not known"
        return self._twins[id(value)][1]

    def _is_root(self, value: object) -> bool:
        return any(value is root for root in self._roots)

    def _add_tensor(self, tensor: torch.Tensor, origin: Origin) -> None:
        if nn.parameter.is_lazy(tensor):
            self.lazy = self.lazy or origin.path
        elif not (tensor.is_cpu or tensor.is_meta or torch_compat.is_vmapped(tensor)):
            pair = self.tensors[id(tensor)] = self._earlier_tensors.get(id(tensor)) or TensorPair(tensor, origin.path)
            self._twins[id(tensor)] = tensor, pair.twin
            self._spec_tensors += [tensor] * origin.in_spec

    def _add_object(self, original: Any, origin: Origin) -> None:
        is_data = isinstance(original, (TensorSpec, TensorDictBase))
        if isinstance(original, Normalizer) or (is_data and original.device == HOST):
            return  # All their state is on the host.
        if isinstance(original, nn.Module):
            origin = Origin(type(original).__name__, rule.is_library_module(original))
        elif isinstance(original, TensorSpec):
            origin = replace(origin, in_library=True, in_spec=True)
        twin = self._earlier_twins.get(id(original), (original, original))[1]
        if twin is original or type(twin) is not type(original):  # A parametrization changes a module's class.
            twin = object.__new__(type(original))  # A parametrized module refuses copy.copy.
            vars(twin).update(vars(original))
            for name in vars(twin).keys() & list_caches(twin):
                cache = vars(twin)[name]
                vars(twin)[name] = type(cache)() if type(cache) in (dict, deque) else None
        self._twins[id(original)] = original, twin
        contents = read_contents(original)
        converted = {key: self._convert(value, _locate(original, key, origin)) for key, value in contents.items()}
        write_contents(twin, converted)
        self.holders.append(Holder(original, twin, origin, contents, converted))

    def _add_container(self, original: Any, origin: Origin) -> None:
        contents = read_contents(original)
        converted = {key: self._convert(value, _locate(original, key, origin)) for key, value in contents.items()}
        if not origin.registry and not origin.in_spec:
            self._count_items(contents.values(), origin)
        needs_twin = bool(find_changes(converted, contents) or origin.registry)
        if isinstance(original, tuple):
            self._twins[id(original)] = original, rebuild_tuple(original, converted) if needs_twin else original
            return
        twin = original
        if needs_twin:
            twin = self._earlier_twins.get(id(original), (original, original))[1]
            twin = copy.copy(original) if twin is original else twin
            write_contents(twin, converted)
        self._twins[id(original)] = original, twin
        self.holders.append(Holder(original, twin, origin, contents, converted))

    def _count_items(self, items: Iterable[object], origin: Origin) -> None:
        self._items += sum(rule.ITEMS_IN_A_TENSOR if type(item) is torch.Tensor else 1 for item in items)
        if self._items > rule.MAX_ITEMS and self.unsuitable_reason is None:
            self.unsuitable_reason = f"{origin.path} holds too many items to copy for each batch"

    # From the twins to the originals.

    def _watch_twins(self) -> None:
        """Leave out the envs, which only cache, and what a library keeps in a live container, such as video frames."""
        self._changeable = [
            holder
            for holder in self.holders
            if not isinstance(holder.original, EnvBase)
            and (holder.twin is not holder.original or not holder.origin.in_library)
        ]
        self._twin_attributes = Watch(holder.twin for holder in self._changeable)

    def _find_changed_twins(self) -> list[tuple[Holder, Contents, list[Hashable]]]:
        """Return each holder whose twin has changed, with the twin's contents and the keys that changed."""
        if not self._twin_attributes.has_changed():
            return []
        found = ((holder, read_contents(holder.twin)) for holder in self._changeable)
        return [(holder, now, keys) for holder, now in found if (keys := find_changes(now, holder.twin_contents))]

    def _give_attributes_back(self, live_too: bool = True) -> None:
        """Between batches it is the user who changes a live container, and so it is left alone."""
        changes = [found for found in self._find_changed_twins() if live_too or found[0].twin is not found[0].original]
        for holder, now, keys in changes:
            contents = read_contents(holder.original)
            newer = [] if holder.twin is holder.original else self._list_changed_keys(holder, contents)
            for key in [key for key in keys if key not in newer]:
                before = holder.original_contents.get(key)
                if key not in now:
                    contents.pop(key, None)
                elif isinstance(before, torch.Tensor) and before.is_cpu:
                    contents[key] = now[key]
                else:
                    contents[key] = self._convert_back(now[key], holder.describe(key))
            holder.original_contents = {
                key: value if key not in newer else holder.original_contents.get(key) for key, value in contents.items()
            }
            write_contents(holder.original, contents)
            holder.twin_contents = read_contents(holder.twin)
        if changes:
            self._needs_build = True
            self._watch_twins()

    def _list_changed_keys(self, holder: Holder, contents: Contents) -> list[Hashable]:
        """Return the keys of an original that were rebound, or whose tensor was written to. There the original wins."""
        pairs = {key: self.tensors.get(id(value)) for key, value in contents.items()}
        written = [key for key, pair in pairs.items() if pair and pair.has_original_changed()]
        return find_changes(contents, holder.original_contents) + written

    def _convert_back(self, value: Any, path: str) -> object:
        """Return what the original holds in place of ``value``. A new tensor goes to the device, if it fits there."""
        if id(value) in self._originals:
            return self._originals[id(value)]
        if isinstance(value, torch.Tensor):
            if not value.is_cpu or value.dtype not in supported_dtypes(self._device) or torch_compat.is_vmapped(value):
                return value
            pair = upload_twin(value, self._device, path)
            self.tensors[id(pair.original)], self._originals[id(value)] = pair, pair.original
            return pair.original
        if isinstance(value, _HOLDS_TENSORS):
            return value.to(self._device)
        if not is_container(value):
            return self._device if value is HOST else value
        contents = {key: self._convert_back(item, path) for key, item in read_contents(value).items()}
        if not find_changes(contents, read_contents(value)):
            return value
        if isinstance(value, tuple):
            return rebuild_tuple(value, contents)
        write_contents(result := copy.copy(value), contents)
        return result

    def _holds_new_tensor(self, value: object) -> bool:
        """A tensor that the user has kept on the host all along is its own twin."""
        tensors = (leaf for leaf in iter_nested(value) if isinstance(leaf, _HOLDS_TENSORS))
        return any(self._originals.get(id(leaf)) is not leaf for leaf in tensors)


def _locate(holder: object, key: object, origin: Origin) -> Origin:
    """Return the origin of what ``holder`` holds under ``key``. A module's own dicts add nothing to the path."""
    if isinstance(holder, nn.Module) and key in torch_compat.REGISTERED_DICTS:
        return replace(origin, registry=str(key))
    if isinstance(holder, nn.Module) or origin.registry:
        return Origin(f"{origin.path}.{key}", origin.in_library, origin.in_spec)
    return origin
