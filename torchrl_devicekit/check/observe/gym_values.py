"""A Gymnasium env's spaces and values as flat dicts, keyed as in the tensordict."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from torchrl_devicekit.core.dtypes import Array, Key
from torchrl_devicekit.core.flat import as_key
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.libs.common.codecs import as_array
from torchrl_devicekit.specs.spaces import Space, parts

NUMERIC = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
_ABSENT = object()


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


def outcome(env: Any, key: str, value: Any) -> Array:
    """A copy of a reward or a flag: one number, or a reward of the shape of a ``reward_space``. Raises `Misfit`."""
    array = numbers(value, key)
    declared = (
        env.get_wrapper_attr("reward_space") if key == "reward" and env.has_wrapper_attr("reward_space") else None
    )
    shape = getattr(declared, "shape", None)
    if array.size != 1 and array.shape != shape:
        expected = f"shape {shape}, as its reward_space declares" if shape else "one number"
        raise Misfit("shape-mismatch", key, f"shape {array.shape}", expected)
    return array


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
