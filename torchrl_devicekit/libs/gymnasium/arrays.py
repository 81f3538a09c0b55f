"""A Gymnasium env as a function from arrays to arrays, with no TensorDict in the way."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from torchrl_devicekit.core.dtypes import FLOAT64, Array, Arrays, Key, convert
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.libs.common.info import info_entries
from torchrl_devicekit.libs.common.layout import Layout
from torchrl_devicekit.libs.gymnasium.schema import Schema
from torchrl_devicekit.libs.gymnasium.sources import Serial, Source, checked

FLAGS = ("done", "terminated", "truncated")
# Copying one takes half as long as making one.
_FLAG = (np.array([False]), np.array([True]))


class ArrayEnv:
    """Checks and copies all that passes: neither side ever holds the other's memory."""

    def __init__(
        self,
        source: Source,
        batched: bool,
        categorical: bool,
        info_keys: list[Key] | dict[Key, Any],
        reward_dtype: np.dtype[Any],
    ) -> None:
        self.source, self.reward_dtype = source, reward_dtype
        self.batch: tuple[int, ...] = (source.size,) if batched else ()
        self.observations = Layout(source.observation_space, "observation", categorical)
        self.actions = Layout(source.action_space, "action", categorical)
        self.infos = info_entries(info_keys, source.first_info)
        schema = Schema(self.observations, self.actions, self.infos, source.reward_shape)
        self.outputs = schema.outputs
        source.open(schema)
        self._single = source.envs[0] if isinstance(source, Serial) and not batched else None
        self._vector_reward = schema.reward if source.reward_shape else None
        self._seeds: dict[int, int] = {}
        self._started = False
        #: What the last reset or step returned.
        self.latest: Arrays = {}

    def seed(self, seed: int | None, same: bool = False) -> None:
        """Give env ``i`` the seed ``seed + i``, or the ``same`` one, at its next reset."""
        size = self.source.size
        self._seeds = {} if seed is None else {index: int(seed) + (0 if same else index) for index in range(size)}

    def reset(self, mask: Array | None = None, options: Any = None) -> Arrays:
        """Reset the envs that ``mask`` marks, or all. The others keep their latest values in the result."""
        mask = mask if self._started else None
        indices = range(self.source.size) if mask is None else np.flatnonzero(mask).tolist()
        self.source.reset({index: self._seeds.pop(index, None) for index in indices}, options, fresh=mask is None)
        self._started = True
        rows, taken = self.source.rows, ... if self.batch else (0, ...)
        result = {leaf.key: rows[leaf.key][taken].copy() for leaf in self.outputs}
        for name in FLAGS:
            result[name] = np.zeros((*self.batch, 1), bool)
        self.latest = result.copy()
        return result

    def step(self, inputs: Mapping[Key, Array], mask: Array | None = None) -> Arrays:
        """Step the envs that ``mask`` marks, or all. The others keep their latest values and earn nothing."""
        if not self._started:
            raise DeviceKitError("The env was stepped before its first reset. Call env.reset() first.")
        if self._single is None:
            return self._step_batch(inputs, mask)
        if (leaf := self.actions.only) is not None:
            action = leaf.write_one(inputs[leaf.key])
        else:
            action = self.actions.join([leaf.write_one(inputs[leaf.key]) for leaf in self.actions.leaves])
        observation, reward, terminated, truncated, info = checked(self._single.step(action), self._vector_reward)
        if (leaf := self.observations.only) is not None:
            result = {leaf.key: leaf.read(observation).copy()}
        else:
            parts = zip(self.observations.leaves, self.observations.split(observation), strict=True)
            result = {leaf.key: leaf.read(value).copy() for leaf, value in parts}
        for entry in self.infos:
            result[entry.leaf.key] = entry.read(info).copy()
        rewards = np.array(reward, ndmin=1)
        result["reward"] = rewards if self.reward_dtype == FLOAT64 else convert(rewards, self.reward_dtype, "reward")
        result["done"] = _FLAG[terminated or truncated].copy()
        result["terminated"] = _FLAG[terminated].copy()
        result["truncated"] = _FLAG[truncated].copy()
        self.latest = result.copy()
        return result

    def _step_batch(self, inputs: Mapping[Key, Array], mask: Array | None) -> Arrays:
        source, leaves, rows = self.source, self.actions.leaves, self.source.rows
        indices: Sequence[int] = range(source.size)
        if mask is not None:
            indices = np.flatnonzero(mask).tolist()
            inputs = {leaf.key: inputs[leaf.key][indices] for leaf in leaves}
            for name in ("reward", "terminated", "truncated"):
                rows[name].fill(0)
        source.step(indices, [leaf.write(inputs[leaf.key], (len(indices),)) for leaf in leaves])
        result = {leaf.key: rows[leaf.key].copy() for leaf in self.outputs}
        rewards = rows["reward"] if self._vector_reward else rows["reward"][:, None]
        result["reward"] = (
            rewards.copy() if self.reward_dtype == FLOAT64 else convert(rewards, self.reward_dtype, "reward")
        )
        terminated, truncated = rows["terminated"][:, None].copy(), rows["truncated"][:, None].copy()
        result["done"], result["terminated"], result["truncated"] = terminated | truncated, terminated, truncated
        self.latest = result.copy()
        return result
