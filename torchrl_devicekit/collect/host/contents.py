"""Reading and writing what a container or an object holds, in one form for all of them."""

from __future__ import annotations

import argparse
import dataclasses
import types
from collections import deque
from collections.abc import Hashable, Iterator
from typing import Any

from tensordict import TensorDictBase
from torch import nn
from torchrl.data import TensorSpec
from torchrl.envs import EnvBase, Transform

from torchrl_devicekit.compat import torch_compat, torchrl_compat
from torchrl_devicekit.transforms.chain import CACHE_ATTRIBUTES

#: A dict's entries, a list's items by index, or an object's attributes by name.
Contents = dict[Any, Any]

_COLLECTIONS = (list, tuple, deque, set)


def is_container(value: object) -> bool:
    """Return whether ``value`` is a plain container, a namespace or a dataclass instance."""
    if isinstance(value, (dict, *_COLLECTIONS, types.SimpleNamespace, argparse.Namespace)):
        return True
    return dataclasses.is_dataclass(value) and not isinstance(value, (type, nn.Module, TensorSpec))


def list_caches(holder: object) -> tuple[str, ...]:
    """Return the names of the attributes that ``holder`` can work out again. A twin keeps its own."""
    if isinstance(holder, (EnvBase, Transform)):
        return (*torchrl_compat.ENV_CACHES, *CACHE_ATTRIBUTES, "_sampler", "_stepper")
    return torchrl_compat.DATA_CACHES if isinstance(holder, (TensorDictBase, TensorSpec)) else ()


def read_contents(holder: Any) -> Contents:
    """Return a copy of what ``holder`` holds, without its caches and a module's hooks."""
    if isinstance(holder, dict):
        return dict(holder)
    if isinstance(holder, _COLLECTIONS):
        return dict(enumerate(holder))
    if not hasattr(holder, "__dict__"):
        return {field.name: getattr(holder, field.name) for field in dataclasses.fields(holder)}
    skipped = {*list_caches(holder), *(torch_compat.HOOK_DICTS if isinstance(holder, nn.Module) else ())}
    return {name: value for name, value in vars(holder).items() if name not in skipped}


def write_contents(holder: Any, contents: Contents) -> None:
    """Make ``holder`` hold ``contents``, past any lock or ``__setattr__`` of its class."""
    now = read_contents(holder)
    changed = find_changes(contents, now)
    if changed and isinstance(holder, (list, deque, set)):
        holder.clear()
        (holder.update if isinstance(holder, set) else holder.extend)(contents.values())
        return
    entries = holder if isinstance(holder, dict) else getattr(holder, "__dict__", None)
    for key in changed:
        if entries is None:  # A dataclass with slots.
            object.__setattr__(holder, str(key), contents[key])
        elif key in contents:
            entries[key] = contents[key]
        else:
            del entries[key]


def rebuild_tuple(original: tuple[object, ...], contents: Contents) -> tuple[object, ...]:
    """Return a tuple of the type of ``original``, such as a named tuple, with other contents."""
    return tuple.__new__(type(original), contents.values())


def find_changes(now: Contents, before: Contents) -> list[Hashable]:
    """Return the keys that were added, removed or bound to another object."""
    changed = [key for key, value in now.items() if key not in before or before[key] is not value]
    return changed + [key for key in before if key not in now]


def iter_nested(value: object, depth: int = 8) -> Iterator[object]:
    """Yield ``value``, or all that it holds if it is a container. The depth ends a container that holds itself."""
    if not is_container(value):
        yield value
    elif depth:
        for item in read_contents(value).values():
            yield from iter_nested(item, depth - 1)
