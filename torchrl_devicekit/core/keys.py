"""Tensordict keys: a name, or a tuple of names for a nested entry."""

from __future__ import annotations

#: The names from the root down to an entry or a nested tensordict. The root itself is ``()``.
KeyPath = tuple[str, ...]
Key = str | KeyPath


def as_path(key: Key) -> KeyPath:
    """Return ``key`` as a tuple."""
    return (key,) if isinstance(key, str) else key


def as_key(path: KeyPath) -> Key:
    """Return ``path`` as TensorDict spells it: a single name stands without a tuple."""
    return path[0] if len(path) == 1 else path
