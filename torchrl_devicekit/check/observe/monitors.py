"""Monitors record what a base env really received and returned, before TorchRL or any transform changes it."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium
import numpy as np
from gymnasium import Space
from gymnasium.vector import SyncVectorEnv, VectorEnv
from tensordict import TensorDictBase
from torchrl.envs import EnvBase, GymEnv, GymWrapper, ParallelEnv, SerialEnv

from torchrl_devicekit.check.observe import events, gym_values
from torchrl_devicekit.check.observe.definitions import locate_definition, locate_gym_method
from torchrl_devicekit.check.observe.structure import Branch, copy_to_arrays, find_gym_env
from torchrl_devicekit.check.observe.writes import WriteLog, intercept
from torchrl_devicekit.core.arrays import Arrays
from torchrl_devicekit.core.keys import Key
from torchrl_devicekit.libs.gymnasium.env import GymnasiumEnv

# A reused buffer is noticed if the env writes to it again within this many observations.
_WINDOW = 32


class Monitor:
    """Records the transitions of one base env. ``env_index`` is its index in the batch, or ``None`` if not known."""

    def __init__(self, env_index: tuple[int, ...] | None, location: str | None) -> None:
        self.env_index, self.location = env_index, location
        self.transitions: list[events.Transition] = []
        self.spaces: dict[Key, Space] = {}

    def attach(self) -> contextlib.AbstractContextManager[None]:
        """Return a context inside which the env is recorded."""
        raise NotImplementedError

    def summarize(self, branch: Branch | None, writes: WriteLog, stored: list[Arrays]) -> events.RunEnded:
        """Return the event that holds all that was recorded."""
        return events.RunEnded(self.transitions, self.spaces, self.location, self.env_index, branch, writes, stored)


class TorchRLMonitor(Monitor):
    """Monitors a TorchRL base env that has no Gymnasium env inside, by listening to its ``_step``."""

    def __init__(self, env: EnvBase, env_index: tuple[int, ...]) -> None:
        super().__init__(env_index, locate_definition(env, ("_step",)))
        self.env = env

    def attach(self) -> contextlib.AbstractContextManager[None]:
        return intercept(self.env, "_step", self._step)

    def _step(self, original: Callable[..., Any], tensordict: TensorDictBase) -> TensorDictBase:
        action = {key: array for key, array in copy_to_arrays(tensordict).items() if key in self.env.action_keys}
        result = original(tensordict)
        self.transitions.append(events.Transition({}, action, copy_to_arrays(result)))
        return result


class GymMonitor(Monitor):
    """Monitors a Gymnasium env, and emits its values as they pass. ``caller_copies`` is as in ``ArraysReread``."""

    def __init__(
        self, emit: events.Emit, env: gymnasium.Env, env_index: tuple[int, ...] | None, caller_copies: bool
    ) -> None:
        super().__init__(env_index, locate_gym_method(env))
        self.emit, self.env, self.caller_copies = emit, env, caller_copies
        self.spaces = gym_values.find_env_spaces(env)
        self._latest: Arrays = {}
        self._watched: deque[tuple[Callable[[], Arrays], Arrays]] = deque()

    @contextlib.contextmanager
    def attach(self) -> Iterator[None]:
        with intercept(self.env, "reset", self._reset), intercept(self.env, "step", self._step):
            try:
                yield
            finally:
                while self._watched:
                    self._reread(*self._watched.popleft())

    def _reset(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if isinstance(result, tuple) and len(result) == 2:
            self._latest = self._observe(result[0], locate_gym_method(self.env, "reset"))
        return result

    def _step(self, original: Callable[..., Any], action: object) -> Any:
        def read() -> Arrays:
            return gym_values.copy_parts(self.env.action_space, "action", action)

        received = _try_reading(read)  # The env may take more than its space says; if it does not, it raises.
        self.emit(events.GymEnvReceived(self.spaces, received))
        result = original(action)
        self._reread(read, received, are_actions=True)
        if isinstance(result, (tuple, list)) and len(result) == 5:
            before, self._latest = self._latest, self._observe(result[0], self.location)
            after = {**self._latest, **self._observe_outcome(*result[1:4])}
            self.transitions.append(events.Transition(before, received, after))
        return result

    def _observe(self, observation: object, location: str | None) -> Arrays:
        space = self.env.observation_space
        try:
            values = gym_values.copy_parts(space, "observation", observation)
        except gym_values.SpaceMismatch as mismatch:
            self.emit(events.GymEnvMismatched(mismatch, location))
            return {}
        typed = gym_values.find_typed_keys(space, "observation", observation)
        self.emit(events.GymEnvReturned(self.spaces, values, typed, location))
        self._watch(lambda: gym_values.copy_parts(space, "observation", observation), values)
        return values

    def _observe_outcome(self, reward: object, terminated: object, truncated: object) -> Arrays:
        outcome: Arrays = {}
        for key, value in (("reward", reward), ("terminated", terminated), ("truncated", truncated)):
            try:
                outcome[key] = gym_values.copy_outcome(self.env, key, value)
            except gym_values.SpaceMismatch as mismatch:
                self.emit(events.GymEnvMismatched(mismatch, self.location))
        self.emit(events.GymEnvReturned({}, outcome, set(), self.location))
        if "reward" in outcome and not np.isscalar(reward):
            self._watch(lambda: {"reward": gym_values.copy_numbers(reward, "reward")}, {"reward": outcome["reward"]})
        return {key: array if key == "reward" else array.astype(bool) for key, array in outcome.items()}

    def _watch(self, read: Callable[[], Arrays], copies: Arrays) -> None:
        """Keep an eye on returned arrays: ``read`` them again later, to see whether the env has overwritten them."""
        if self._watched:
            self._reread(*self._watched[-1])
        if len(self._watched) == _WINDOW:
            self._reread(*self._watched.popleft())
        self._watched.append((read, copies))

    def _reread(self, read: Callable[[], Arrays], copies: Arrays, are_actions: bool = False) -> None:
        self.emit(events.ArraysReread(are_actions, copies, _try_reading(read), self.caller_copies, self.location))


def _try_reading(read: Callable[[], Arrays]) -> Arrays:
    try:
        return read()
    except gym_values.SpaceMismatch:
        return {}


def make_monitors(emit: events.Emit, branch: Branch, bare: bool) -> list[Monitor]:
    """Return a monitor for each base env of ``branch`` in this process. ``bare`` is as in ``EnvRunner``."""
    base, env_index = branch.base, branch.env_index
    if isinstance(base, (SerialEnv, ParallelEnv)):
        return []
    ours = type(base) is GymnasiumEnv
    if not ours and type(base) not in (GymEnv, GymWrapper):
        return [TorchRLMonitor(base, env_index)]
    env = base.gym_env if ours else find_gym_env(base)
    if isinstance(env, list):
        return [GymMonitor(emit, sub_env, (*env_index, index), caller_copies=True) for index, sub_env in enumerate(env)]
    if not isinstance(env, VectorEnv):
        return [] if env is None else [GymMonitor(emit, env, env_index, caller_copies=ours and not bare)]
    sub_envs = env.unwrapped.envs if isinstance(env.unwrapped, SyncVectorEnv) else []
    direct = ours and env is env.unwrapped
    return [
        GymMonitor(emit, sub_env, (*env_index, i) if direct else None, caller_copies=True)
        for i, sub_env in enumerate(sub_envs)
    ]
