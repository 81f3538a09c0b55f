"""Keeps a reset of some sub-envs from disturbing what vector wrappers know about the others.

A plain loop leaves such resets to the autoreset, which never calls a wrapper's ``reset``.
"""

from __future__ import annotations

import contextlib
import itertools
from collections import deque
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import torch
from gymnasium.vector import VectorEnv
from gymnasium.wrappers.vector import NormalizeObservation, NormalizeReward

from torchrl_devicekit.core.arrays import Array
from torchrl_devicekit.core.dtypes import to_array
from torchrl_devicekit.core.libraries import get_library
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.libs.common.layers import list_gym_layers
from torchrl_devicekit.libs.gymnasium.vector.driver import are_equal

# How far into a wrapper's attributes to look, and at how many items of a list such as a log.
_DEPTH, _ITEMS = 4, 64
_NO_STATE = (VectorEnv, gymnasium.Env, gymnasium.Space, ModuleType, type)


#: The index of a wrapper, the name of its attribute, and then the keys that lead into that attribute.
_Path = tuple[Any, ...]


class _Value(NamedTuple):
    array: Array
    #: The sub-env that it may belong to, if it was found in a container with an item for each.
    row: int | None


class WrapperGuard:
    """Repairs the state of Gymnasium's wrappers, and watches that of any other."""

    def __init__(self, env: VectorEnv) -> None:
        layers, self._size = list_gym_layers(env)[:-1], env.num_envs
        if self._size > 1 and any(isinstance(layer, NormalizeObservation) for layer in layers):
            raise DeviceKitError(
                "Gymnasium's vector NormalizeObservation cannot reset one sub-env alone, so a transition would "
                "cross a reset. Remove it and pass normalize_obs=True."
            )
        self._normalizers = [layer for layer in layers if isinstance(layer, NormalizeReward)]
        #: The wrappers that are not Gymnasium's.
        self.unknown = [layer for layer in layers if get_library(type(layer)) != "gymnasium"]
        self._after_reset = self._read_state()

    @contextlib.contextmanager
    def resetting(self, reset: Array, cut_short: Array) -> Iterator[None]:
        """The context of a reset of these sub-envs. Those in ``cut_short`` have not ended by themselves."""
        returns = [layer.accumulated_reward.copy() for layer in self._normalizers]
        before = {} if reset.all() else self._read_state()
        yield
        for layer, kept in zip(self._normalizers, returns, strict=True):
            layer.accumulated_reward[~cut_short] = kept[~cut_short]  # From Gymnasium 1.3 any reset clears them all.
        earlier, self._after_reset = self._after_reset, self._read_state()
        for path, value in before.items():
            if path in self._after_reset and _is_disturbed(earlier.get(path), value, self._after_reset[path], reset):
                raise DeviceKitError(
                    f"The vector wrapper {type(self.unknown[path[0]]).__name__} changed its {path[1]!r} for every "
                    f"sub-env, at a reset of only {np.flatnonzero(reset).tolist()}. Have its reset change just the "
                    "rows in options['reset_mask'], or wrap each sub-env in its place."
                )

    def _read_state(self) -> dict[_Path, _Value]:
        found: dict[_Path, _Value] = {}
        for index, layer in enumerate(self.unknown):
            for name, value in vars(layer).items():
                found.update(self._iter_values(value, (index, name), None))
        return found

    def _iter_values(self, value: Any, path: _Path, row: int | None) -> Iterator[tuple[_Path, _Value]]:
        if isinstance(value, (np.ndarray, np.generic, torch.Tensor, int, float)):
            yield path, _Value(np.array(to_array(value) if isinstance(value, torch.Tensor) else value), row)
        elif len(path) <= _DEPTH and not isinstance(value, _NO_STATE):
            parts = value if isinstance(value, (Mapping, list, tuple, deque)) else getattr(value, "__dict__", {})
            items = parts.items() if isinstance(parts, Mapping) else enumerate(parts)
            for name, part in itertools.islice(items, max(_ITEMS, self._size)):
                is_row = row is None and len(parts) == self._size and name in range(self._size)
                yield from self._iter_values(part, (*path, name), name if is_row else row)


def _is_disturbed(earlier: _Value | None, before: _Value, after: _Value, reset: Array) -> bool:
    """Whether a reset changed the rows of other sub-envs, or something shared that the steps had built up."""
    if before.row is not None and reset[before.row]:
        return False
    if before.array.shape[:1] == reset.shape == after.array.shape[:1]:
        return _differ(before.array[~reset], after.array[~reset])
    return _differ(before.array, after.array) and (earlier is None or _differ(earlier.array, before.array))


def _differ(left: Array, right: Array) -> bool:
    return left.dtype != object and not are_equal(left, right)
