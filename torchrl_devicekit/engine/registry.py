"""Tables from exact type to lean form."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

F = TypeVar("F")


def register(table: dict[type, Any], kinds: Iterable[type]) -> Callable[[F], F]:
    """A decorator that enters a form in ``table`` for each of ``kinds``."""

    def decorate(form: F) -> F:
        table.update(dict.fromkeys(kinds, form))
        return form

    return decorate
