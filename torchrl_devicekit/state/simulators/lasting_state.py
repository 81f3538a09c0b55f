"""What an env and its wrappers carry from one episode into the next: random generators and running statistics."""

from __future__ import annotations

import contextlib
import copy
import functools
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import VectorWrapper

from torchrl_devicekit.core.spaces import walk_space
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.state.simulators.nested_generators import Path, find_generators, follow_path, get_entries
from torchrl_devicekit.state.values.generators import read_generator, write_generator

#: For each name such as ``"CartPoleEnv.0 _np_random"``, the kind of the attribute and a copy of its state. A nested
#: generator has its path for a name. If an earlier path leads to it too, the entry is ``("same", that_path)``.
SavedState = dict[Any, tuple[str, Any]]

_MOMENTS = ("mean", "var", "count")
#: The classes whose objects :func:`_read` can read, numbers aside.
_STATEFUL = {"Generator", "RandomState", "Random", "RunningMeanStd", "ALEInterface"}


class LastingState:
    """Reads and writes that state in the attributes of ``layers``, and of the spaces that they hold.

    A layer is named by its class, so a saved state also fits an env that has other wrappers besides.
    """

    def __init__(self, layers: Iterable[Any]) -> None:
        self._owners: dict[str, Any] = {}
        self._nested: list[Path] = []
        seen: Counter[str] = Counter()
        for layer in layers:
            name = f"{type(layer).__name__}.{seen[type(layer).__name__]}"
            seen[type(layer).__name__] += 1
            self._owners[name] = layer
            for attribute, value in vars(layer).items():
                for path, space, _ in walk_space(value) if isinstance(value, gymnasium.Space) else ():
                    self._owners[".".join((name, attribute, *path))] = space

    def search(self) -> None:
        """Look for nested generators, which :meth:`read` then includes. This takes too long for every episode."""
        self._nested = find_generators(self._owners)

    def read(self) -> SavedState:
        """Return a copy of all of it."""
        found: SavedState = {}
        names: dict[int, object] = {}
        for name, owner in self._owners.items():
            entries = {key: item for key, item in vars(owner).items() if _may_have_state(type(item))}  # type: ignore[arg-type]
            # Such a wrapper's other numbers are the returns and flags that go with its statistics.
            keeps_numbers = isinstance(owner, VectorWrapper) or any(map(_is_statistics, entries.values()))
            for attribute, value in (vars(owner) if keeps_numbers else entries).items():
                if (state := _read(value, keeps_numbers)) is not None:
                    found[f"{name} {attribute}"], names[id(value)] = state, (name, attribute)
        for path in self._nested:
            if id(value := follow_path(self._owners, path)) in names:
                found[path] = "same", names[id(value)]
            elif (state := read_generator(value)) is not None:
                found[path], names[id(value)] = state, path
        return found

    def has_places_for(self, saved: SavedState) -> bool:
        """Return whether all the objects exist in which the nested generators of ``saved`` belong."""
        return all(follow_path(self._owners, key[:-1]) is not None for key in saved if type(key) is tuple)

    def write(self, saved: SavedState) -> None:
        """Put back what :meth:`read` gave. Objects are changed in place, since others may hold them too."""
        for key, (kind, state) in saved.items():
            path = key if type(key) is tuple else tuple(key.rsplit(" ", 1))
            if (owner := follow_path(self._owners, path[:-1])) is None:
                continue
            current = follow_path(self._owners, path)
            value = follow_path(self._owners, state) if kind == "same" else _write(current, kind, copy.deepcopy(state))
            if value is not current and value is not None:
                with contextlib.suppress(IndexError, TypeError):  # A replay that then goes astray is noticed.
                    get_entries(owner)[path[-1]] = value


def read_statistics(layers: Sequence[Any]) -> SavedState:
    """Return each ``RunningMeanStd`` of these layers, such as those of Gymnasium's normalising wrappers."""
    state = LastingState(filter(_holds_statistics, layers)).read()
    return {name: entry for name, entry in state.items() if entry[0] == "statistics"}


def write_statistics(saved: SavedState, layers: Sequence[Any]) -> None:
    """Put back what :func:`read_statistics` gave, for the wrappers that are among ``layers`` too."""
    own = read_statistics(layers)
    shared = {name: saved[name] for name in own if name in saved}
    for name in shared:
        found, expected = (np.shape(side[name][1]["mean"]) for side in (saved, own))
        if found != expected:
            raise DeviceKitError(f"the statistics of {name} have the shape {found}, expected {expected}.")
    LastingState(filter(_holds_statistics, layers)).write(shared)


@functools.lru_cache(512)
def _may_have_state(kind: type) -> bool:
    """Each reset reads all attributes, and this rules out most of them quickly."""
    return any(base.__name__ in _STATEFUL for base in kind.__mro__)


def _holds_statistics(layer: object) -> bool:
    return any(map(_is_statistics, vars(layer).values()))


def _is_statistics(value: object) -> bool:
    return type(value).__name__ == "RunningMeanStd" and all(hasattr(value, name) for name in _MOMENTS)


def _read(value: Any, keeps_numbers: bool) -> tuple[str, Any] | None:
    if isinstance(value, (np.ndarray, np.generic, float)):
        return ("numbers", copy.copy(value)) if keeps_numbers and np.asarray(value).dtype != object else None
    if "ale_py" in sys.modules and isinstance(value, sys.modules["ale_py"].ALEInterface):
        # The emulator has a generator of its own, for sticky actions, which only its whole state holds.
        return "atari", np.frombuffer(value.cloneState(include_rng=True).serialize(), np.uint8)
    if _is_statistics(value):
        return "statistics", {name: copy.copy(getattr(value, name)) for name in _MOMENTS}
    return read_generator(value)


def _write(current: Any, kind: str, state: Any) -> object:
    """Return ``current`` in that state, or what takes its place: an env may make its generator at its first reset."""
    if kind == "statistics":
        vars(current).update(state)
    elif kind == "atari":
        current.restoreState(sys.modules["ale_py"].ALEState(state.tobytes()))
    else:
        return state if kind == "numbers" else write_generator((kind, state), current)
    return current
