"""Trajectory ids for a whole batch at once, as the stock collector gives them step by step."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from torchrl_devicekit.core.arrays import Array
from torchrl_devicekit.core.dtypes import to_array
from torchrl_devicekit.core.transfer import download


def find_ends(flags: Sequence[Any], shape: tuple[int, ...]) -> Array:
    """Where any of an env's done ``flags`` is set, an agent's too: there the stock collector starts a trajectory."""
    arrays = [flag for flag in flags if type(flag) is np.ndarray]
    if tensors := {index: flag for index, flag in enumerate(flags) if type(flag) is not np.ndarray}:
        arrays += map(to_array, download(tensors).values())
    marked: list[Any] = [array.reshape(*shape, -1).any(-1) for array in arrays if np.count_nonzero(array)]
    return functools.reduce(np.logical_or, marked) if marked else np.zeros(shape, bool)


def assign_ids(current: Array, ended: Array, draw: Callable[[int], Array]) -> tuple[Array, Array]:
    """The id of each step and each env's id after them, from its id before them and where episodes ``ended``.

    ``draw(n)`` gives ``n`` unused ids, which go out by time and then by env.

    >>> assign_ids(np.array([0, 1]), np.array([[0, 1, 0], [1, 0, 0]], bool), lambda n: 2 + np.arange(n))[0]
    array([[0, 0, 3],
           [1, 2, 2]])
    """
    if not np.count_nonzero(ended):
        return current[..., None].repeat(ended.shape[-1], -1), current
    starts = np.moveaxis(ended, -1, 0)
    ids = np.zeros((1 + len(starts), *current.shape), np.int64)
    ids[0] = current
    ids[1:][starts] = draw(int(np.count_nonzero(starts)))
    times = np.arange(len(ids)).reshape(-1, *[1] * current.ndim)
    latest = np.maximum.accumulate(np.concatenate([np.zeros_like(ids[:1]), starts * times[1:]]), 0)
    ids = np.take_along_axis(ids, latest, 0)
    return np.ascontiguousarray(np.moveaxis(ids[:-1], 0, -1)), ids[-1, ...].copy()
