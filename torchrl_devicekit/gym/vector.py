"""A Gymnasium VectorEnv, driven so that no transition crosses a reset."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.wrappers.vector import NormalizeObservation

from torchrl_devicekit.dtypes import Array
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.gym.sources import Reset, Step
from torchrl_devicekit.specs.spaces import Space, is_text, parts

_ONE_LINE_FIX = 'Pass vectorization_mode="sync" to gymnasium.make_vec, or call make_env(id, num_envs=N).'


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
        self._autoresets: dict[int, Reset] = {}
        if self.size > 1:
            self._require_partial_resets()

    def reset(self, seeds: Mapping[int, int | None], options: Any, fresh: bool) -> Iterator[tuple[int, Reset]]:
        wanted = dict(seeds)
        settled = self._settle_async_workers(wanted)
        for index, seed in seeds.items():
            self._ended.discard(index)
            made = self._autoresets.pop(index, None)
            if made is not None and not fresh and seed is None and options is None:
                del wanted[index]
                yield index, made
        if wanted:
            with self._answering({i: made for i, made in settled.items() if seeds[i] is None and options is None}):
                observations, infos = self._reset(wanted, options)
            for index in wanted:
                yield index, (_row(self.observation_space, observations, index), _info(infos, index))

    def step(self, actions: Mapping[int, Any]) -> Iterator[tuple[int, Step]]:
        idle = set(range(self.size)) - actions.keys()
        if idle != self._ended:
            raise DeviceKitError(
                f"Asked to step the sub-envs {list(actions)} of a VectorEnv in which {sorted(self._ended)} have ended; "
                "expected exactly the running ones. Reset what has ended first, as step_and_maybe_reset does."
            )
        if idle and self.mode == AutoresetMode.DISABLED:
            self._reset(dict.fromkeys(idle), None)  # It steps all or none, and refuses to step one that has ended.
        filler = next(iter(actions.values()))
        batch = _stack(self.action_space, [actions.get(index, filler) for index in range(self.size)])
        observations, rewards, terminations, truncations, infos = self.env.step(batch)
        for index in idle:
            self._autoresets.pop(index, None)
        for index in actions:
            observation, info = _row(self.observation_space, observations, index), _info(infos, index)
            if terminations[index] or truncations[index]:
                self._ended.add(index)
                if self.mode == AutoresetMode.SAME_STEP:
                    observation, info = self._keep_autoreset(index, observation, info)
            yield index, (observation, rewards[index], terminations[index], truncations[index], info)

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

    def _keep_autoreset(self, index: int, observation: Any, info: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        if info.get("final_obs") is None:
            raise DeviceKitError(
                f"Sub-env {index} ended, but info has no 'final_obs', which SAME_STEP autoreset promises; without it "
                f"the last observation is lost. {_ONE_LINE_FIX}"
            )
        final, final_info = info.pop("final_obs"), info.pop("final_info", None) or {}
        self._autoresets[index] = copy.deepcopy(observation), info
        # What a vector wrapper adds about the episode that ended, such as its return, stands beside final_info.
        return final, {**{name: info.pop(name) for name in ("episode",) if name in info}, **final_info}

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


def _stack(space: Space, rows: list[Any]) -> Any:
    children = parts(space)
    if children is None:
        return tuple(rows) if is_text(space) else np.array(rows, dtype=space.dtype)
    batch = {name: _stack(child, [row[name] for row in rows]) for name, child in children}
    return batch if isinstance(rows[0], Mapping) else tuple(batch.values())


def _info(infos: Any, index: int) -> dict[str, Any]:
    """One sub-env's info. A vector env pads absent entries with zeros, and says so under ``_name``."""
    if not isinstance(infos, Mapping):
        return dict(infos[index])
    return {
        name: _info(value, index) if isinstance(value, Mapping) else value[index] if _has_rows(value) else value
        for name, value in infos.items()
        if not (str(name).startswith("_") and name[1:] in infos)
        and (f"_{name}" not in infos or infos[f"_{name}"][index])
    }


def _has_rows(value: Any) -> bool:
    return isinstance(value, (list, tuple)) or getattr(value, "ndim", 0) > 0
