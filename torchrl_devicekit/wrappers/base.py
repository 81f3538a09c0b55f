"""What the wrappers share: each converts observations on their way out, and actions on their way in."""

from __future__ import annotations

from typing import Any, SupportsFloat

import gymnasium
from gymnasium import Env

from torchrl_devicekit.errors import DeviceKitError


class Converter(gymnasium.Wrapper, gymnasium.utils.RecordConstructorArgs):
    """A wrapper that passes each value through a method. ``arguments`` let ``env.spec`` build the wrapper again."""

    def __init__(self, env: Env, **arguments: object) -> None:
        if not isinstance(env, gymnasium.Env):
            raise DeviceKitError(
                f"{type(self).__name__} got a {type(env).__name__}, expected a gymnasium.Env. Wrap what gymnasium.make "
                "returns. For a vector env, wrap each sub-env, as make_vec(..., wrappers=[...]) does.",
                code="not-an-env",
            )
        gymnasium.utils.RecordConstructorArgs.__init__(self, **arguments)  # type: ignore[arg-type]
        gymnasium.Wrapper.__init__(self, env)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        return self._convert_observation(observation), info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(self._convert_action(action))
        return self._convert_observation(observation), self._convert_reward(reward), terminated, truncated, info

    def _convert_observation(self, observation: object) -> object:
        raise NotImplementedError

    def _convert_action(self, action: object) -> object:
        raise NotImplementedError

    def _convert_reward(self, reward: SupportsFloat) -> SupportsFloat:
        return reward
