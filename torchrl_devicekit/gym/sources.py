"""Where observations come from: plain Gymnasium envs, in this process or one in each worker."""

from __future__ import annotations

import copy
import functools
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import gymnasium

from torchrl_devicekit import pickling
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.gym.leaves import as_array, fit
from torchrl_devicekit.processes import Processes
from torchrl_devicekit.specs.spaces import Space

Env = gymnasium.Env[Any, Any]
Reset = tuple[Any, Mapping[str, Any]]
Step = tuple[Any, Any, Any, Any, Mapping[str, Any]]


class Source(Protocol):
    """A numbered group of envs. A result is valid until the next is taken: envs may share buffers."""

    size: int
    observation_space: Space
    action_space: Space

    def reset(self, seeds: Mapping[int, int | None], options: Any, fresh: bool) -> Iterator[tuple[int, Reset]]:
        """Reset the envs in ``seeds``. Unless ``fresh``, a reset that an env has just made by itself will do."""

    def step(self, actions: Mapping[int, Any]) -> Iterator[tuple[int, Step]]:
        """Step the envs in ``actions``."""

    def render(self) -> Any:
        """What the envs draw."""

    def close(self) -> None:
        """Close the envs."""


class Serial:
    """Envs in this process. Gymnasium's SyncVectorEnv would cast their values before they could be checked."""

    def __init__(self, envs: Sequence[Env]) -> None:
        self.envs = list(envs)
        self.size = len(envs)
        self.observation_space, self.action_space = _common_spaces([_spaces(env) for env in envs])
        if len({id(env.unwrapped) for env in envs}) < len(envs):
            raise DeviceKitError("The env function returned the same env twice, expected a new one at each call.")

    def reset(self, seeds: Mapping[int, int | None], options: Any, fresh: bool) -> Iterator[tuple[int, Reset]]:
        for index, seed in seeds.items():
            yield index, _reset(self.envs[index], seed, options)

    def step(self, actions: Mapping[int, Any]) -> Iterator[tuple[int, Step]]:
        for index, action in actions.items():
            yield index, self.envs[index].step(action)

    def render(self) -> Any:
        return tuple(env.render() for env in self.envs)

    def close(self) -> None:
        for env in self.envs:
            env.close()


class Parallel:
    """One env in each worker process. Their values come back untouched, so the data is :class:`Serial`'s."""

    def __init__(self, makers: Sequence[Callable[[], Env]], info_names: Sequence[str]) -> None:
        self.size, self.info_names = len(makers), list(info_names)
        self._workers = Processes([functools.partial(_Remote, make, self.info_names) for make in makers])
        try:
            self.observation_space, self.action_space = _common_spaces(self._workers.call_all("spaces"))
        except BaseException:
            self.close()
            raise

    def __reduce__(self) -> tuple[Any, ...]:
        return _respawn, (self._workers.call_all("dump"), self.info_names)

    def reset(self, seeds: Mapping[int, int | None], options: Any, fresh: bool) -> Iterator[tuple[int, Reset]]:
        return iter(self._workers.call("reset", {index: (seed, options) for index, seed in seeds.items()}).items())

    def step(self, actions: Mapping[int, Any]) -> Iterator[tuple[int, Step]]:
        return iter(self._workers.call("step", {index: (action,) for index, action in actions.items()}).items())

    def render(self) -> Any:
        return tuple(self._workers.call_all("render"))

    def close(self) -> None:
        self._workers.close()


class _Remote:
    """A worker's env. Only the wanted part of ``info`` is sent: the rest may be large or unpicklable."""

    def __init__(self, make: Callable[[], Env], info_names: Sequence[str]) -> None:
        self.env, self.info_names = make(), info_names
        self.render, self.close = self.env.render, self.env.close

    def spaces(self) -> tuple[Space, Space]:
        return _spaces(self.env)

    def dump(self) -> bytes:
        return pickling.dumps(self.env)

    def reset(self, seed: int | None, options: Any) -> tuple[Any, ...]:
        return self._trim(_reset(self.env, seed, options))

    def step(self, action: Any) -> tuple[Any, ...]:
        return self._trim(self.env.step(action))

    def _trim(self, result: tuple[Any, ...]) -> tuple[Any, ...]:
        info = result[-1] if isinstance(result[-1], Mapping) else {}
        return *result[:-1], {name: info[name] for name in self.info_names if name in info}


class FrameSkip(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Repeats each action and sums the rewards, stopping where the episode ends."""

    def __init__(self, env: Env, repeats: int) -> None:
        super().__init__(env)
        self.repeats = repeats

    def step(self, action: Any) -> tuple[Any, float, Any, Any, dict[str, Any]]:
        total = 0.0
        for _ in range(self.repeats):
            observation, reward, terminated, truncated, info = self.env.step(copy.deepcopy(action))
            total += number(reward, "reward")
            if number(terminated, "terminated") or number(truncated, "truncated"):
                break
        return observation, total, terminated, truncated, info


def number(value: Any, key: str) -> float:
    """A reward or flag of any numeric type, as a float."""
    if isinstance(value, (float, int)):
        return float(value)
    array = fit(as_array(value, key), (), key, "Return one number, and put the others in info.")
    if array.dtype.kind in "biuf":
        return float(array)
    if array.dtype == object and hasattr(array.item(), "__float__"):
        return float(array.item())
    raise DeviceKitError(f"{key!r} holds {value!r:.60}, expected a number. Correct what the env's step returns.")


def _reset(env: Env, seed: int | None, options: Any) -> Reset:
    result = env.reset(seed=seed) if options is None else env.reset(seed=seed, options=copy.copy(options))
    if not isinstance(result, tuple) or len(result) != 2 or not isinstance(result[1], Mapping):
        raise DeviceKitError(f"The env's reset returned {result!r:.60}, expected (observation, info) as in Gymnasium.")
    return result


def _spaces(env: Env) -> tuple[Space, Space]:
    try:
        return env.observation_space, env.action_space
    except AttributeError as error:
        raise DeviceKitError(f"{error}. Expected observation_space and action_space: set both in __init__.") from None


def _common_spaces(pairs: Sequence[tuple[Space, Space]]) -> tuple[Space, Space]:
    for index, pair in enumerate(pairs[1:], 1):
        # By repr too: some custom spaces compare by identity.
        if pair != pairs[0] and repr(pair) != repr(pairs[0]):
            raise DeviceKitError(f"Env {index} has the spaces {pair}, expected those of env 0: {pairs[0]}.")
    return pairs[0]


def _respawn(dumps: Sequence[bytes], info_names: Sequence[str]) -> Parallel:
    return Parallel([functools.partial(pickle.loads, dump) for dump in dumps], info_names)
