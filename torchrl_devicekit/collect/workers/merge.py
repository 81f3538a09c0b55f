"""Brings the learner's changes into a worker's replica, and keeps the changes that the replica made itself."""

from __future__ import annotations

import types
from collections.abc import Container, Iterable
from typing import Any

import numpy as np
import torch
from torch import nn

from torchrl_devicekit.collect.workers import objects
from torchrl_devicekit.processes import pickling


class Merger:
    """A three-way merge, as in version control, of objects.

    ``own`` is the worker's replica, and ``old`` and ``new`` are the learner's object at the last batch and now. What
    differs between ``old`` and ``new`` is written to ``own``, and so is every trainable parameter.

    Args:
        shared: The ids of objects that are the worker's own in all three versions, such as its env.
    """

    def __init__(self, shared: Container[int]) -> None:
        self._shared = shared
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
        if all(isinstance(value, torch.Tensor) for value in (own, old, new)):
            return self._merge_tensor(own, old, new)
        if type(own) is type(old) is type(new) and old is not new:
            parts = [found for found in map(objects.get_parts, (own, old, new)) if found is not None]
            if parts and len(set(map(len, parts))) == 1:
                return objects.replace_parts(own, map(self.merge, *parts))
            if objects.is_node(new) and self._merge_node(own, old, new):
                return own
        return own if _are_equal(old, new, set()) else self._take(new)

    def finish(self) -> None:
        """Point what was taken whole from ``new``, such as a new hook, at the replica's objects."""
        for node, slots in objects.walk(self.changes, self._counterparts):
            for key, value in slots.items():
                if (own := self._translate(value)) is not value and key != "__closure__":
                    objects.write_slot(node, key, own)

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

    def _merge_node(self, own: object, old: object, new: object) -> bool:
        """Merge slot by slot. Return ``False``, and do nothing, if the slots cannot be matched by their keys."""
        mine, before, after = map(objects.read_slots, (own, old, new))
        if isinstance(new, objects.SEQUENCES) and not len(mine) == len(before) == len(after):
            return False
        hashed_by_id = (object.__hash__, torch.Tensor.__hash__)
        if not _have_same_code(old, new) or any(type(key).__hash__ in hashed_by_id for key in after):
            return False
        self._counterparts[id(new)] = new, own
        for key, value in after.items():
            if key in mine and key in before:
                if (merged := self.merge(mine[key], before[key], value)) is not mine[key]:
                    objects.write_slot(own, key, merged)
            elif key not in before or not _are_equal(before[key], value, set()):
                objects.write_slot(own, key, self._take(value))
        for key in before.keys() - after.keys():
            objects.remove_slot(own, key)
        if isinstance(own, dict) and list(before) != list(after):
            _reorder(own, after)
        return True

    def _take(self, new: object) -> Any:
        self.changes.append(new)
        return self._translate(new)

    def _translate(self, value: object) -> object:
        return objects.map_parts(value, lambda part: self._counterparts.get(id(part), (part, part))[1])


def _reorder(entries: dict[object, object], order: Iterable[object]) -> None:
    """Put these keys in this order, ahead of any others. A module calls its hooks in the order of a dict."""
    wanted = list(dict.fromkeys([*(key for key in order if key in entries), *entries]))
    for key in wanted if wanted != list(entries) else ():
        entries[key] = entries.pop(key)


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
        return len(old) == len(new) if any(map(objects.is_node, new)) else old == new
    if (after := objects.get_parts(new)) is not None:
        before = objects.get_parts(old) or ()
        return len(before) == len(after) and all(_are_equal(a, b, visited) for a, b in zip(before, after, strict=True))
    if not objects.is_node(new):
        try:
            return pickling.dumps(old) == pickling.dumps(new)
        except TypeError:  # A weak reference or a lock, which its holder made anew as it was unpickled.
            return True
    visited.add(id(new))
    before, after = (tuple(objects.read_slots(node).items()) for node in (old, new))
    return _have_same_code(old, new) and _are_equal(before, after, visited)


def _have_same_code(old: Any, new: object) -> bool:
    return type(new) is not types.FunctionType or new.__code__ == old.__code__
