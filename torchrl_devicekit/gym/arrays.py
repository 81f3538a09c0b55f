"""A Gymnasium env as a function from arrays to arrays, with no TensorDict in the way."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from torchrl_devicekit.dtypes import FLOAT64, Array, Arrays, Key, convert
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.gym.info import info_entries
from torchrl_devicekit.gym.layout import Layout, refuse_collisions
from torchrl_devicekit.gym.sources import Serial, Source, Step, number

FLAGS = ("done", "terminated", "truncated")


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
        self.infos = info_entries(info_keys, self._first_info)
        self.outputs = [*self.observations.leaves, *(entry.leaf for entry in self.infos)]
        refuse_collisions(
            {
                "action": [leaf.key for leaf in self.actions.leaves],
                "observation": [leaf.key for leaf in self.observations.leaves],
                "info": [entry.leaf.key for entry in self.infos],
            }
        )
        self._single = source.envs[0] if isinstance(source, Serial) and not batched else None
        self._seeds: dict[int, int] = {}
        self._latest: Arrays | None = None

    def seed(self, seed: int | None, same: bool = False) -> None:
        """Give env ``i`` the seed ``seed + i``, or the ``same`` one, at its next reset."""
        size = self.source.size
        self._seeds = {} if seed is None else {index: int(seed) + (0 if same else index) for index in range(size)}

    def reset(self, mask: Array | None = None, options: Any = None) -> Arrays:
        """Reset the envs that ``mask`` marks, or all. The others keep their latest values in the result."""
        indices = range(self.source.size) if mask is None or self._latest is None else np.flatnonzero(mask).tolist()
        seeds = {index: self._seeds.pop(index, None) for index in indices}
        result = self._blank(keep=len(seeds) < self.source.size)
        for index, (observation, info) in self.source.reset(seeds, options, fresh=mask is None):
            self._write(result, index if self.batch else ..., observation, info)
        self._latest = _copied(result)
        for name in FLAGS:
            result[name] = np.zeros((*self.batch, 1), bool)
        return result

    def step(self, inputs: Mapping[Key, Array], mask: Array | None = None) -> Arrays:
        """Step the envs that ``mask`` marks, or all. The others keep their latest values and earn nothing."""
        if self._latest is None:
            raise DeviceKitError("The env was stepped before its first reset. Call env.reset() first.")
        if self._single is None:
            return self._step_batch(inputs, mask)
        action = self.actions.join([leaf.pick(leaf.write(inputs[leaf.key], ()), ...) for leaf in self.actions.leaves])
        observation, reward, terminated, truncated, info = _checked(self._single.step(action))
        result: Arrays = {}
        for leaf, value in zip(self.observations.leaves, self.observations.split(observation), strict=True):
            result[leaf.key] = leaf.read(value).copy()
        for entry in self.infos:
            result[entry.leaf.key] = entry.read(info).copy()
        rewards = np.array([reward])
        result["reward"] = rewards if self.reward_dtype == FLOAT64 else convert(rewards, self.reward_dtype, "reward")
        result["done"] = np.array([terminated or truncated])
        result["terminated"] = np.array([terminated])
        result["truncated"] = np.array([truncated])
        return result

    def _step_batch(self, inputs: Mapping[Key, Array], mask: Array | None) -> Arrays:
        size, leaves = self.source.size, self.actions.leaves
        indices = list(range(size)) if mask is None else np.flatnonzero(mask).tolist()
        given = inputs if mask is None else {leaf.key: inputs[leaf.key][indices] for leaf in leaves}
        written = [leaf.pick_each(leaf.write(given[leaf.key], (len(indices),))) for leaf in leaves]
        actions = dict(zip(indices, self.actions.join_each(written, len(indices)), strict=True))
        result = self._blank(keep=mask is not None)
        rewards, ended, cut = [0.0] * size, [False] * size, [False] * size
        for index, step in self.source.step(actions):
            observation, rewards[index], ended[index], cut[index], info = _checked(step)
            self._write(result, index, observation, info)
        self._latest = _copied(result)
        result["reward"] = convert(np.array(rewards)[:, None], self.reward_dtype, "reward")
        terminated, truncated = np.array(ended).reshape(size, 1), np.array(cut).reshape(size, 1)
        result.update({"done": terminated | truncated, "terminated": terminated, "truncated": truncated})
        return result

    def _blank(self, keep: bool) -> Arrays:
        if keep and self._latest is not None:
            return _copied(self._latest)
        return {leaf.key: np.empty(self.batch + leaf.shape, leaf.dtype) for leaf in self.outputs}

    def _write(self, result: Arrays, index: Any, observation: Any, info: Mapping[str, Any]) -> None:
        if (leaf := self.observations.only) is not None:
            leaf.store(result[leaf.key], index, leaf.read(observation))
        else:
            for leaf, value in zip(self.observations.leaves, self.observations.split(observation), strict=True):
                leaf.store(result[leaf.key], index, leaf.read(value))
        for entry in self.infos:
            entry.leaf.store(result[entry.leaf.key], index, entry.read(info))

    def _first_info(self) -> Mapping[str, Any]:
        results = dict(self.source.reset(dict.fromkeys(range(self.source.size)), None, fresh=True))
        return results[0][1]


def _copied(arrays: Arrays) -> Arrays:
    return {key: array.copy() for key, array in arrays.items()}


def _checked(step: Step) -> tuple[Any, float, bool, bool, Mapping[str, Any]]:
    try:
        observation, reward, terminated, truncated, info = step
    except (TypeError, ValueError):
        raise DeviceKitError(
            f"The env's step returned {step!r:.60}, expected (observation, reward, terminated, truncated, info). "
            "Port it to Gymnasium's API."
        ) from None
    return (
        observation,
        float(reward) if isinstance(reward, float) else number(reward, "reward"),
        bool(terminated if isinstance(terminated, (bool, np.bool_)) else number(terminated, "terminated")),
        bool(truncated if isinstance(truncated, (bool, np.bool_)) else number(truncated, "truncated")),
        info,
    )
