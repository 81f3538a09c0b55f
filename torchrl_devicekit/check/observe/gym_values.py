"""A Gymnasium env's spaces and values as flat dicts, keyed as in the tensordict."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Literal

import gymnasium
import numpy as np
from gymnasium import Space, spaces

from torchrl_devicekit.core.arrays import Array
from torchrl_devicekit.core.keys import Key, as_key
from torchrl_devicekit.core.spaces import CONTAINERS, NO_VALUE, NUMERIC, get_parts, get_root_path, walk_space
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.libs.common.codecs import parse_array

_Code = Literal["dtype-mismatch", "shape-mismatch", "key-mismatch"]


class SpaceMismatch(Exception):
    """A value lacks the structure of its space."""

    def __init__(self, code: _Code, key: Key, found: str, expected: str) -> None:
        self.code, self.key, self.found, self.expected = code, key, found, expected


def find_numeric_spaces(space: Space, name: str) -> dict[Key, Space]:
    """Return the numeric spaces inside ``space``, by their tensordict keys."""
    return {key: leaf for key, leaf, _ in _iter_numeric_parts(space, name)}


def find_env_spaces(env: gymnasium.Env) -> dict[Key, Space]:
    """Return the numeric observation and action spaces of a Gymnasium env, by their tensordict keys."""
    return find_numeric_spaces(env.observation_space, "observation") | find_numeric_spaces(env.action_space, "action")


def copy_parts(space: Space, name: str, value: object) -> dict[Key, Array]:
    """Return a copy of each numeric part of ``value`` by its key, or raise ``SpaceMismatch``."""
    return {key: copy_numbers(item, key) for key, _, item in _iter_numeric_parts(space, name, value)}


def find_typed_keys(space: Space, name: str, value: object) -> set[Key]:
    """Return the keys of those parts of ``value`` that have a dtype, unlike Python's numbers and lists."""
    return {key for key, _, item in _iter_numeric_parts(space, name, value) if hasattr(item, "dtype")}


def copy_outcome(env: gymnasium.Env, key: str, value: object) -> Array:
    """Return a copy of a reward or a done flag. It must be one number, unless the env has a ``reward_space``."""
    array = copy_numbers(value, key)
    has_space = key == "reward" and env.has_wrapper_attr("reward_space")
    shape = getattr(env.get_wrapper_attr("reward_space"), "shape", None) if has_space else None
    if array.size != 1 and array.shape != shape:
        expected = f"shape {shape}, as its reward_space declares" if shape else "one number"
        raise SpaceMismatch("shape-mismatch", key, f"shape {array.shape}", expected)
    return array


def copy_numbers(value: object, key: Key) -> Array:
    """Return a copy of ``value`` as an array of real numbers, or raise ``SpaceMismatch``."""
    try:
        array = np.array(parse_array(value, key))
        if array.dtype == object and all(hasattr(item, "__float__") for item in array.flat):
            array = array.astype(float)
    except DeviceKitError:
        raise SpaceMismatch("shape-mismatch", key, f"{value!r:.60}", "a regular array") from None
    if array.dtype.kind not in "biuf":
        raise SpaceMismatch("dtype-mismatch", key, f"{value!r:.60}", "real numbers")
    return array


def _iter_numeric_parts(space: Space, name: str, value: object = NO_VALUE) -> Iterator[tuple[Key, Space, object]]:
    """Yield the key, the space and the value of each numeric part. A Dict's own names take the place of ``name``."""
    for path, part, item in walk_space(space, value, get_root_path(space, name)):
        if isinstance(part, NUMERIC):
            yield as_key(path), part, item
        elif isinstance(part, CONTAINERS) and item is not NO_VALUE:
            names = list(get_parts(part))
            if isinstance(part, spaces.Dict) and isinstance(item, Mapping):
                if odd := [str(index) for index in (*names, *item) if (index in names) != (index in item)]:
                    raise SpaceMismatch("key-mismatch", as_key((*path, odd[0])), f"the keys {list(item)}", f"{names}")
            elif isinstance(part, spaces.Dict) or not hasattr(item, "__len__") or len(item) != len(names):
                raise SpaceMismatch("key-mismatch", as_key(path or (name,)), f"{item!r:.60}", f"the parts {names}")
