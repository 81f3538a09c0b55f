"""Where observations come from, and the simplest such source: plain Gymnasium envs in this process."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import gymnasium
import numpy as np

from torchrl_devicekit.dtypes import Array, Arrays
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.gym.leaves import as_array, fit
from torchrl_devicekit.gym.schema import Schema
from torchrl_devicekit.specs.spaces import Space

Env = gymnasium.Env[Any, Any]
Reset = tuple[Any, Mapping[str, Any]]


class Source(Protocol):
    """A numbered group of envs, each of which writes what it returns into its own row of ``rows``."""

    size: int
    observation_space: Space
    action_space: Space
    rows: Arrays

    def first_info(self) -> Mapping[str, Any]:
        """Reset every env, and return the info of the first. For use before :meth:`open`."""

    def open(self, schema: Schema) -> None:
        """Make ``rows``."""

    def reset(self, seeds: Mapping[int, int | None], options: Any, fresh: bool) -> None:
        """Reset the envs in ``seeds``. Unless ``fresh``, a reset that an env has just made by itself will do."""

    def step(self, indices: Sequence[int], actions: list[Array]) -> None:
        """Step these envs. ``actions`` holds what each action leaf has written for them, and is given away."""

    def render(self) -> Any:
        """What the envs draw."""

    def close(self) -> None:
        """Close the envs."""


class Serial:
    """Envs in this process. Gymnasium's SyncVectorEnv would cast their values before they could be checked."""

    def __init__(self, envs: Sequence[Env], first: int = 0) -> None:
        self.envs = list(envs)
        self.size = len(envs)
        self.observation_space, self.action_space = common_spaces(dict(enumerate(map(_spaces, envs), first)))
        if len({id(env.unwrapped) for env in envs}) < len(envs):
            raise DeviceKitError("The env function returned the same env twice, expected a new one at each call.")

    def first_info(self) -> Mapping[str, Any]:
        infos = [copy.copy(_reset(env, None, None)[1]) for env in self.envs]
        return infos[0]

    def open(self, schema: Schema) -> None:
        self.schema, self.rows = schema, schema.blank(self.size)

    def reset(self, seeds: Mapping[int, int | None], options: Any, fresh: bool) -> None:
        for index, seed in seeds.items():
            self.schema.store(self.rows, index, *_reset(self.envs[index], seed, options))

    def step(self, indices: Sequence[int], actions: list[Array]) -> None:
        envs, rows, store = self.envs, self.rows, self.schema.store
        rewards, terminated, truncated = rows["reward"], rows["terminated"], rows["truncated"]
        for index, action in zip(indices, self.schema.each_action(actions, len(indices)), strict=True):
            observation, rewards[index], terminated[index], truncated[index], info = checked(envs[index].step(action))
            store(rows, index, observation, info)

    def render(self) -> Any:
        return tuple(env.render() for env in self.envs)

    def close(self) -> None:
        for env in self.envs:
            env.close()


def checked(step: Any) -> tuple[Any, float, bool, bool, Mapping[str, Any]]:
    """What an env's ``step`` returned, with a float for a reward and bools for flags."""
    try:
        observation, reward, terminated, truncated, info = step
    except (TypeError, ValueError):
        raise DeviceKitError(
            f"The env's step returned {step!r:.60}, expected (observation, reward, terminated, truncated, info). "
            "Port it to Gymnasium's API."
        ) from None
    return (
        observation,
        reward if isinstance(reward, float) else number(reward, "reward"),
        terminated if type(terminated) is bool else bool(number(terminated, "terminated")),
        truncated if type(truncated) is bool else bool(number(truncated, "truncated")),
        info,
    )


def number(value: Any, key: str) -> float:
    """A reward or flag of any numeric type, as a float."""
    if isinstance(value, (float, int, np.bool_, np.floating, np.integer)):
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


def common_spaces(pairs: Mapping[int, tuple[Space, Space]]) -> tuple[Space, Space]:
    """The observation and action spaces that these envs must share."""
    (first, expected), *others = pairs.items()
    for index, pair in others:
        # By repr too: some custom spaces compare by identity.
        if pair != expected and repr(pair) != repr(expected):
            raise DeviceKitError(f"Env {index} has the spaces {pair}, expected those of env {first}: {expected}.")
    return expected
