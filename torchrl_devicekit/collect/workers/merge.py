"""Brings the learner's changes into a worker's replica, and keeps the changes that the replica made itself."""

from __future__ import annotations

import functools
import sys
import types
from collections import deque
from collections.abc import Container, Iterable
from typing import Any

import gymnasium
import numpy as np
import torch
from tensordict import TensorDictBase
from torch import nn
from torchrl.collectors import BaseCollector
from torchrl.data import ReplayBuffer, TensorSpec
from torchrl.envs import EnvBase

from torchrl_devicekit.collect.contents import read_contents, rebuild_tuple, write_contents
from torchrl_devicekit.processes import pickling

_MERGED = (dict, list, deque, types.CellType, types.SimpleNamespace, nn.Module, TensorDictBase, TensorSpec)
_TAKEN_WHOLE = (type, torch.Tensor, types.ModuleType, EnvBase, gymnasium.Env, BaseCollector, ReplayBuffer)
_read = functools.partial(read_contents, with_hooks=True)


class Merger:
    """A three-way merge, as in version control, of objects.

    ``own`` is the worker's replica, and ``old`` and ``new`` are the learner's object at the last batch and now. What
    differs between ``old`` and ``new`` is written to ``own``, and so is every trainable parameter.

    Args:
        shared: The ids of objects that are the worker's own in all three versions, such as its env.
        kept: The ids of parts of ``new`` for which ``own`` keeps what it has, whether they differ from ``old`` or not.
    """

    def __init__(self, shared: Container[int], kept: Container[int]) -> None:
        self._shared, self._kept = shared, kept
        #: By the id of a part of ``new``: that part, held so that its id stays taken, and its counterpart in ``own``.
        self._counterparts: dict[int, tuple[object, object]] = {}
        #: What the learner has changed, other than trainable parameters.
        self.changes: list[object] = []

    def merge(self, own: Any, old: Any, new: Any) -> Any:
        """Return ``own``, changed in place where it can be, or else ``new``."""
        if id(new) in self._shared:
            return new
        if id(new) in self._counterparts:
            return self._counterparts[id(new)][1]
        if id(new) in self._kept:
            self._counterparts[id(new)] = new, own
            return own
        if all(isinstance(value, torch.Tensor) for value in (own, old, new)):
            return self._merge_tensor(own, old, new)
        if type(own) is type(old) is type(new) and old is not new:
            parts = [found for found in map(_split, (own, old, new)) if found is not None]
            if parts and len(set(map(len, parts))) == 1:
                return _join(own, map(self.merge, *parts))
            if _is_mergeable(new) and self._merge_contents(own, old, new):
                return own
        return own if _are_equal(old, new, set()) else self._take(new)

    def finish(self) -> None:
        """Point what was taken whole from ``new``, such as a new hook, at the replica's objects."""
        pending, seen = list(self.changes), dict(self._counterparts)
        while pending:
            pending.extend(_split(value := pending.pop()) or ())
            if id(value) not in seen and id(value) not in self._shared and _is_mergeable(value):
                seen[id(value)], contents = (value, value), _read(value)
                write_contents(value, {key: self._translate(item) for key, item in contents.items()}, with_hooks=True)
                pending.extend(contents.values())

    def _merge_tensor(self, own: torch.Tensor, old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
        trainable = isinstance(new, nn.Parameter) and new.requires_grad
        if trainable or not _are_equal(old, new, set()):
            if nn.parameter.is_lazy(own) or (own.shape, own.dtype) != (new.shape, new.dtype):
                own = self._take(new)
            elif not own.is_meta:
                own.data = new.data
                self.changes += [] if trainable else [own]
        self._counterparts[id(new)] = new, own
        return own

    def _merge_contents(self, own: object, old: object, new: object) -> bool:
        """Merge entry by entry. Return ``False``, and do nothing, if the entries cannot be matched by their keys."""
        mine, before, after = map(_read, (own, old, new))
        if isinstance(new, (list, deque)) and not len(mine) == len(before) == len(after):
            return False
        hashed_by_id = (object.__hash__, torch.Tensor.__hash__)
        if not _have_same_code(old, new) or any(type(key).__hash__ in hashed_by_id for key in after):
            return False
        self._counterparts[id(new)] = new, own
        merged = {key: value for key, value in mine.items() if key in after or key not in before}
        for key, value in after.items():
            if key in mine and key in before:
                merged[key] = self.merge(mine[key], before[key], value)
            elif key not in before or not _are_equal(before[key], value, set()):
                merged[key] = self._take(value)
        if isinstance(own, dict) and list(before) != list(after):  # A module calls its hooks in the order of a dict.
            merged = {key: merged[key] for key in after if key in merged} | merged
            own.clear()
        write_contents(own, merged, with_hooks=True)
        return True

    def _take(self, new: object) -> Any:
        self.changes.append(new)
        return self._translate(new)

    def _translate(self, value: object) -> object:
        """Return the replica's counterpart of a part of ``new``. A function cannot be given other cells."""
        if (parts := _split(value)) is not None:
            return _join(value, map(self._translate, parts))
        return value if type(value) is types.CellType else self._counterparts.get(id(value), (value, value))[1]


def _is_mergeable(value: Any) -> bool:
    """Return whether an unpickled value is a copy that can be changed entry by entry."""
    if isinstance(value, _TAKEN_WHOLE):
        return False
    if isinstance(value, types.FunctionType):  # One that was pickled by its name has the globals of its module.
        return value.__globals__ is not getattr(sys.modules.get(value.__module__), "__dict__", None)
    is_plain = type(value).__reduce_ex__ is object.__reduce_ex__ and type(value).__reduce__ is object.__reduce__
    return isinstance(value, _MERGED) or (is_plain and hasattr(value, "__dict__"))


def _split(value: object) -> tuple[Any, ...] | None:
    """Return the parts of a tuple, a bound method or a partial, which cannot be changed in place."""
    if isinstance(value, tuple):
        return value if type(value) is tuple or hasattr(value, "_fields") else None
    if type(value) is types.MethodType:
        return value.__func__, value.__self__
    return (value.func, *value.args, *value.keywords.values()) if type(value) is functools.partial else None


def _join(value: Any, parts: Iterable[Any]) -> Any:
    """Return ``value`` rebuilt from other parts, or itself if they are the same."""
    parts = tuple(parts)
    if all(new is old for new, old in zip(parts, _split(value) or (), strict=True)):
        return value
    if isinstance(value, tuple):
        return rebuild_tuple(value, dict(enumerate(parts)))
    if type(value) is types.MethodType:
        return types.MethodType(*parts)
    split = 1 + len(value.args)
    return functools.partial(parts[0], *parts[1:split], **dict(zip(value.keywords, parts[split:], strict=True)))


def _are_equal(old: Any, new: Any, visited: set[int]) -> bool:
    """Whether two copies of an object have the same contents. NaN equals NaN here."""
    if old is new or id(new) in visited:
        return True
    if type(old) is not type(new):
        return False
    if isinstance(new, torch.Tensor):
        if nn.parameter.is_lazy(new) or new.is_meta:
            return True
        same_kind = (old.shape, old.dtype) == (new.shape, new.dtype)
        return same_kind and bool(((old == new) | (old.isnan() & new.isnan())).all())
    if isinstance(new, np.ndarray) and new.dtype != object:
        return (old.shape, old.dtype, old.tobytes()) == (new.shape, new.dtype, new.tobytes())
    if isinstance(new, (set, frozenset)):
        return len(old) == len(new) if any(map(_is_mergeable, new)) else old == new
    if (after := _split(new)) is not None:
        before = _split(old) or ()
        return len(before) == len(after) and all(_are_equal(a, b, visited) for a, b in zip(before, after, strict=True))
    if not _is_mergeable(new):
        try:
            return pickling.dumps(old) == pickling.dumps(new)
        except TypeError:  # A weak reference or a lock, which its holder made anew as it was unpickled.
            return True
    visited.add(id(new))
    before, after = (tuple(_read(each).items()) for each in (old, new))
    return _have_same_code(old, new) and _are_equal(before, after, visited)


def _have_same_code(old: Any, new: object) -> bool:
    return type(new) is not types.FunctionType or new.__code__ == old.__code__
