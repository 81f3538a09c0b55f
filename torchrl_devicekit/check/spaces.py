"""Rules for what a Gymnasium env declares, emits and receives."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from torchrl_devicekit.check.journal import Journal
from torchrl_devicekit.check.report import Severity
from torchrl_devicekit.dtypes import REDECLARE, Array, Key, locate
from torchrl_devicekit.errors import SPACE_FIX, DeviceKitError
from torchrl_devicekit.flat import as_key
from torchrl_devicekit.gym.leaves import as_array
from torchrl_devicekit.specs.spaces import Space, parts

NUMERIC = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
FIND_THE_NAN = "Find the division, logarithm or diverging state that makes it; clip it or end the episode there."


class Misfit(Exception):
    """A value lacks the structure of its space."""

    def __init__(self, code: str, key: Key, found: str, expected: str) -> None:
        self.code, self.key, self.found, self.expected = code, key, found, expected


def leaf_spaces(space: Space, name: str) -> dict[Key, Space]:
    """The numeric leaves of a space, keyed as in the tensordict."""
    return {key: leaf for key, leaf, _ in _walk(space, _root(space, name), name, _ABSENT)}


def env_leaves(env: Any) -> dict[Key, Space]:
    """:func:`leaf_spaces` of a Gymnasium env's observations and actions."""
    return {**leaf_spaces(env.observation_space, "observation"), **leaf_spaces(env.action_space, "action")}


def leaf_values(space: Space, name: str, value: Any) -> dict[Key, Array]:
    """A copy of each numeric leaf of ``value``. Raises :class:`Misfit`."""
    return {key: numbers(item, key) for key, _, item in _walk(space, _root(space, name), name, value)}


def typed_keys(space: Space, name: str, value: Any) -> set[Key]:
    """The leaves of ``value`` that have a dtype of their own, unlike Python's numbers and lists."""
    return {key for key, _, item in _walk(space, _root(space, name), name, value) if hasattr(item, "dtype")}


def numbers(value: Any, key: Key) -> Array:
    """A copy of ``value`` as an array. Raises :class:`Misfit`."""
    try:
        array = np.array(as_array(value, key))
        if array.dtype == object and all(hasattr(item, "__float__") for item in array.flat):
            array = array.astype(float)
    except DeviceKitError:
        raise Misfit("shape-mismatch", key, f"{value!r:.60}", "a regular array") from None
    if array.dtype.kind not in "biuf":
        raise Misfit("dtype-mismatch", key, f"{value!r:.60}", "real numbers")
    return array


def check_declared(journal: Journal, observations: Space, actions: Space, location: str | None) -> None:
    """Warn of dtypes that only ``make_env`` makes fit for a float policy."""
    for name, space in (("action", actions), ("observation", observations)):
        for key, leaf in leaf_spaces(space, name).items():
            dtype = np.dtype(leaf.dtype)
            if isinstance(leaf, spaces.Box) and (dtype == np.float16 or (name == "action" and dtype.kind in "iu")):
                journal.add(
                    "policy-dtype",
                    key,
                    f"a Box of {dtype}" + (": a plain cast turns 0.9 into 0" if dtype.kind in "iu" else ""),
                    "float32, which is what a policy computes in",
                    "Declare float32 and convert in the env, or use make_env, which converts safely.",
                    severity="warning",
                    location=location,
                )


def check_observation(
    journal: Journal, key: Key, space: Space, value: Array, typed: bool, location: str | None
) -> None:
    """Compare one leaf of an observation with its space. ``typed`` is false for Python's numbers and lists."""
    shape, dtype = space.shape or (), np.dtype(space.dtype)
    severity: Severity
    if value.shape != shape:
        harmless = [size for size in value.shape if size != 1] == [size for size in shape if size != 1]
        severity = "warning" if harmless else "error"
        found, expected = f"shape {value.shape}", f"shape {shape}, as its space declares"
        journal.add("shape-mismatch", key, found, expected, SPACE_FIX, severity=severity, location=location)
        if not harmless:
            return
        value = value.reshape(shape)
    finite = check_finite(journal, key, value, location)
    fractional = dtype.kind != "f" and value.dtype.kind == "f" and finite and bool((value != np.rint(value)).any())
    if fractional or (isinstance(space, spaces.Box) and value.dtype != dtype and typed):
        journal.add(
            "dtype-mismatch",
            key,
            f"{value.dtype}" + (f" such as {locate(value, value != np.rint(value))}" if fractional else ""),
            f"{dtype}, as its space declares",
            REDECLARE,
            severity="error" if fractional else "warning",
            location=location,
        )
    if finite and (problem := outside(space, value)):
        journal.add("out-of-bounds", key, *problem, "Widen the space, or clip the value in the env.", location=location)


def check_finite(journal: Journal, key: Key, value: Array, location: str | None) -> bool:
    """Report NaN and inf, and return whether there is none."""
    if value.dtype.kind != "f" or np.isfinite(value).all():
        return True
    journal.add(
        "non-finite", key, locate(value, ~np.isfinite(value)), "finite numbers", FIND_THE_NAN, location=location
    )
    return False


def outside(space: Space, value: Array) -> tuple[str, str] | None:
    """What was found and what was expected, if ``value``, of the space's shape, is not within its bounds."""
    low: Any
    high: Any
    if isinstance(space, spaces.Box):
        low, high = space.low, space.high
    elif isinstance(space, (spaces.Discrete, spaces.MultiDiscrete)):
        low, high = space.start, space.start + (space.n if isinstance(space, spaces.Discrete) else space.nvec) - 1
    else:
        low, high = 0, 1
    return beyond(value, np.asarray(low), np.asarray(high))


def beyond(value: Array, low: Array, high: Array) -> tuple[str, str] | None:
    """As :func:`outside`, for bounds. A value that passes one only by rounding to float32 is within it."""
    wrong = (value < low) | (value > high)
    if wrong.any() and value.dtype.kind == "f":
        with np.errstate(over="ignore"):
            near, near_low, near_high = (array.astype(np.float32) for array in (value, low, high))
        wrong &= (near < near_low) | (near > near_high)
    if not wrong.any():
        return None
    first, last = (np.broadcast_to(bound, wrong.shape)[wrong].flat[0] for bound in (low, high))
    return locate(np.broadcast_to(value, wrong.shape), wrong), f"{first} to {last}"


_ABSENT = object()


def _root(space: Space, name: str) -> tuple[str, ...]:
    return () if isinstance(space, spaces.Dict) else (name,)


def _walk(space: Space, path: tuple[str, ...], name: str, value: Any) -> Iterator[tuple[Key, Space, Any]]:
    children = parts(space)
    if children is None:
        if isinstance(space, NUMERIC):
            yield as_key(path), space, value
        return
    named = dict(children)
    if value is not _ABSENT:
        if isinstance(space, spaces.Dict) and isinstance(value, Mapping):
            if odd := [index for index in {**named, **value} if (index in named) != (index in value)]:
                raise Misfit("key-mismatch", as_key((*path, str(odd[0]))), f"the keys {list(value)}", f"{list(named)}")
        elif isinstance(space, spaces.Dict) or not hasattr(value, "__len__") or len(value) != len(named):
            raise Misfit("key-mismatch", as_key(path or (name,)), f"{value!r:.60}", f"the parts {list(named)}")
    for index, child in named.items():
        yield from _walk(child, (*path, str(index)), name, value if value is _ABSENT else value[index])
