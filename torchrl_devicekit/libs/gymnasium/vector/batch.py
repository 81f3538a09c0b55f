"""``VectorBatch``: a vector env that the user built, as an :class:`EnvBatch`."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

from torchrl_devicekit.core.arrays import FLOAT64, Array, Arrays
from torchrl_devicekit.core.keys import Key
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.libs.common.codecs import Codec
from torchrl_devicekit.libs.common.info import InfoEntry, ParsedInfoKeys, look_up, make_info_entries
from torchrl_devicekit.libs.common.layers import list_gym_layers
from torchrl_devicekit.libs.common.protocol import CannotReplay, Options, Seeds
from torchrl_devicekit.libs.common.schema import allocate_rows, store_row
from torchrl_devicekit.libs.gymnasium.array_env import sample_actions
from torchrl_devicekit.libs.gymnasium.build import is_envpool
from torchrl_devicekit.libs.gymnasium.schema import GymSchema, find_reward_shape
from torchrl_devicekit.libs.gymnasium.vector.driver import ONE_LINE_FIX, are_equal, make_driver, mark_envs
from torchrl_devicekit.libs.gymnasium.vector.envpool import EnvPoolDriver
from torchrl_devicekit.libs.gymnasium.vector.wrappers import WrapperGuard
from torchrl_devicekit.state.simulators.episode_log import LogTask

_FLAGS = [Codec(name, (), FLOAT64) for name in ("terminated", "truncated")]


class VectorBatch:
    """Presents a VectorEnv in any autoreset mode as envs that reset only when they are told to."""

    def __init__(self, env: VectorEnv, categorical: bool, info_keys: ParsedInfoKeys) -> None:
        self._driver = EnvPoolDriver(env) if is_envpool(env.unwrapped) else make_driver(env)
        self._guard = WrapperGuard(env)
        self.size, self.mode, self.sub_envs = env.num_envs, self._driver.mode, self._driver
        rewards = find_reward_shape(env, self._sample_reward)
        infos = make_info_entries(info_keys, self._reset_for_info)
        schema = GymSchema(env.single_observation_space, env.single_action_space, infos, rewards, categorical)
        self.schema, self.rows = schema, allocate_rows(schema.step_outputs, self.size)
        self._ended: set[int] = set()
        self._autoresets: dict[int, Arrays] = {}
        # Whether the sub-envs that have ended have since been stepped with filler actions.
        self._filled = False
        self._info_names = {entry.path[0] for entry in schema.infos}
        at_risk = schema.infos if self._driver.casts_infos and self.size > 1 else []
        self._float_infos = [entry for entry in at_risk if entry.codec.dtype.kind == "f"]
        if schema.infos and self.mode == AutoresetMode.SAME_STEP and not self._driver.keeps_final_info:
            raise DeviceKitError(
                f"info_keys needs the last info of each episode, which {type(self.env.unwrapped).__name__} drops in "
                "SAME_STEP mode. Make it in NEXT_STEP mode."
            )

    @property
    def env(self) -> VectorEnv:
        """The vector env that runs."""
        return self._driver.env

    @property
    def wrappers(self) -> list[VectorWrapper]:
        return list_gym_layers(self.env)[:-1]

    def reset(self, seeds: Seeds, options: Options, fresh: bool) -> None:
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
        guard: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
        if self.mode != AutoresetMode.DISABLED:
            cut_short = wanted.keys() - (ended or ())
            guard = self._guard.resetting(mark_envs(self.size, wanted), mark_envs(self.size, cut_short))
        with guard:
            observations, infos = self._driver.reset(wanted, options, ended)
        for index in wanted:
            info = _take_info(infos, index, self._info_names)
            self._store(self.rows, index, self._take_row(observations, index), info)
        if not self._driver.resets_chosen and len(wanted) < self.size:
            self._require_unchanged(observations, set(range(self.size)) - seeds.keys() - self._ended)

    def step(self, indices: Sequence[int], actions: list[Array]) -> None:
        whole = len(indices) == self.size
        if not whole or self._ended:
            actions = self._fill_idle(indices, actions)
        schema, rows, batch = self.schema, self.rows, (self.size,)
        # A vector env takes text as a tuple.
        joined = schema.action_codec.join([tuple(column) if column.dtype.hasobject else column for column in actions])
        observations, rewards, terminations, truncations, infos = self._driver.step(joined)
        running = slice(None) if whole else list(indices)
        rows["reward"][running] = schema.rewards[0].encode(rewards, batch)[running]
        for codec, flags in zip(_FLAGS, (terminations, truncations), strict=True):
            fits = type(flags) is np.ndarray and flags.dtype == bool and flags.shape == batch
            rows[codec.key][running] = (flags if fits else codec.encode(flags, batch))[running]
        if np.count_nonzero(done := rows["terminated"] | rows["truncated"]):
            ended = [index for index in indices if done[index]]
            self._ended.update(ended)
            if self.mode == AutoresetMode.SAME_STEP:
                for index in ended:
                    self._keep_autoreset(index, observations, infos)
                running = indices = [index for index in indices if not done[index]]
        parts = schema.observation_codec.split(observations)
        for codec in schema.observation_codec.codecs:
            rows[codec.key][running] = codec.encode(parts[codec.key], batch)[running]
        for entry in schema.infos:
            entry.note_names(infos)  # A sub-env's info has only the names that were asked for.
        for index in indices if schema.infos else ():
            info = self._warn_of_casts(_take_info(infos, index, self._info_names))
            for entry in schema.infos:
                rows[entry.codec.key][index] = entry.codec.encode(entry.read(info))

    def run_on_logs(self, tasks: Sequence[LogTask]) -> list[Any]:
        for layer in self._guard.unknown:
            raise CannotReplay(f"a replay would go past the vector wrapper {type(layer).__name__}")
        logs = self._driver.start_logs()
        if self._ended:
            raise CannotReplay("a sub-env of its vector env had ended, and had not been reset")
        return [task(log) for task, log in zip(tasks, logs, strict=True)]

    def list_infos(self) -> Sequence[InfoEntry]:
        return self.schema.infos

    def close(self) -> None:
        self.env.close()

    def _reset_for_info(self) -> Mapping[str, Any]:
        return _take_info(self._driver.reset(dict.fromkeys(range(self.size)), None, None)[1], 0)

    def _sample_reward(self) -> object:
        self._reset_for_info()
        return self._driver.step(*sample_actions(self.env.action_space, 1))[1][0]

    def _fill_idle(self, indices: Sequence[int], actions: list[Array]) -> list[Array]:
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

    def _take_row(self, observations: object, index: int) -> dict[Key, Any]:
        return {key: part[index] for key, part in self.schema.observation_codec.split(observations).items()}

    def _store(self, rows: Arrays, index: int, parts: dict[Key, Any], info: Mapping[str, Any]) -> None:
        self._warn_of_casts(info)
        values = parts | {entry.codec.key: entry.read(info) for entry in self.schema.infos}
        store_row(self.schema.outputs, values, rows, index)

    def _warn_of_casts(self, info: Mapping[str, Any]) -> Mapping[str, Any]:
        for entry in self._float_infos:
            if np.dtype(getattr(look_up(info, entry.path), "dtype", float)).kind in "biu":
                self._float_infos = [other for other in self._float_infos if other is not entry]
                warnings.warn(
                    f"info[{entry.codec.key!r}] came as integers, expected floats. A Gymnasium vector env gives an "
                    "entry the dtype of the first sub-env's value, so another's 0.5 may have become 0. Have the env "
                    "always report a float, or call make_env(env_function, num_envs=N).",
                    stacklevel=2,
                )
        return info

    def _keep_autoreset(self, index: int, observations: object, infos: Any) -> None:
        """Put the last observation and info in the sub-env's row, and keep the first of its new episode."""
        info = _take_info(infos, index)
        if info.get("final_obs") is None:
            raise DeviceKitError(
                f"Sub-env {index} ended, but info has no 'final_obs', which SAME_STEP autoreset promises; without it "
                f"the last observation is lost. {ONE_LINE_FIX}"
            )
        # What a vector wrapper adds about the episode that ended, such as its return, stands beside final_info.
        final = {**{name: info.pop(name) for name in ("episode",) if name in info}, **(info.get("final_info") or {})}
        first = self._autoresets[index] = allocate_rows(self.schema.outputs, 1)
        self._store(first, 0, self._take_row(observations, index), info)
        self._store(self.rows, index, self.schema.observation_codec.split(info["final_obs"]), final)
        if any(are_equal(first[key][0], self.rows[key][index]) for key in first):
            self._driver.check_final_values(index, self.schema)

    def _require_unchanged(self, observations: object, running: set[int]) -> None:
        """Raise if a reset of other sub-envs gave these a new observation. It may leave their rows blank."""
        for index in () if len(list_gym_layers(self.env)) > 1 else running:
            parts = self._take_row(observations, index).values()
            for codec, value in zip(self.schema.observation_codec.codecs, parts, strict=True):
                if np.count_nonzero(value) and not are_equal(codec.encode(value), self.rows[codec.key][index]):
                    raise DeviceKitError(
                        f"{type(self.env).__name__} changed {codec.key!r} of sub-env {index} at a reset of others, so "
                        f"a transition would cross a reset. Have it honour options['reset_mask']. Or: {ONE_LINE_FIX}"
                    )


def _take_info(infos: Any, index: int, names: Container[str] | None = None) -> dict[str, Any]:
    """One sub-env's info, or these entries of it. A vector env pads absent ones, and says so under ``_name``."""
    if not isinstance(infos, Mapping):
        return dict(infos[index])
    return {
        name: _take_info(value, index) if isinstance(value, Mapping) else value[index] if _has_rows(value) else value
        for name, value in infos.items()
        if (names is None or name in names)
        and not (str(name).startswith("_") and name[1:] in infos)
        and (f"_{name}" not in infos or infos[f"_{name}"][index])
    }


def _has_rows(value: object) -> bool:
    return isinstance(value, (list, tuple)) or getattr(value, "ndim", 0) > 0
