"""Flat dicts keyed as TensorDict keys them: far cheaper to build and read than the TensorDicts themselves."""

from __future__ import annotations

import functools
from collections import defaultdict
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, TensorDict, TensorDictBase

from torchrl_devicekit.compat import tensordict_compat
from torchrl_devicekit.core.arrays import Array
from torchrl_devicekit.core.dtypes import to_array
from torchrl_devicekit.core.keys import Key, KeyPath, as_path

#: Entries by key. A value on the host is a NumPy array where an array can hold it, and any other value is a tensor.
#: Non-tensor data and lazy stacks stay as the TensorDict held them.
Flat = dict[Key, Any]
#: What a transform's own hooks and its fast path, respectively, read and write.
Entries: TypeAlias = TensorDictBase | Flat
Value = Array | torch.Tensor
#: The batch size of each nested TensorDict, by its path without ``"next"``. One that is not listed has its parent's.
Groups = dict[KeyPath, torch.Size]


def as_tensor(value: Any) -> Any:
    """Return a tensor that shares an array's memory. Anything but an array is returned as it is."""
    return torch.from_numpy(value) if type(value) is np.ndarray else value


def as_value(value: Any) -> Any:
    """Return an array that shares a tensor's memory, if an array can hold that tensor, and else ``value`` itself."""
    if type(value) is torch.Tensor and value.is_cpu and not value.requires_grad:
        try:
            return value.numpy()
        except (TypeError, RuntimeError):  # bfloat16, sparse and the like.
            pass
    return value


def as_array(value: Value) -> Array:
    """Return ``value`` as an array, downloading it if it is on a device."""
    return value if isinstance(value, np.ndarray) else to_array(value)


def set_entry(entries: Entries, key: Key, value: Value, like: Value) -> None:
    """Store ``value`` on the device of ``like``, as an array where a flat dict takes one, and else as a tensor."""
    if not isinstance(like, np.ndarray) and not like.is_cpu:
        value = as_tensor(value).to(like.device)
    if type(entries) is dict:
        entries[key] = value if type(value) is np.ndarray else as_value(value)
    else:
        entries.set(key, as_tensor(value))  # type: ignore[union-attr]


def list_nodes_with(node: TensorDictBase, key: Key) -> list[TensorDictBase]:
    """Return each tensordict that holds a tensor of ``key`` under its last name. A lazy stack has one for each part."""
    if isinstance(node, LazyStackedTensorDict):
        return [inner for part in node.tensordicts for inner in list_nodes_with(part, key)]
    first, *rest = as_path(key)
    if first not in node.keys():  # noqa: SIM118
        return []
    return list_nodes_with(node.get(first), tuple(rest)) if rest else [node]


def flatten(tensordict: TensorDict, groups: Groups, path: KeyPath = ()) -> Flat:
    """Return a TensorDict's entries as a flat dict, and note the batch size of each nested one in ``groups``.

    A nested value of any other class, such as a lazy stack, stays one entry.
    """
    entries: Any = tensordict_compat.get_entries(tensordict)
    if TensorDict not in map(type, entries.values()):
        return entries.copy()
    flat: Flat = {}
    for name, value in entries.items():
        if type(value) is TensorDict and tensordict_compat.get_entries(value):
            if inner := _extend_path(path, name):
                groups[inner] = value.batch_size
            flat.update({(name, *as_path(key)): leaf for key, leaf in flatten(value, groups, inner).items()})
        else:
            flat[name] = value
    return flat


def nest(
    flat: dict[Any, Any],
    batch_size: torch.Size,
    device: torch.device | None,
    groups: Groups | None = None,
    time: int | None = None,
) -> TensorDict:
    """Return a TensorDict of the entries, unchecked: they must have this batch size and device already.

    ``time`` is the index of the dimension to name ``"time"``, if there is one.
    """
    if time is None and tuple not in map(type, flat):
        return tensordict_compat.make_unchecked(flat, batch_size, device)
    return _fill(_lay_out(tuple(flat)), flat, batch_size, device, groups or {}, time)


class _Layout(NamedTuple):
    """A TensorDict's entries, each with its flat key, and its nested TensorDicts, each with its path in ``Groups``."""

    leaves: list[tuple[str, Key]]
    nodes: list[tuple[str, KeyPath, _Layout]]


@functools.lru_cache(256)
def _lay_out(keys: tuple[Key, ...], depth: int = 0, path: KeyPath = ()) -> _Layout:
    leaves, nodes = [], defaultdict(list)
    for key in keys:
        name, *rest = as_path(key)[depth:]
        if rest:
            nodes[name].append(key)
        else:
            leaves.append((name, key))
    paths = {name: _extend_path(path, name) for name in nodes}
    return _Layout(leaves, [(name, at, _lay_out(tuple(nodes[name]), depth + 1, at)) for name, at in paths.items()])


def _fill(
    layout: _Layout, flat: Flat, size: torch.Size, device: torch.device | None, groups: Groups, time: int | None
) -> TensorDict:
    entries = {name: flat[key] for name, key in layout.leaves}
    for name, path, inner in layout.nodes:
        entries[name] = _fill(inner, flat, groups.get(path, size), device, groups, time)
    names = None if time is None else [None] * time + ["time"] + [None] * (len(size) - time - 1)
    return tensordict_compat.make_unchecked(entries, size, device, names)


def _extend_path(path: KeyPath, name: str) -> KeyPath:
    return (*path, name) if path or name != "next" else ()
