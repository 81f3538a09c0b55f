"""Puts an :class:`EpisodeLog` around one env: an :class:`ArrayEnv`, or a Gymnasium env that others step."""

from __future__ import annotations

from functools import partial
from typing import Any

import gymnasium

from torchrl_devicekit.libs.common.layers import assign, list_inner_objects
from torchrl_devicekit.libs.common.protocol import ArrayEnv, Options
from torchrl_devicekit.libs.common.schema import Values
from torchrl_devicekit.state.simulators.episode_log import EpisodeLog


class LoggedArrayEnv(EpisodeLog):
    """An :class:`ArrayEnv` that takes the place of ``inner`` in a batch."""

    def __init__(self, inner: ArrayEnv) -> None:
        rewards = [codec.key for codec in inner.schema.rewards]
        super().__init__(list_inner_objects(inner.env), inner.step, partial(assign, inner.env), rewards)
        self._inner, self.env, self.schema = inner, inner.env, inner.schema

    def _reset_env(self, seed: int | None, options: Options) -> Values:
        return self._inner.reset(seed, options)

    def _take_observation(self, result: Values) -> object:
        # Entries of info are left out: one may hold the time.
        observed = [codec for codec in self.schema.outputs if codec.key not in self.schema.info_keys]
        return [codec.encode(result[codec.key]) for codec in observed]


class LoggedEnv(gymnasium.Wrapper):
    """For a ``SyncVectorEnv`` or a ``GymWrapper``. It changes nothing, and keeps the running episode in ``log``."""

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        self.log = _GymLog(env)

    @property
    def spec(self) -> Any:  # type: ignore[override]
        """The env's own, so that ``gymnasium.make(spec)`` does not look for this wrapper."""
        return self.env.spec

    def reset(self, *, seed: int | None = None, options: Options = None) -> Any:
        return self.log.reset(seed, options)

    def step(self, action: object) -> Any:
        return self.log.step(action)


def add_log(env: gymnasium.Env) -> LoggedEnv:
    """Return ``env`` in a :class:`LoggedEnv`, unless it is one."""
    return env if isinstance(env, LoggedEnv) else LoggedEnv(env)


class _GymLog(EpisodeLog):
    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(list_inner_objects(env), env.step, partial(assign, env), reward_keys=[1])
        self.env = env

    def _reset_env(self, seed: int | None, options: Options) -> Any:
        return self.env.reset(seed=seed, options=options)

    def _take_observation(self, result: Any) -> object:
        return result[0]
