"""The keys of a Gymnasium env, and how its values get into arrays with a row for each env."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torchrl.data import Unbounded

from torchrl_devicekit.core.devices import HOST
from torchrl_devicekit.core.dtypes import Array, Arrays
from torchrl_devicekit.libs.common.codecs import Leaf
from torchrl_devicekit.libs.common.info import InfoEntry
from torchrl_devicekit.libs.common.layout import Layout, refuse_collisions

REWARD_FIX = "Return one number, or declare the shape of a vector reward in the env's reward_space."


class Schema:
    """All the leaves of one env. It holds no env, so a worker can be sent a copy."""

    def __init__(self, observations: Layout, actions: Layout, infos: list[InfoEntry], rewards: tuple[int, ...]) -> None:
        self.observations, self.actions, self.infos = observations, actions, infos
        self.reward = Leaf("reward", Unbounded(torch.Size(rewards), device=HOST, dtype=torch.float64), REWARD_FIX)
        self.outputs = [*observations.leaves, *(entry.leaf for entry in infos)]
        refuse_collisions(
            {
                "action": [leaf.key for leaf in actions.leaves],
                "observation": [leaf.key for leaf in observations.leaves],
                "info": [entry.leaf.key for entry in infos],
            }
        )

    def blank_outputs(self, size: int) -> Arrays:
        """Room for the observations and infos of ``size`` envs."""
        return {leaf.key: np.zeros((size, *leaf.shape), leaf.dtype) for leaf in self.outputs}

    def blank(self, size: int) -> Arrays:
        """Room for all that ``size`` envs return from a step."""
        rewards = np.zeros((size, *self.reward.shape))
        flags = {name: np.zeros(size, bool) for name in ("terminated", "truncated")}
        return self.blank_outputs(size) | {"reward": rewards} | flags

    def store(self, rows: Arrays, index: int, observation: Any, info: Mapping[str, Any]) -> None:
        """Check one env's observation and info, and copy them into its row."""
        if (leaf := self.observations.only) is not None:
            leaf.store(rows[leaf.key], index, leaf.read(observation))
        else:
            for leaf, value in zip(self.observations.leaves, self.observations.split(observation), strict=True):
                leaf.store(rows[leaf.key], index, leaf.read(value))
        if self.infos:
            self.store_info(rows, index, info)

    def store_info(self, rows: Arrays, index: int, info: Mapping[str, Any]) -> None:
        """:meth:`store` for the info alone."""
        for entry in self.infos:
            entry.leaf.store(rows[entry.leaf.key], index, entry.read(info))

    def each_action(self, written: list[Array], envs: int) -> list[Any]:
        """Each env's action, from what each action leaf has written for all of them."""
        columns = [leaf.pick_each(column) for leaf, column in zip(self.actions.leaves, written, strict=True)]
        return self.actions.join_each(columns, envs)

    def all_actions(self, written: list[Array]) -> Any:
        """The same as one action of a vector env, which takes text as a tuple."""
        return self.actions.join([tuple(column) if column.dtype.hasobject else column for column in written])
