"""Where observations come from, and the simplest such source: plain Gymnasium envs in this process."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import gymnasium
import numpy as np

from torchrl_devicekit.core.dtypes import Array, Arrays
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.libs.common.attributes import Reachable, Task
from torchrl_devicekit.libs.common.codecs import Leaf, as_array, fit
from torchrl_devicekit.libs.gymnasium.rewards import reward_shape
from torchrl_devicekit.libs.gymnasium.schema import REWARD_FIX, Schema
from torchrl_devicekit.specs.spaces import Space

Env = gymnasium.Env[Any, Any]
Reset = tuple[Any, Mapping[str, Any]]
#: What all envs of a batch share: the observation space, the action space and the shape of the reward.
Spaces = tuple[Space, Space, tuple[int, ...]]

OLD_API_FIX = (
    "Port it to Gymnasium's API, or wrap it with Shimmy: shimmy.GymV26CompatibilityV0(env=env) for gym 0.26, and "
    "shimmy.GymV21CompatibilityV0(env=env) if its step returns four values."
)


class Source(Protocol):
    """A numbered group of envs, each of which writes what it returns into its own row of ``rows``."""

    size: int
    observation_space: Space
    action_space: Space
    #: ``()`` for one number.
    reward_shape: tuple[int, ...]
    rows: Arrays

    @property
    def members(self) -> Reachable:
        """What reaches the attributes of each env."""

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


class OwnMembers(Reachable):
    """A source that reaches its envs by itself."""

    size: int

    @property
    def members(self) -> Reachable:
        return self

    def count_envs(self) -> int:
        return self.size


class Serial(OwnMembers):
    """Envs in this process. Gymnasium's SyncVectorEnv would cast their values before they could be checked.

    ``first`` is the number of the first in the whole batch. Copies come with ``spaces``, to spare them a trial step.
    """

    def __init__(self, envs: Sequence[Env], first: int = 0, spaces: Spaces | None = None) -> None:
        self.envs = list(envs)
        self.size = len(envs)
        self.spaces = spaces or common_spaces(dict(enumerate(map(_spaces, envs), first)))
        self.observation_space, self.action_space, self.reward_shape = self.spaces
        if len({id(env.unwrapped) for env in envs}) < len(envs):
            raise DeviceKitError("The env function returned the same env twice, expected a new one at each call.")

    def run_tasks(self, tasks: Sequence[Task]) -> list[Any]:
        return [task(env) for task, env in zip(tasks, self.envs, strict=True)]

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
        vector = self.schema.reward if self.reward_shape else None
        for index, action in zip(indices, self.schema.each_action(actions, len(indices)), strict=True):
            step = checked(envs[index].step(action), vector)
            observation, rewards[index], terminated[index], truncated[index], info = step
            store(rows, index, observation, info)

    def render(self) -> Any:
        return tuple(env.render() for env in self.envs)

    def close(self) -> None:
        for env in self.envs:
            env.close()


def checked(step: Any, vector: Leaf | None = None) -> tuple[Any, Any, bool, bool, Mapping[str, Any]]:
    """What an env's ``step`` returned, with bools for flags. The reward is a float, or as ``vector`` reads it."""
    try:
        observation, reward, terminated, truncated, info = step
    except (TypeError, ValueError):
        raise DeviceKitError(
            f"The env's step returned {step!r:.60}, expected (observation, reward, terminated, truncated, info). "
            f"{OLD_API_FIX}",
            code="gym-api",
        ) from None
    if vector is not None:
        reward = vector.read(reward)
    elif not isinstance(reward, float):
        reward = number(reward, "reward")
    return (
        observation,
        reward,
        terminated if type(terminated) is bool else bool(number(terminated, "terminated")),
        truncated if type(truncated) is bool else bool(number(truncated, "truncated")),
        info,
    )


def number(value: Any, key: str) -> float:
    """A reward or flag of any numeric type, as a float."""
    if isinstance(value, (float, int, np.bool_, np.floating, np.integer)):
        return float(value)
    array = fit(as_array(value, key), (), key, REWARD_FIX if key == "reward" else "Return one flag.")
    if array.dtype.kind in "biuf":
        return float(array)
    if array.dtype == object and hasattr(array.item(), "__float__"):
        return float(array.item())
    raise DeviceKitError(
        f"{key!r} holds {value!r:.60}, expected a number. Correct what the env's step returns.",
        code="bad-value",
        key=key,
    )


def trial_actions(space: Space, count: int) -> list[Any]:
    """The same legal actions each time, drawn without using up the space's own generator."""
    space = copy.deepcopy(space)
    space.seed(0)
    return [space.sample() for _ in range(count)]


def _reset(env: Env, seed: int | None, options: Any) -> Reset:
    try:
        result = env.reset(seed=seed) if options is None else env.reset(seed=seed, options=copy.copy(options))
    except TypeError as error:
        if "reset() got an unexpected keyword argument 'seed'" not in str(error):
            raise
        raise DeviceKitError(
            f"The env's reset takes no seed, expected reset(seed, options). {OLD_API_FIX}", code="gym-api"
        ) from error
    if not isinstance(result, tuple) or len(result) != 2 or not isinstance(result[1], Mapping):
        raise DeviceKitError(
            f"The env's reset returned {result!r:.60}, expected (observation, info). {OLD_API_FIX}", code="gym-api"
        )
    return result


def _spaces(env: Env) -> Spaces:
    def trial_reward() -> Any:
        _reset(env, None, None)
        return env.step(*trial_actions(actions, 1))[1]

    try:
        observations, actions = env.observation_space, env.action_space
    except AttributeError as error:
        raise DeviceKitError(
            f"{error}. Expected observation_space and action_space: set both in __init__.", code="bad-space"
        ) from None
    return observations, actions, reward_shape(_layers(env), trial_reward)


def _layers(env: Env) -> list[Env]:
    return [env, *_layers(env.env)] if isinstance(env, gymnasium.Wrapper) else [env]


def common_spaces(by_env: Mapping[int, Spaces]) -> Spaces:
    """The spaces that these envs must share."""
    (first, expected), *others = by_env.items()
    for index, found in others:
        # By repr too: some custom spaces compare by identity.
        if found != expected and repr(found) != repr(expected):
            raise DeviceKitError(
                f"Env {index} has the spaces {found}, expected those of env {first}: {expected}.", code="bad-space"
            )
    return expected
