"""Registries, which map an exact type to its fast path."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

F = TypeVar("F")


def register(registry: dict[type, Any], kinds: Iterable[type]) -> Callable[[F], F]:
    """Return a decorator that makes a function the fast path of each of ``kinds``."""

    def decorate(fast_path: F) -> F:
        registry.update(dict.fromkeys(kinds, fast_path))
        return fast_path

    return decorate
