"""An :class:`EpisodeLog` for a Gymnasium env that others step: a ``SyncVectorEnv``, or a stock ``GymWrapper``."""

from __future__ import annotations

from typing import Any

import gymnasium
from gymnasium import Env

from torchrl_devicekit.libs.common.episode_log import EpisodeLog
from torchrl_devicekit.libs.common.protocol import Options


class LoggedEnv(gymnasium.Wrapper):
    """Changes nothing, and keeps the running episode in ``log``."""

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        self.log = _GymLog(env, env.step)

    @property
    def spec(self) -> Any:  # type: ignore[override]
        """The env's own, so that ``gymnasium.make(spec)`` does not look for this wrapper."""
        return self.env.spec

    def reset(self, *, seed: int | None = None, options: Options = None) -> Any:
        return self.log.reset(seed, options)

    def step(self, action: object) -> Any:
        return self.log.step(action)


def add_log(env: Env) -> LoggedEnv:
    """Return ``env`` in a :class:`LoggedEnv`, unless it is one."""
    return env if isinstance(env, LoggedEnv) else LoggedEnv(env)


class _GymLog(EpisodeLog):
    def _reset_env(self, seed: int | None, options: Options) -> Any:
        return self.env.reset(seed=seed, options=options)

    def _take_observation(self, result: Any) -> object:
        return result[0]
