"""``GymArrayEnv``: one Gymnasium env as an :class:`ArrayEnv`."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from gymnasium import Env, Space

from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.libs.common.info import ParsedInfoKeys, make_info_entries
from torchrl_devicekit.libs.common.protocol import Options
from torchrl_devicekit.libs.common.schema import Values
from torchrl_devicekit.libs.gymnasium.schema import GymSchema, SpaceWatch, find_reward_shape

Reset = tuple[Any, Mapping[str, Any]]

OLD_API_FIX = (
    "Port it to Gymnasium's API, or wrap it with Shimmy: shimmy.GymV26CompatibilityV0(env=env) for gym 0.26, and "
    "shimmy.GymV21CompatibilityV0(env=env) if its step returns four values."
)


class GymArrayEnv:
    """Checks that ``env`` speaks Gymnasium's API, and names the parts of what it returns."""

    #: An env from an earlier release's pickle has none.
    _spaces: SpaceWatch | None = None

    def __init__(self, env: Env, categorical: bool, info_keys: ParsedInfoKeys) -> None:
        self.env = env
        try:
            env.observation_space, env.action_space  # noqa: B018
        except AttributeError as error:
            raise DeviceKitError(
                f"{error}. Expected observation_space and action_space: set both in __init__.", code="bad-space"
            ) from None
        # These two may reset the env, so the spaces are read after them.
        rewards = find_reward_shape(env, self._sample_reward)
        infos = make_info_entries(info_keys, lambda: self._reset_env(None, None)[1])
        self.schema = GymSchema(env.observation_space, env.action_space, infos, rewards, categorical)
        self._spaces = SpaceWatch(env)

    def reset(self, seed: int | None, options: Options) -> Values:
        result = self._reset_env(seed, options)
        if self._spaces is not None:
            self._spaces.check(self.env)
        return self.schema.split(*result)

    def step(self, actions: Sequence[Any]) -> Values:
        schema = self.schema
        result = self.env.step(schema.action_codec.join(actions))
        try:
            observation, reward, terminated, truncated, info = result
        except (TypeError, ValueError):
            expected = "(observation, reward, terminated, truncated, info)"
            raise _make_api_error(f"step returned {result!r:.60}, expected {expected}") from None
        values = schema.split(observation, info) if schema.infos else schema.observation_codec.split(observation)
        values["reward"], values["terminated"], values["truncated"] = reward, terminated, truncated
        return values

    def _sample_reward(self) -> object:
        self._reset_env(None, None)
        return self.env.step(*sample_actions(self.env.action_space, 1))[1]

    def _reset_env(self, seed: int | None, options: Options) -> Reset:
        env = self.env
        try:
            result = env.reset(seed=seed) if options is None else env.reset(seed=seed, options=copy.copy(options))
        except TypeError as error:
            if "reset() got an unexpected keyword argument 'seed'" not in str(error):
                raise
            raise _make_api_error("reset takes no seed, expected reset(seed, options)") from error
        if not isinstance(result, tuple) or len(result) != 2 or not isinstance(result[1], Mapping):
            raise _make_api_error(f"reset returned {result!r:.60}, expected (observation, info)")
        return result


def sample_actions(space: Space, count: int) -> list[Any]:
    """Return the same legal actions each time, without using up the space's own generator."""
    space = copy.deepcopy(space)
    space.seed(0)
    return [space.sample() for _ in range(count)]


def _make_api_error(problem: str) -> DeviceKitError:
    return DeviceKitError(f"The env's {problem}. {OLD_API_FIX}", code="gym-api")
