"""The generators that a simulator keeps in plain objects, lists and dicts, as MinAtar does in ``env.game``."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Mapping
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torchrl_devicekit.state.values.generators import read_generator

#: The name of a layer, and then the attributes, keys and indices that lead from it to a generator.
Path = tuple[Any, ...]

#: Enough for two objects with a list or a dict between them, as in ``env.world.walkers[0].random``.
_MOST_STEPS = 4
#: A longer list or dict is data, and searching it would make each save slow.
_MOST_ITEMS = 1000
_NOT_PLAIN = (type, ModuleType, FunctionType, MethodType, *weakref.ProxyTypes)


def find_generators(owners: Mapping[str, object]) -> list[Path]:
    """Return the path of each generator that lies below the own attributes of these objects."""
    seen, found = set(map(id, owners.values())), []
    level: list[tuple[Path, object]] = [((name,), owner) for name, owner in owners.items()]
    for _ in range(_MOST_STEPS):
        entries = [((*path, key), item) for path, value in level for key, item in _list_entries(value)]
        level = []
        for path, item in entries:
            if issubclass(type(item), _NOT_PLAIN) or id(item) in seen:
                continue
            if read_generator(item) is None:
                seen.add(id(item))
                level.append((path, item))
            elif len(path) > 2:
                found.append(path)
    return found


def follow_path(owners: Mapping[str, object], path: Path) -> Any:
    """Return what stands at ``path`` now, or ``None``. A reset may have replaced any object on the way."""
    value: Any = owners
    try:
        for key in path:
            value = get_entries(value)[key]
    except (LookupError, TypeError):
        return None
    return value


def get_entries(value: Any) -> Any:
    """Return a list, tuple or dict itself, and the attributes of any other object."""
    return value if isinstance(value, (list, tuple, dict)) else getattr(value, "__dict__", {})


def _list_entries(value: object) -> Iterable[tuple[Any, object]]:
    if len(entries := get_entries(value)) > _MOST_ITEMS:
        return ()
    pairs = entries.items() if isinstance(entries, Mapping) else enumerate(entries)
    return [(key, item) for key, item in pairs if type(key) in (str, int)]
