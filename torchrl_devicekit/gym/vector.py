"""A Gymnasium VectorEnv, driven so that no transition crosses a reset."""

from __future__ import annotations

import contextlib
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.wrappers.vector import NormalizeObservation
from torchrl.data import Unbounded

from torchrl_devicekit.devices import HOST
from torchrl_devicekit.dtypes import Array, Arrays
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.gym.leaves import Leaf
from torchrl_devicekit.gym.schema import Schema
from torchrl_devicekit.gym.sources import Reset
from torchrl_devicekit.specs.spaces import Space, parts

_ONE_LINE_FIX = 'Pass vectorization_mode="sync" to gymnasium.make_vec, or call make_env(id, num_envs=N).'
_FLAGS = [Leaf(name, Unbounded((), device=HOST, dtype=torch.float64)) for name in ("terminated", "truncated")]


class _ResetOptions(dict[str, Any]):
    """Options in which every wrapper finds ``reset_mask`` and no sub-env does.

    The vector env pops the mask, and RecordEpisodeStatistics, which looks later, would forget all running episodes.
    """

    def __init__(self, options: Mapping[str, Any] | None, mask: Array) -> None:
        super().__init__(options or {}, reset_mask=mask)
        self.mask = mask

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    def __contains__(self, key: object) -> bool:
        return key == "reset_mask" or super().__contains__(key)

    def __missing__(self, key: str) -> Array:
        if key != "reset_mask":
            raise KeyError(key)
        return self.mask

    def pop(self, key: str, *default: Any) -> Any:
        return super().pop(key, self.mask) if key == "reset_mask" else super().pop(key, *default)


class _Answered:
    """Stands in for the pipe of an async worker that has made the reset which it is about to be asked for."""

    def __init__(self, result: Reset) -> None:
        self.result = result

    def send(self, message: Any) -> None:
        pass

    def recv(self) -> tuple[Reset, bool]:
        return self.result, True


