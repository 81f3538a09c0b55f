"""Reading and writing what a container or an object holds, in one form. The CPU copy and the workers walk by it."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import types
from collections import deque
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import nn
from torchrl.data import TensorSpec
from torchrl.envs import EnvBase, Transform

from torchrl_devicekit.compat import torch_compat, torchrl_compat
from torchrl_devicekit.transforms.chain import CACHE_ATTRIBUTES

#: A dict's entries, a list's items by index, or an object's attributes by name.
Contents = dict[Any, Any]

_COLLECTIONS = (list, tuple, deque, set)
#: What these hold is not in their ``__dict__``.
_WITHOUT_DICT = (types.CellType, types.FunctionType, torch.jit.RecursiveScriptModule)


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


def read_contents(holder: Any, with_hooks: bool = False) -> Contents:
    """Return a copy of what ``holder`` holds, without its caches. A module's hooks count only ``with_hooks``."""
    if isinstance(holder, dict):
        return dict(holder)
    if isinstance(holder, _COLLECTIONS):
        return dict(enumerate(holder))
    if isinstance(holder, _WITHOUT_DICT):
        return _read_without_dict(holder)
    if not hasattr(holder, "__dict__"):
        return {field.name: getattr(holder, field.name) for field in dataclasses.fields(holder)}
    skipped = {
        *list_caches(holder),
        *(torch_compat.HOOK_DICTS if isinstance(holder, nn.Module) and not with_hooks else ()),
    }
    return {name: value for name, value in vars(holder).items() if name not in skipped}


def write_contents(holder: Any, contents: Contents, with_hooks: bool = False) -> None:
    """Make ``holder`` hold ``contents``, past any lock or ``__setattr__`` of its class."""
    changed = find_changes(contents, read_contents(holder, with_hooks))
    if changed and isinstance(holder, (list, deque, set)):
        holder.clear()
        (holder.update if isinstance(holder, set) else holder.extend)(contents.values())
        return
    entries = holder if isinstance(holder, dict) else getattr(holder, "__dict__", None)
    if isinstance(holder, types.FunctionType):
        entries = holder.__globals__
    for key in changed:
        if key == "__defaults__" or isinstance(holder, torch.jit.RecursiveScriptModule):
            setattr(holder, str(key), contents[key])
        elif entries is None:  # A dataclass with slots, or a cell.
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


def _read_without_dict(holder: Any) -> Contents:
    if isinstance(holder, types.FunctionType):
        used = {name: value for name, value in holder.__globals__.items() if not name.startswith("__")}
        return {**used, **dict(enumerate(holder.__closure__ or ())), "__defaults__": holder.__defaults__}
    if isinstance(holder, nn.Module):
        parts = holder.named_parameters(recurse=False), holder.named_buffers(recurse=False), holder.named_children()
        return {name: value for part in parts for name, value in part}
    with contextlib.suppress(ValueError):  # The variable has no value yet.
        return {"cell_contents": holder.cell_contents}
    return {}
