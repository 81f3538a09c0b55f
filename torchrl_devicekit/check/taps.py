"""Records of what a simulator really emitted and received, taken underneath all that TorchRL does to it."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium.vector import SyncVectorEnv, VectorEnv
from torchrl.envs import EnvBase, GymEnv, GymWrapper, ParallelEnv, SerialEnv

from torchrl_devicekit.check import spaces
from torchrl_devicekit.check.anatomy import Branch, held_gym_env, tensors
from torchrl_devicekit.check.journal import Journal
from torchrl_devicekit.check.locate import definition, gym_definition
from torchrl_devicekit.check.report import Severity
from torchrl_devicekit.check.shadow import shadowed
from torchrl_devicekit.dtypes import Arrays, Key, locate, to_array
from torchrl_devicekit.errors import SPACE_FIX
from torchrl_devicekit.gym import GymnasiumEnv
from torchrl_devicekit.specs.spaces import Space

# How many observations back a buffer may be reused and still be noticed.
_WINDOW = 32


@dataclass
class Transition:
    """Copies of one step's values. ``before`` is the observation that the action answered."""

    before: Arrays
    action: Arrays
    after: Arrays


class Tap:
    """The transitions of one simulator, whose data is at ``row`` of the batch; ``None`` if that is not known."""

    def __init__(self, row: tuple[int, ...] | None, location: str | None) -> None:
        self.row, self.location = row, location
        self.log: list[Transition] = []
        self.spaces: dict[Key, Space] = {}

    def attached(self) -> contextlib.AbstractContextManager[None]:
        """Record while the context lasts."""
        raise NotImplementedError


class TorchRLTap(Tap):
    """On a base env that is its own simulator."""

    def __init__(self, env: EnvBase, row: tuple[int, ...]) -> None:
        super().__init__(row, definition(env, ("_step",)))
        self.env = env

    def attached(self) -> contextlib.AbstractContextManager[None]:
        return shadowed(self.env, "_step", self._step)

    def _step(self, original: Callable[..., Any], tensordict: Any) -> Any:
        action = {key: array for key, array in snapshot(tensordict).items() if key in self.env.action_keys}
        result = original(tensordict)
        self.log.append(Transition({}, action, snapshot(result)))
        return result


