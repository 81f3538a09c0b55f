"""A vector env as a source of rows."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from torchrl.data import Unbounded

from torchrl_devicekit.core.devices import HOST
from torchrl_devicekit.core.dtypes import Array, Arrays
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.libs.common.attributes import Reachable
from torchrl_devicekit.libs.common.codecs import Leaf
from torchrl_devicekit.libs.gymnasium.rewards import reward_shape
from torchrl_devicekit.libs.gymnasium.schema import Schema
from torchrl_devicekit.libs.gymnasium.sources import trial_actions
from torchrl_devicekit.libs.gymnasium.vector.asynchronous import AsyncDriver
from torchrl_devicekit.libs.gymnasium.vector.atari import AtariDriver, is_atari
from torchrl_devicekit.libs.gymnasium.vector.driver import ONE_LINE_FIX, Driver, Seeds, marks, same_values
from torchrl_devicekit.libs.gymnasium.vector.envpool import EnvPoolDriver, is_envpool
from torchrl_devicekit.libs.gymnasium.vector.sync import SyncDriver
from torchrl_devicekit.libs.gymnasium.vector.wrappers import WrapperGuard, wrappers_of
from torchrl_devicekit.specs.spaces import Space, parts

_FLAGS = [Leaf(name, Unbounded((), device=HOST, dtype=torch.float64)) for name in ("terminated", "truncated")]
_DRIVERS = [
    (lambda core: isinstance(core, SyncVectorEnv), SyncDriver),
    (lambda core: isinstance(core, AsyncVectorEnv), AsyncDriver),
    (is_envpool, EnvPoolDriver),
    (is_atari, AtariDriver),
]


class Vector:
    """Presents a VectorEnv in any autoreset mode as envs that reset only when they are told to."""

    def __init__(self, env: VectorEnv[Any, Any, Any]) -> None:
        self._driver: Driver = next((driver for knows, driver in _DRIVERS if knows(env.unwrapped)), Driver)(env)
        self._guard = WrapperGuard(env)
        self.size, self.mode = env.num_envs, self._driver.mode
        self.observation_space, self.action_space = env.single_observation_space, env.single_action_space
        self.reward_shape = reward_shape([*wrappers_of(env), env.unwrapped], self._trial_reward)
        self._ended: set[int] = set()
        self._autoresets: dict[int, Arrays] = {}
        # Whether those that have ended have been stepped since, with fillers.
        self._filled = False

    @property
    def env(self) -> VectorEnv[Any, Any, Any]:
        """The vector env that runs."""
        return self._driver.env

    @property
    def members(self) -> Reachable:
        return self._driver

    def first_info(self) -> Mapping[str, Any]:
        return _info(self._driver.reset(dict.fromkeys(range(self.size)), None, None)[1], 0)

    def open(self, schema: Schema) -> None:
        self.schema, self.rows = schema, schema.blank(self.size)
        self._info_names = {entry.path[0] for entry in schema.infos}
        at_risk = schema.infos if self._driver.casts_infos and self.size > 1 else []
        self._float_infos = [entry for entry in at_risk if entry.leaf.dtype.kind == "f"]
        if schema.infos and self.mode == AutoresetMode.SAME_STEP and not self._driver.keeps_final_info:
            raise DeviceKitError(
                f"info_keys needs the last info of each episode, which {type(self.env.unwrapped).__name__} drops in "
                "SAME_STEP mode. Make it in NEXT_STEP mode."
            )

    def reset(self, seeds: Seeds, options: Any, fresh: bool) -> None:
        wanted, ended = dict(seeds), None if fresh or self._filled else set(self._ended)
        for index, seed in seeds.items():
            self._ended.discard(index)
            made = self._autoresets.pop(index, None)
            if made is not None and not fresh and seed is None and options is None:
                del wanted[index]
                for key, value in made.items():
                    self.rows[key][index] = value[0]
        self._filled = self._filled and bool(self._ended)
        if not wanted:
            return
        # A plain loop makes the same resets where there is no autoreset.
        guard: Any = contextlib.nullcontext()
        if self.mode != AutoresetMode.DISABLED:
            guard = self._guard.resetting(marks(self.size, wanted), marks(self.size, wanted.keys() - (ended or ())))
        with guard:
            observations, infos = self._driver.reset(wanted, options, ended)
        for index in wanted:
            self._store(self.rows, index, self._row(observations, index), _info(infos, index, self._info_names))
        if not self._driver.resets_chosen and len(wanted) < self.size:
            self._require_unchanged(observations, set(range(self.size)) - seeds.keys() - self._ended)

    def step(self, indices: Sequence[int], actions: list[Array]) -> None:
        whole = len(indices) == self.size
        if not whole or self._ended:
            actions = self._with_idle(indices, actions)
        schema, rows, batch = self.schema, self.rows, (self.size,)
        observations, rewards, terminations, truncations, infos = self._driver.step(schema.all_actions(actions))
        running = slice(None) if whole else list(indices)
        rows["reward"][running] = schema.reward.read(rewards, batch)[running]
        for leaf, flags in zip(_FLAGS, (terminations, truncations), strict=True):
            fits = type(flags) is np.ndarray and flags.dtype == bool and flags.shape == batch
            rows[leaf.key][running] = (flags if fits else leaf.read(flags, batch))[running]
        if np.count_nonzero(done := rows["terminated"] | rows["truncated"]):
            ended = [index for index in indices if done[index]]
            self._ended.update(ended)
            if self.mode == AutoresetMode.SAME_STEP:
                for index in ended:
                    self._keep_autoreset(index, observations, infos)
                running = indices = [index for index in indices if not done[index]]
        for leaf, values in zip(schema.observations.leaves, schema.observations.split(observations), strict=True):
            rows[leaf.key][running] = leaf.read(values, batch)[running]
        if schema.infos:
            for index in indices:
                schema.store_info(rows, index, self._watched(_info(infos, index, self._info_names)))

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()

    def _trial_reward(self) -> Any:
        self.first_info()
        return self._driver.step(*trial_actions(self.env.action_space, 1))[1][0]

    def _with_idle(self, indices: Sequence[int], actions: list[Array]) -> list[Array]:
        """``actions`` with a filler for each sub-env that has ended: a vector env steps all or none."""
        idle = set(range(self.size)).difference(indices)
        if idle != self._ended:
            raise DeviceKitError(
                f"Asked to step the sub-envs {list(indices)} of a VectorEnv in which {sorted(self._ended)} have ended; "
                "expected exactly the running ones. Reset what has ended first, as step_and_maybe_reset does."
            )
        if self.mode == AutoresetMode.DISABLED:
            self._driver.reset(dict.fromkeys(idle), None, idle)  # It refuses to step one that has ended.
        self._autoresets.clear()
        self._filled = True
        places = np.zeros(self.size, int)
        places[list(indices)] = range(len(indices))
        return [action[places] for action in actions]

    def _row(self, observations: Any, index: int) -> Any:
        return _row(self.observation_space, observations, index)

    def _store(self, rows: Arrays, index: int, observation: Any, info: Mapping[str, Any]) -> None:
        self.schema.store(rows, index, observation, self._watched(info))

    def _watched(self, info: Mapping[str, Any]) -> Mapping[str, Any]:
        for entry in self._float_infos:
            if np.dtype(getattr(entry.find(info), "dtype", float)).kind in "biu":
                self._float_infos = [other for other in self._float_infos if other is not entry]
                warnings.warn(
                    f"info[{entry.leaf.key!r}] came as integers, expected floats. A Gymnasium vector env gives an "
                    "entry the dtype of the first sub-env's value, so another's 0.5 may have become 0. Have the env "
                    "always report a float, or call make_env(env_function, num_envs=N).",
                    stacklevel=2,
                )
        return info

    def _keep_autoreset(self, index: int, observations: Any, infos: Any) -> None:
        """Put the last observation and info in the sub-env's row, and keep the first of its new episode."""
        info = _info(infos, index)
        if info.get("final_obs") is None:
            raise DeviceKitError(
                f"Sub-env {index} ended, but info has no 'final_obs', which SAME_STEP autoreset promises; without it "
                f"the last observation is lost. {ONE_LINE_FIX}"
            )
        # What a vector wrapper adds about the episode that ended, such as its return, stands beside final_info.
        final = {**{name: info.pop(name) for name in ("episode",) if name in info}, **(info.get("final_info") or {})}
        first = self._autoresets[index] = self.schema.blank_outputs(1)
        self._store(first, 0, self._row(observations, index), info)
        self._store(self.rows, index, info["final_obs"], final)
        if any(same_values(first[key][0], self.rows[key][index]) for key in first):
            self._driver.doubt_final_values(index, self.schema)

    def _require_unchanged(self, observations: Any, running: set[int]) -> None:
        """Raise if a reset of other sub-envs gave these a new observation. It may leave their rows blank."""
        layout = self.schema.observations
        for index in () if wrappers_of(self.env) else running:
            for leaf, value in zip(layout.leaves, layout.split(self._row(observations, index)), strict=True):
                if np.count_nonzero(value) and not same_values(leaf.read(value), self.rows[leaf.key][index]):
                    raise DeviceKitError(
                        f"{type(self.env).__name__} changed {leaf.key!r} of sub-env {index} at a reset of others, so "
                        f"a transition would cross a reset. Have it honour options['reset_mask']. Or: {ONE_LINE_FIX}"
                    )


def _row(space: Space, batch: Any, index: int) -> Any:
    children = parts(space)
    if children is None:
        return batch[index]
    row = {name: _row(child, batch[name], index) for name, child in children}
    return row if isinstance(batch, Mapping) else tuple(row.values())


def _info(infos: Any, index: int, names: Container[str] | None = None) -> dict[str, Any]:
    """One sub-env's info, or these entries of it. A vector env pads absent ones, and says so under ``_name``."""
    if not isinstance(infos, Mapping):
        return dict(infos[index])
    return {
        name: _info(value, index) if isinstance(value, Mapping) else value[index] if _has_rows(value) else value
        for name, value in infos.items()
        if (names is None or name in names)
        and not (str(name).startswith("_") and name[1:] in infos)
        and (f"_{name}" not in infos or infos[f"_{name}"][index])
    }


def _has_rows(value: Any) -> bool:
    return isinstance(value, (list, tuple)) or getattr(value, "ndim", 0) > 0
