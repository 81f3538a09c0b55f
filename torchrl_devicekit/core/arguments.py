"""Checks of what a caller passes, and the sizes past which nothing can fit."""

from __future__ import annotations

from collections.abc import Iterable
from numbers import Integral
from typing import Any

import numpy as np

from torchrl_devicekit.errors import DeviceKitError

#: Each is far above real use. Past it, a machine would fill its memory or its process table before any error came.
MAX_ENVS = 100_000
MAX_PROCESSES = 1_024
MAX_RAY_WORKERS = 100_000
MAX_FRAMES_PER_BATCH = 1_000_000_000


def require_count(name: str, value: Any, least: int = 1, most: int | None = None) -> None:
    """Raise unless ``value`` is a whole number from ``least`` to ``most``."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise DeviceKitError(f"{name} is {value!r}, expected a whole number of at least {least}.")
    if most is not None and value > most:
        raise DeviceKitError(f"{name} is {int(value):,}, expected at most {most:,}: no more can fit. Pass less.")


def require_flag(name: str, value: object) -> None:
    """Raise unless ``value`` says yes or no. A string such as ``"no"`` would count as yes."""
    if value is not None and not (isinstance(value, (Integral, np.bool_)) and value in (0, 1)):
        raise DeviceKitError(f"{name} is {value!r:.60}, expected True or False.")


def require_one_of(name: str, value: object, allowed: tuple[str, ...]) -> None:
    """Raise unless ``value`` is among ``allowed``."""
    if not isinstance(value, str) or value not in allowed:
        raise DeviceKitError(f"{name} is {value!r}, expected one of {', '.join(map(repr, allowed))}.")


def require_list(name: str, value: Any, expected: str) -> list[Any]:
    """Return the items of an argument as a list, or raise if it is not iterable."""
    if not isinstance(value, Iterable) and not hasattr(value, "__getitem__"):
        raise DeviceKitError(f"{name} is {value!r:.60}, expected {expected}.")
    return list(value)
