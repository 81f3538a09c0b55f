"""Listening to one object's method without touching its class."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def intercepted(target: object, name: str, listener: Callable[..., Any]) -> Iterator[None]:
    """Have ``target.name(...)`` call ``listener(original, ...)`` for a while."""
    attributes = vars(target)
    own = {name: attributes[name]} if name in attributes else {}
    attributes[name] = functools.partial(listener, getattr(target, name))
    try:
        yield
    finally:
        attributes.pop(name, None)
        attributes.update(own)
