"""A Gymnasium env's spaces and values as flat dicts, keyed as in the tensordict."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, Literal

import numpy as np
from gymnasium import spaces

from torchrl_devicekit.core.dtypes import Array, Key
from torchrl_devicekit.core.flat import as_key
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.libs.common.codecs import as_array
from torchrl_devicekit.specs.spaces import Space, parts

NUMERIC = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
_ABSENT = object()
_Code = Literal["dtype-mismatch", "shape-mismatch", "key-mismatch"]


class SpaceMismatch(Exception):
    """A value lacks the structure of its space."""

    def __init__(self, code: _Code, key: Key, found: str, expected: str) -> None:
        self.code, self.key, self.found, self.expected = code, key, found, expected


def find_leaf_spaces(space: Space, name: str) -> dict[Key, Space]:
    """Return the numeric spaces inside ``space``, by their tensordict keys."""
    return {key: leaf for key, leaf, _ in _walk(space, _root(space, name), name, _ABSENT)}


def find_env_spaces(env: Any) -> dict[Key, Space]:
    """Return the numeric observation and action spaces of a Gymnasium env, by their tensordict keys."""
    return {**find_leaf_spaces(env.observation_space, "observation"), **find_leaf_spaces(env.action_space, "action")}


def copy_leaves(space: Space, name: str, value: Any) -> dict[Key, Array]:
    """Return a copy of each numeric part of ``value`` by its key, or raise ``SpaceMismatch``."""
    return {key: copy_numbers(item, key) for key, _, item in _walk(space, _root(space, name), name, value)}


def find_typed_keys(space: Space, name: str, value: Any) -> set[Key]:
    """Return the keys of those parts of ``value`` that have a dtype, unlike Python's numbers and lists."""
    return {key for key, _, item in _walk(space, _root(space, name), name, value) if hasattr(item, "dtype")}


def copy_outcome(env: Any, key: str, value: Any) -> Array:
    """Return a copy of a reward or a done flag. It must be one number, unless the env has a ``reward_space``."""
    array = copy_numbers(value, key)
    declared = (
        env.get_wrapper_attr("reward_space") if key == "reward" and env.has_wrapper_attr("reward_space") else None
    )
    shape = getattr(declared, "shape", None)
    if array.size != 1 and array.shape != shape:
        expected = f"shape {shape}, as its reward_space declares" if shape else "one number"
        raise SpaceMismatch("shape-mismatch", key, f"shape {array.shape}", expected)
    return array


def copy_numbers(value: Any, key: Key) -> Array:
    """Return a copy of ``value`` as an array of real numbers, or raise ``SpaceMismatch``."""
    try:
        array = np.array(as_array(value, key))
        if array.dtype == object and all(hasattr(item, "__float__") for item in array.flat):
            array = array.astype(float)
    except DeviceKitError:
        raise SpaceMismatch("shape-mismatch", key, f"{value!r:.60}", "a regular array") from None
    if array.dtype.kind not in "biuf":
        raise SpaceMismatch("dtype-mismatch", key, f"{value!r:.60}", "real numbers")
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
                raise SpaceMismatch(
                    "key-mismatch", as_key((*path, str(odd[0]))), f"the keys {list(value)}", f"{list(named)}"
                )
        elif isinstance(space, spaces.Dict) or not hasattr(value, "__len__") or len(value) != len(named):
            raise SpaceMismatch("key-mismatch", as_key(path or (name,)), f"{value!r:.60}", f"the parts {list(named)}")
    for index, child in named.items():
        yield from _walk(child, (*path, str(index)), name, value if value is _ABSENT else value[index])
