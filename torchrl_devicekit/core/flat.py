"""Flat dicts keyed as TensorDict keys them: far cheaper to build and read than the TensorDicts themselves."""

from __future__ import annotations

from typing import Any

import torch
from tensordict import TensorDict

from torchrl_devicekit.compat import tensordict_compat
from torchrl_devicekit.core.dtypes import Key

Flat = dict[Key, Any]
#: The batch size of each nested TensorDict, by its path without ``"next"``. One that is not listed has its parent's.
Groups = dict[tuple[str, ...], torch.Size]


def as_path(key: Key) -> tuple[str, ...]:
    """``key`` as a tuple."""
    return (key,) if isinstance(key, str) else key


def as_key(path: tuple[str, ...]) -> Key:
    """``path`` as TensorDict spells it."""
    return path[0] if len(path) == 1 else path


def flatten(tensordict: TensorDict, groups: Groups, path: tuple[str, ...] = ()) -> Flat:
    """The entries of a plain TensorDict; its nodes' batch sizes go into ``groups``. Other kinds of node stay whole."""
    entries: Any = tensordict_compat.entries(tensordict)
    if TensorDict not in map(type, entries.values()):
        return entries.copy()
    flat: Flat = {}
    for name, value in entries.items():
        if type(value) is TensorDict and tensordict_compat.entries(value):
            if inner := _below(path, name):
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
    path: tuple[str, ...] = (),
    time: int | None = None,
) -> TensorDict:
    """A TensorDict over values that have this batch size and device already. ``time`` is the dimension of that name."""
    if time is None and tuple not in map(type, flat):
        return tensordict_compat.new_tensordict(flat, batch_size, device)
    entries: dict[str, Any] = {}
    nodes: dict[str, Flat] = {}
    for key, value in flat.items():
        if type(key) is str:
            entries[key] = value
        else:
            nodes.setdefault(key[0], {})[key[1] if len(key) == 2 else key[1:]] = value
    for name, node in nodes.items():
        inner = _below(path, name)
        entries[name] = nest(node, groups.get(inner, batch_size) if groups else batch_size, device, groups, inner, time)
    names = None if time is None else ["time" if dim == time else None for dim in range(len(batch_size))]
    return tensordict_compat.new_tensordict(entries, batch_size, device, names)


def _below(path: tuple[str, ...], name: str) -> tuple[str, ...]:
    return (*path, name) if path or name != "next" else ()
