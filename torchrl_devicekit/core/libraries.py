"""Tells a library's code from the user's, by the package that defines it."""

from __future__ import annotations

#: The packages whose modules and transforms we know well enough to skip, copy or save by their class.
KNOWN_LIBRARIES = ("torch", "tensordict", "torchrl", "torchrl_devicekit")


def get_library(code: object) -> str:
    """Return the top-level package that defines a class, a function or the class of an object.

    >>> get_library(get_library), get_library(int)
    ('torchrl_devicekit', 'builtins')
    """
    return str(getattr(code, "__module__", None)).partition(".")[0]


def is_from_library(code: object) -> bool:
    """Return whether a class, a function or a callable object is built in, or is from ``KNOWN_LIBRARIES``."""
    return get_library(code) in (*KNOWN_LIBRARIES, "builtins")