class GymTap(Tap):
    """On a Gymnasium env, whose values it holds against their spaces. ``guarded``: what is above it copies them."""

    def __init__(self, journal: Journal, env: Any, row: tuple[int, ...] | None, guarded: bool) -> None:
        super().__init__(row, gym_definition(env))
        self.journal, self.env = journal, env
        self.sharing: Severity = "warning" if guarded else "error"
        self.spaces = spaces.env_leaves(env)
        self._latest: Arrays = {}
        self._handed_out: deque[tuple[Callable[[], Arrays], Arrays]] = deque()

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        with shadowed(self.env, "reset", self._reset), shadowed(self.env, "step", self._step):
            try:
                yield
            finally:
                while self._handed_out:
                    self._check_unchanged(*self._handed_out.popleft())

    def _reset(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if isinstance(result, tuple) and len(result) == 2:
            self._latest = self._observe(result[0], gym_definition(self.env, "reset"))
        return result

    def _step(self, original: Callable[..., Any], action: Any) -> Any:
        received = self._receive(action)
        result = original(action)
        self._check_action_kept(action, received)
        if isinstance(result, (tuple, list)) and len(result) == 5:
            before, self._latest = self._latest, self._observe(result[0], self.location)
            self.log.append(Transition(before, received, {**self._latest, **self._outcome(*result[1:4])}))
        return result

    def _receive(self, action: Any) -> Arrays:
        try:
            received = spaces.leaf_values(self.env.action_space, "action", action)
        except spaces.Misfit:
            return {}  # The env may take more than its space says; if it does not, it raises.
        for key, value in received.items():
            space = self.spaces[key]
            problem = spaces.outside(space, value) if value.shape == space.shape else None
            if problem:
                fix = "The wrapper or a transform misreads the action space. Build the env with make_env."
                self.journal.add("illegal-action", key, f"the simulator received {problem[0]}", problem[1], fix)
        return received

    def _check_action_kept(self, action: Any, received: Arrays) -> None:
        try:
            now = spaces.leaf_values(self.env.action_space, "action", action)
        except spaces.Misfit:
            now = {}
        for key, value in received.items():
            if change := difference(value, now.get(key)):
                self.journal.add(
                    "action-mutated",
                    key,
                    f"the env's step changed its argument: {change}",
                    "the action as the policy chose it, since the caller may store that very array",
                    "Work on a copy: write action = action * k or np.clip(action, ...), not *= or out=.",
                    severity=self.sharing,
                    location=self.location,
                )

    def _observe(self, observation: Any, location: str | None) -> Arrays:
        space = self.env.observation_space
        try:
            values = spaces.leaf_values(space, "observation", observation)
        except spaces.Misfit as misfit:
            self._report(misfit, location)
            return {}
        typed = spaces.typed_keys(space, "observation", observation)
        for key, value in values.items():
            spaces.check_observation(self.journal, key, self.spaces[key], value, key in typed, location)
        self._hand_out(lambda: spaces.leaf_values(space, "observation", observation), values)
        return values

    def _outcome(self, *values: Any) -> Arrays:
        outcome: Arrays = {}
        for key, value in zip(("reward", "terminated", "truncated"), values, strict=True):
            try:
                array = spaces.numbers(value, key)
                if array.size != 1:
                    raise spaces.Misfit("shape-mismatch", key, f"shape {array.shape}", "one number")
            except spaces.Misfit as misfit:
                self._report(misfit, self.location)
                continue
            spaces.check_finite(self.journal, key, array, self.location)
            outcome[key] = array if key == "reward" else array.astype(bool)
        if "reward" in outcome and not np.isscalar(values[0]):
            self._hand_out(lambda: {"reward": spaces.numbers(values[0], "reward")}, {"reward": outcome["reward"]})
        return outcome

    def _hand_out(self, read: Callable[[], Arrays], copies: Arrays) -> None:
        if self._handed_out:
            self._check_unchanged(*self._handed_out[-1])
        if len(self._handed_out) == _WINDOW:
            self._check_unchanged(*self._handed_out.popleft())
        self._handed_out.append((read, copies))

    def _check_unchanged(self, read: Callable[[], Arrays], copies: Arrays) -> None:
        try:
            now = read()
        except spaces.Misfit:
            now = {}
        for key, value in copies.items():
            if change := difference(value, now.get(key)):
                self.journal.add(
                    "reused-buffer",
                    key,
                    f"a value that the env had returned changed later: {change}",
                    "a new array at each step, since the caller may store it without a copy",
                    "Return a copy from reset and step, as in self.state.copy().",
                    severity=self.sharing,
                    location=self.location,
                )

    def _report(self, misfit: spaces.Misfit, location: str | None) -> None:
        self.journal.add(misfit.code, misfit.key, misfit.found, misfit.expected, SPACE_FIX, location=location)


def taps_for(journal: Journal, branch: Branch, bare: bool) -> list[Tap]:
    """A tap for each simulator of a branch that is in this process. ``bare``: the user gave just the Gymnasium env."""
    base, row = branch.base, branch.row
    if isinstance(base, (SerialEnv, ParallelEnv)):
        return []
    ours = type(base) is GymnasiumEnv
    if not ours and type(base) not in (GymEnv, GymWrapper):
        return [TorchRLTap(base, row)]
    env = base.gym_env if ours else held_gym_env(base)
    if isinstance(env, list):
        return [GymTap(journal, member, (*row, index), guarded=True) for index, member in enumerate(env)]
    if not isinstance(env, VectorEnv):
        return [] if env is None else [GymTap(journal, env, row, guarded=ours and not bare)]
    members = env.unwrapped.envs if isinstance(env.unwrapped, SyncVectorEnv) else []
    direct = ours and env is env.unwrapped
    return [GymTap(journal, member, (*row, i) if direct else None, guarded=True) for i, member in enumerate(members)]


def snapshot(tensordict: Any) -> Arrays:
    """A copy of a tensordict's tensors on the host."""
    return {key: to_array(value).copy() for key, value in tensors(tensordict).items()}


def difference(old: Any, new: Any) -> str | None:
    """How an array has changed, if it has."""
    if new is None or old.shape != new.shape:
        return "it is gone" if new is None else f"its shape {old.shape} became {new.shape}"
    changed = (old != new) & ((old == old) | (new == new))
    return f"{locate(old, changed)} became {new[changed].flat[0].item()}" if changed.any() else None