class Vector:
    """Presents a VectorEnv in any autoreset mode as envs that reset only when they are told to."""

    def __init__(self, env: VectorEnv[Any, Any, Any]) -> None:
        self.env, self.size = env, env.num_envs
        self.observation_space, self.action_space = env.single_observation_space, env.single_action_space
        core = env.unwrapped
        mode = getattr(core, "autoreset_mode", None) or env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self.mode = AutoresetMode(mode)
        self._stock = isinstance(core, (SyncVectorEnv, AsyncVectorEnv))
        self._ended: set[int] = set()
        self._autoresets: dict[int, Arrays] = {}
        if self.size > 1:
            self._require_partial_resets()

    def first_info(self) -> Mapping[str, Any]:
        return _info(self._reset(dict.fromkeys(range(self.size)), None)[1], 0)

    def open(self, schema: Schema) -> None:
        self.schema, self.rows = schema, schema.blank(self.size)
        self._info_names = {entry.path[0] for entry in schema.infos}

    def reset(self, seeds: Mapping[int, int | None], options: Any, fresh: bool) -> None:
        wanted = dict(seeds)
        settled = self._settle_async_workers(wanted)
        for index, seed in seeds.items():
            self._ended.discard(index)
            made = self._autoresets.pop(index, None)
            if made is not None and not fresh and seed is None and options is None:
                del wanted[index]
                for key, value in made.items():
                    self.rows[key][index] = value[0]
        if wanted:
            with self._answering({i: made for i, made in settled.items() if seeds[i] is None and options is None}):
                observations, infos = self._reset(wanted, options)
            for index in wanted:
                self._store(self.rows, index, observations, infos, index)

    def step(self, indices: Sequence[int], actions: list[Array]) -> None:
        whole = len(indices) == self.size
        if not whole or self._ended:
            actions = self._with_idle(indices, actions)
        observations, rewards, terminations, truncations, infos = self.env.step(self.schema.all_actions(actions))
        schema, rows, batch = self.schema, self.rows, (self.size,)
        running = slice(None) if whole else list(indices)
        for leaf, values in zip(schema.observations.leaves, schema.observations.split(observations), strict=True):
            rows[leaf.key][running] = leaf.read(values, batch)[running]
        rows["reward"][running] = schema.reward.read(rewards, batch)[running]
        for leaf, flags in zip(_FLAGS, (terminations, truncations), strict=True):
            fits = type(flags) is np.ndarray and flags.dtype == bool and flags.shape == batch
            rows[leaf.key][running] = (flags if fits else leaf.read(flags, batch))[running]
        ended = []
        if np.count_nonzero(done := rows["terminated"] | rows["truncated"]):
            ended = [index for index in indices if done[index]]
            self._ended.update(ended)
        restarted = ended if self.mode == AutoresetMode.SAME_STEP else []
        for index in restarted:
            self._keep_autoreset(index, observations, infos)
        if schema.infos:
            for index in set(indices).difference(restarted):
                schema.store_info(rows, index, _info(infos, index, self._info_names))

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()

    def _reset(self, seeds: Mapping[int, int | None], options: Any) -> tuple[Any, Any]:
        listed = [seeds.get(index) for index in range(self.size)]
        seed: Any = None if all(seed is None for seed in listed) else listed if self._stock else listed[0]
        if len(seeds) < self.size:
            if self.mode != AutoresetMode.DISABLED and not self._stock:
                raise self._cannot_reset_one()
            mask = np.isin(np.arange(self.size), list(seeds))
            options = _ResetOptions(options, mask) if self._stock else {**(options or {}), "reset_mask": mask}
        return self.env.reset(seed=seed, options=options)

    def _with_idle(self, indices: Sequence[int], actions: list[Array]) -> list[Array]:
        """``actions`` with a filler for each sub-env that has ended: a vector env steps all or none."""
        idle = set(range(self.size)).difference(indices)
        if idle != self._ended:
            raise DeviceKitError(
                f"Asked to step the sub-envs {list(indices)} of a VectorEnv in which {sorted(self._ended)} have ended; "
                "expected exactly the running ones. Reset what has ended first, as step_and_maybe_reset does."
            )
        if self.mode == AutoresetMode.DISABLED:
            self._reset(dict.fromkeys(idle), None)  # It refuses to step one that has ended.
        self._autoresets.clear()
        places = np.zeros(self.size, int)
        places[list(indices)] = range(len(indices))
        return [action[places] for action in actions]

    def _store(self, rows: Arrays, index: int, observations: Any, infos: Any, place: int) -> None:
        observation = _row(self.observation_space, observations, place)
        self.schema.store(rows, index, observation, _info(infos, place, self._info_names))

    def _keep_autoreset(self, index: int, observations: Any, infos: Any) -> None:
        """Put the last observation and info in the sub-env's row, and keep the first of its new episode."""
        info = _info(infos, index)
        if info.get("final_obs") is None:
            raise DeviceKitError(
                f"Sub-env {index} ended, but info has no 'final_obs', which SAME_STEP autoreset promises; without it "
                f"the last observation is lost. {_ONE_LINE_FIX}"
            )
        # What a vector wrapper adds about the episode that ended, such as its return, stands beside final_info.
        last = {**{name: info.pop(name) for name in ("episode",) if name in info}, **(info.get("final_info") or {})}
        self.schema.store(self.rows, index, info["final_obs"], last)
        first = self._autoresets[index] = self.schema.blank_outputs(1)
        self.schema.store(first, 0, _row(self.observation_space, observations, index), info)

    def _settle_async_workers(self, indices: Mapping[int, Any]) -> dict[int, Reset]:
        """Without shared memory an async worker still resets at its next step after an explicit reset: take it now."""
        core = self.env.unwrapped
        if not isinstance(core, AsyncVectorEnv) or core.shared_memory or self.mode != AutoresetMode.NEXT_STEP:
            return {}
        settled = {}
        for index in self._ended & indices.keys():
            core.parent_pipes[index].send(("step", None))
            result, success = core.parent_pipes[index].recv()
            if not success:
                raise DeviceKitError(f"Sub-env {index} failed to reset:\n{core.error_queue.get()[-1]}")
            settled[index] = result[0], result[-1]
        return settled

    @contextlib.contextmanager
    def _answering(self, settled: Mapping[int, Reset]) -> Iterator[None]:
        """Let resets that have been made pass through the vector wrappers, without making them a second time."""
        pipes: list[Any] = getattr(self.env.unwrapped, "parent_pipes", [])
        real = {index: pipes[index] for index in settled}
        try:
            for index, result in settled.items():
                pipes[index] = _Answered(result)
            yield
        finally:
            for index, pipe in real.items():
                pipes[index] = pipe

    def _require_partial_resets(self) -> None:
        if self.mode == AutoresetMode.NEXT_STEP and not self._stock:
            raise self._cannot_reset_one()
        layer: Any = self.env
        while isinstance(layer, VectorWrapper):
            if isinstance(layer, NormalizeObservation):
                raise DeviceKitError(
                    "Gymnasium's vector NormalizeObservation cannot reset one sub-env alone, so a transition would "
                    "cross a reset. Remove it and pass normalize_obs=True."
                )
            layer = layer.env

    def _cannot_reset_one(self) -> DeviceKitError:
        return DeviceKitError(
            f"{type(self.env.unwrapped).__name__} is not known to reset one sub-env alone (its autoreset mode is "
            f"{self.mode.name}), so a transition would cross a reset. {_ONE_LINE_FIX}"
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
