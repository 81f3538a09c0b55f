"""Records of what a simulator really emitted and received, taken underneath all that TorchRL does to it."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from gymnasium.vector import SyncVectorEnv, VectorEnv
from torchrl.envs import EnvBase, GymEnv, GymWrapper, ParallelEnv, SerialEnv

from torchrl_devicekit.check.observe import events, gym_values
from torchrl_devicekit.check.observe.definitions import definition, gym_definition
from torchrl_devicekit.check.observe.events import Emit, Transition
from torchrl_devicekit.check.observe.gym_values import Misfit
from torchrl_devicekit.check.observe.intercept import intercepted
from torchrl_devicekit.check.observe.structure import Branch, snapshot, wrapped_gym_env
from torchrl_devicekit.check.observe.writes import WriteLog
from torchrl_devicekit.core.dtypes import Arrays, Key
from torchrl_devicekit.libs.gymnasium import GymnasiumEnv
from torchrl_devicekit.specs.spaces import Space

# How many observations back a buffer may be reused and still be noticed.
_WINDOW = 32


class Recorder:
    """The transitions of one simulator, whose data is at ``row`` of the batch; ``None`` if that is not known."""

    def __init__(self, row: tuple[int, ...] | None, location: str | None) -> None:
        self.row, self.location = row, location
        self.log: list[Transition] = []
        self.spaces: dict[Key, Space] = {}

    def attached(self) -> contextlib.AbstractContextManager[None]:
        """Record while the context lasts."""
        raise NotImplementedError

    def ended(self, branch: Branch | None, writes: WriteLog, stored: list[Arrays]) -> events.RunEnded:
        """The event for all that has been recorded."""
        return events.RunEnded(self.log, self.spaces, self.location, self.row, branch, writes, stored)


class TorchRLRecorder(Recorder):
    """On a base env that is its own simulator."""

    def __init__(self, env: EnvBase, row: tuple[int, ...]) -> None:
        super().__init__(row, definition(env, ("_step",)))
        self.env = env

    def attached(self) -> contextlib.AbstractContextManager[None]:
        return intercepted(self.env, "_step", self._step)

    def _step(self, original: Callable[..., Any], tensordict: Any) -> Any:
        action = {key: array for key, array in snapshot(tensordict).items() if key in self.env.action_keys}
        result = original(tensordict)
        self.log.append(Transition({}, action, snapshot(result)))
        return result


class GymRecorder(Recorder):
    """On a Gymnasium env, whose values it also emits as they pass. ``guarded``: what is above it copies them."""

    def __init__(self, emit: Emit, env: Any, row: tuple[int, ...] | None, guarded: bool) -> None:
        super().__init__(row, gym_definition(env))
        self.emit, self.env, self.guarded = emit, env, guarded
        self.spaces = gym_values.env_leaves(env)
        self._latest: Arrays = {}
        self._handed_out: deque[tuple[Callable[[], Arrays], Arrays]] = deque()

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        with intercepted(self.env, "reset", self._reset), intercepted(self.env, "step", self._step):
            try:
                yield
            finally:
                while self._handed_out:
                    self._reread(*self._handed_out.popleft())

    def _reset(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if isinstance(result, tuple) and len(result) == 2:
            self._latest = self._observe(result[0], gym_definition(self.env, "reset"))
        return result

    def _step(self, original: Callable[..., Any], action: Any) -> Any:
        def read() -> Arrays:
            return gym_values.leaf_values(self.env.action_space, "action", action)

        received = _if_it_fits(read)  # The env may take more than its space says; if it does not, it raises.
        self.emit(events.SimulatorReceived(self.spaces, received))
        result = original(action)
        self._reread(read, received, are_actions=True)
        if isinstance(result, (tuple, list)) and len(result) == 5:
            before, self._latest = self._latest, self._observe(result[0], self.location)
            self.log.append(Transition(before, received, {**self._latest, **self._outcome(*result[1:4])}))
        return result

    def _observe(self, observation: Any, location: str | None) -> Arrays:
        space = self.env.observation_space
        try:
            values = gym_values.leaf_values(space, "observation", observation)
        except Misfit as misfit:
            self.emit(events.SimulatorMisfit(misfit, location))
            return {}
        typed = gym_values.typed_keys(space, "observation", observation)
        self.emit(events.SimulatorReturned(self.spaces, values, typed, location))
        self._hand_out(lambda: gym_values.leaf_values(space, "observation", observation), values)
        return values

    def _outcome(self, reward: Any, terminated: Any, truncated: Any) -> Arrays:
        outcome: Arrays = {}
        for key, value in (("reward", reward), ("terminated", terminated), ("truncated", truncated)):
            try:
                outcome[key] = gym_values.outcome(self.env, key, value)
            except Misfit as misfit:
                self.emit(events.SimulatorMisfit(misfit, self.location))
        self.emit(events.SimulatorReturned({}, outcome, set(), self.location))
        if "reward" in outcome and not np.isscalar(reward):
            self._hand_out(lambda: {"reward": gym_values.numbers(reward, "reward")}, {"reward": outcome["reward"]})
        return {key: array if key == "reward" else array.astype(bool) for key, array in outcome.items()}

    def _hand_out(self, read: Callable[[], Arrays], copies: Arrays) -> None:
        if self._handed_out:
            self._reread(*self._handed_out[-1])
        if len(self._handed_out) == _WINDOW:
            self._reread(*self._handed_out.popleft())
        self._handed_out.append((read, copies))

    def _reread(self, read: Callable[[], Arrays], copies: Arrays, are_actions: bool = False) -> None:
        self.emit(events.ArraysReread(are_actions, copies, _if_it_fits(read), self.guarded, self.location))


def _if_it_fits(read: Callable[[], Arrays]) -> Arrays:
    try:
        return read()
    except Misfit:
        return {}


def recorders_for(emit: Emit, branch: Branch, bare: bool) -> list[Recorder]:
    """One for each simulator of a branch that is in this process. ``bare``: the user gave just the Gymnasium env."""
    base, row = branch.base, branch.row
    if isinstance(base, (SerialEnv, ParallelEnv)):
        return []
    ours = type(base) is GymnasiumEnv
    if not ours and type(base) not in (GymEnv, GymWrapper):
        return [TorchRLRecorder(base, row)]
    env = base.gym_env if ours else wrapped_gym_env(base)
    if isinstance(env, list):
        return [GymRecorder(emit, member, (*row, index), guarded=True) for index, member in enumerate(env)]
    if not isinstance(env, VectorEnv):
        return [] if env is None else [GymRecorder(emit, env, row, guarded=ours and not bare)]
    members = env.unwrapped.envs if isinstance(env.unwrapped, SyncVectorEnv) else []
    direct = ours and env is env.unwrapped
    return [GymRecorder(emit, member, (*row, i) if direct else None, guarded=True) for i, member in enumerate(members)]
