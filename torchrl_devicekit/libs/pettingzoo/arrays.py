"""One PettingZoo env or a batch of them as a function from arrays to arrays, with no TensorDict in the way."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from torchrl_devicekit.core.dtypes import Array, Arrays, Key
from torchrl_devicekit.errors import ACTION_FIX, DeviceKitError
from torchrl_devicekit.libs.common.codecs import fit
from torchrl_devicekit.libs.pettingzoo.groups import FLAGS, Group
from torchrl_devicekit.libs.pettingzoo.pool import LocalPool, WorkerPool


class AgentArrays:
    """The tables of a pool, stacked. What it returns is the caller's to keep."""

    def __init__(self, pool: LocalPool | WorkerPool, num_envs: int | None) -> None:
        self.pool, self.size = pool, num_envs or 1
        self.batch: tuple[int, ...] = () if num_envs is None else (num_envs,)
        described = pool.run("describe", dict.fromkeys(range(self.size), ()))
        self.groups: list[Group] = described[0]
        for index in range(1, self.size):
            if (found := _outline(described[index])) != (expected := _outline(self.groups)):
                raise DeviceKitError(
                    f"Env {index} has the agents and specs {found}, expected env 0's: {expected}.", code="bad-space"
                )
        #: The shape of each action.
        self.actions = {key: (*self.batch, *spec.shape) for g in self.groups for key, spec in g.action_specs.items()}
        self._rewards: Arrays = {(group.name, "reward"): np.zeros((group.size, 1)) for group in self.groups}
        self._no_flags: Arrays = {flag: np.zeros(1, bool) for flag in FLAGS}
        self._seeds: dict[int, int] = {}
        self._rows: dict[int, Arrays] = {}
        #: What the last reset or step returned.
        self.latest: Arrays = {}

    def seed(self, seed: int | None, same: bool = False) -> None:
        """Give env ``i`` the seed ``seed + i``, or the ``same`` one, at its next reset."""
        self._seeds = {} if seed is None else {i: int(seed) + (0 if same else i) for i in range(self.size)}

    def reset(self, mask: Array | None = None, options: Any = None) -> Arrays:
        """Reset the envs that ``mask`` marks, or all. The others keep their latest values in the result."""
        indices = self._marked(mask if self._rows else None)
        return self._stack(self.pool.run("reset", {i: (self._seeds.pop(i, None), options) for i in indices}), {})

    def step(self, inputs: Mapping[Key, Array], mask: Array | None = None) -> Arrays:
        """Step the envs that ``mask`` marks, or all. The others keep their latest values and earn nothing."""
        if not self._rows:
            raise DeviceKitError("The env was stepped before its first reset. Call env.reset() first.")
        actions = {key: fit(inputs[key], shape, key, ACTION_FIX) for key, shape in self.actions.items()}
        calls = {
            index: ({key: action[index] for key, action in actions.items()} if self.batch else actions,)
            for index in self._marked(mask)
        }
        return self._stack(self.pool.run("step", calls), self._rewards)

    def _marked(self, mask: Array | None) -> list[int]:
        return list(range(self.size)) if mask is None or not self.batch else np.flatnonzero(mask).tolist()

    def _stack(self, fresh: dict[int, Arrays], rewards: Arrays) -> Arrays:
        self._rows |= fresh
        rows = [fresh.get(index) or self._idle(index) | rewards for index in range(self.size)]
        self.latest = {key: np.array([row[key] for row in rows]) for key in rows[0]} if self.batch else rows[0]
        return self.latest.copy()

    def _idle(self, index: int) -> Arrays:
        return {key: array for key, array in self._rows[index].items() if key not in self._rewards} | self._no_flags


def _outline(groups: list[Group]) -> list[Any]:
    return [
        ([seat.agent for seat in group.seats], [(leaf.key, leaf.shape, leaf.dtype) for leaf in group.leaves])
        for group in groups
    ]
