"""Brings the learner's changes into a worker's replica, and leaves the replica's own."""

from __future__ import annotations

import types
from collections.abc import Container
from typing import Any

import numpy as np
import torch
from torch import nn

from torchrl_devicekit.collect.workers import graph
from torchrl_devicekit.processes import pickling


class Merge:
    """Goes through three versions of an object at once: the worker's own, and the learner's ``old`` and ``new``.

    The objects whose ids are ``shared`` are the worker's in all three.
    """

    def __init__(self, shared: Container[int]) -> None:
        self._shared = shared
        #: By the id of a part of ``new``: it, and the part of the replica that stands for it.
        self._own: dict[int, tuple[Any, Any]] = {}
        #: What the learner has changed, other than trainable parameters.
        self.changes: list[Any] = []

    def __call__(self, own: Any, old: Any, new: Any) -> Any:
        """``own``, changed in place where it can be."""
        if id(new) in self._shared:
            return new
        if id(new) in self._own:
            return self._own[id(new)][1]
        if all(isinstance(value, torch.Tensor) for value in (own, old, new)):
            return self._tensor(own, old, new)
        if type(own) is type(old) is type(new) and old is not new:
            parts = [graph.members(value) for value in (own, old, new)]
            if None not in parts and len(set(map(len, parts))) == 1:  # type: ignore[arg-type]
                return graph.rebuilt(own, map(self, *parts))  # type: ignore[arg-type]
            if graph.is_node(new) and self._node(own, old, new):
                return own
        return own if _alike(old, new, set()) else self._taken(new)

    def finish(self) -> None:
        """Make what has been taken whole refer to the replica."""
        for node, content in graph.walk(self.changes, self._own):
            for key, value in content.items():
                if (own := self._translated(value)) is not value and key != "__closure__":
                    graph.put(node, key, own)

    def _tensor(self, own: torch.Tensor, old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
        trained = isinstance(new, nn.Parameter) and new.requires_grad
        if not trained and _alike(old, new, set()):
            pass
        elif nn.parameter.is_lazy(own) or (own.shape, own.dtype) != (new.shape, new.dtype):
            own = self._taken(new)
        elif not own.is_meta:
            own.data = new.data
            self.changes += [] if trained else [own]
        self._own[id(new)] = new, own
        return own

    def _node(self, own: Any, old: Any, new: Any) -> bool:
        mine, before, after = map(graph.slots, (own, old, new))
        if isinstance(new, graph.SEQUENCES) and not len(mine) == len(before) == len(after):
            return False
        if not _same_code(old, new):
            return False
        if isinstance(new, dict) and any(
            type(key).__hash__ in (object.__hash__, torch.Tensor.__hash__) for key in after
        ):
            return False
        self._own[id(new)] = new, own
        for key, value in after.items():
            if key in mine and key in before:
                if (merged := self(mine[key], before[key], value)) is not mine[key]:
                    graph.put(own, key, merged)
            elif key not in before or not _alike(before[key], value, set()):
                graph.put(own, key, self._taken(value))
        for key in before.keys() - after.keys():
            graph.remove(own, key)
        return True

    def _taken(self, new: Any) -> Any:
        self.changes.append(new)
        return self._translated(new)

    def _translated(self, value: Any) -> Any:
        return graph.mapped(value, lambda leaf: self._own.get(id(leaf), (leaf, leaf))[1])


def _alike(old: Any, new: Any, assumed: set[int]) -> bool:
    """Whether two copies of an object have the same contents."""
    if old is new or id(new) in assumed:
        return True
    if type(old) is not type(new):
        return False
    if isinstance(new, torch.Tensor):
        if nn.parameter.is_lazy(new) or new.is_meta:
            return True
        return (old.shape, old.dtype) == (new.shape, new.dtype) and bool(((old == new) | (old != old)).all())
    if isinstance(new, np.ndarray) and new.dtype != object:
        return (old.shape, old.dtype, old.tobytes()) == (new.shape, new.dtype, new.tobytes())
    if isinstance(new, (set, frozenset)):
        return len(old) == len(new) if any(map(graph.is_node, new)) else old == new
    if (parts := graph.members(new)) is not None:
        before = graph.members(old) or ()
        return len(before) == len(parts) and all(_alike(a, b, assumed) for a, b in zip(before, parts, strict=True))
    if not graph.is_node(new):
        try:
            return pickling.dumps(old) == pickling.dumps(new)
        except TypeError:  # A weak reference or a lock, which its holder made anew as it was opened.
            return True
    assumed.add(id(new))
    return _same_code(old, new) and _alike(tuple(graph.slots(old).items()), tuple(graph.slots(new).items()), assumed)


def _same_code(old: Any, new: Any) -> bool:
    return type(new) is not types.FunctionType or new.__code__ == old.__code__
