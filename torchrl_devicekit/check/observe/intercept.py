"""Listening to one object's method without touching its class."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def intercept(target: object, name: str, listener: Callable[..., Any]) -> Iterator[None]:
    """Inside the block, have ``target.name(...)`` call ``listener(original, ...)``."""
    attributes = vars(target)
    own = {name: attributes[name]} if name in attributes else {}
    attributes[name] = functools.partial(listener, getattr(target, name))
    try:
        yield
    finally:
        attributes.pop(name, None)
        attributes.update(own)
