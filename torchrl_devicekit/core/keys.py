"""Tensordict keys: a name, or a tuple of names for a nested entry."""

from __future__ import annotations

Key = str | tuple[str, ...]


def as_path(key: Key) -> tuple[str, ...]:
    """Return ``key`` as a tuple."""
    return (key,) if isinstance(key, str) else key


def as_key(path: tuple[str, ...]) -> Key:
    """Return ``path`` as TensorDict spells it: a single name stands without a tuple."""
    return path[0] if len(path) == 1 else path
