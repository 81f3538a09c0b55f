"""Trajectory ids for a whole batch at once, as the stock collector gives them step by step."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from torchrl_devicekit.core.arrays import Array
from torchrl_devicekit.core.dtypes import to_array
from torchrl_devicekit.core.keys import Key, as_path
from torchrl_devicekit.core.transfer import download
from torchrl_devicekit.engine import Batch

IDS = ("collector", "traj_ids")


class Trajectories:
    """The id of each env's running trajectory.

    Args:
        shape: That of the envs.
        done_keys: The flags that end a trajectory. Without any, batches get no ids.
        on_cut: Is given the ids of trajectories that will get no more steps, though they have not ended.
    """

    def __init__(self, shape: Sequence[int], done_keys: Sequence[Key], on_cut: Callable[[list[int]], object]) -> None:
        self._flags, self._on_cut = [("next", *as_path(key)) for key in done_keys], on_cut
        self.next_id = 0
        self.ids = self._draw(int(np.prod(shape))).reshape(shape)

    def label(self, batch: Batch, envs: Any = ...) -> None:
        """Give each step of ``batch``, which these ``envs`` have taken, its id."""
        if self._flags:
            ended = find_ends([batch.get(key) for key in self._flags], batch.shape)
            ids, self.ids[envs] = assign_ids(self.ids[envs], ended, self._draw)
            batch.set(IDS, ids)

    def cut(self, envs: Any = ...) -> None:
        """Give these envs new ids, since their next steps do not continue the last that went out."""
        old = self.ids[envs]
        self._on_cut(np.ravel(old).tolist())
        self.ids[envs] = self._draw(old.size).reshape(old.shape)

    def _draw(self, count: int) -> Array:
        self.next_id += count
        return np.arange(self.next_id - count, self.next_id, dtype=np.int64)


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
