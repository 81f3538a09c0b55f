"""Gymnasium's ``SyncVectorEnv``."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

from gymnasium import Env
from gymnasium.vector import AutoresetMode

from torchrl_devicekit.libs.common.attributes import Task
from torchrl_devicekit.libs.common.logged import add_log
from torchrl_devicekit.libs.common.protocol import Seeds
from torchrl_devicekit.libs.gymnasium.vector.driver import Driver, VectorStep
from torchrl_devicekit.state.simulators.episode_log import EpisodeLog


class SyncDriver(Driver):
    resets_chosen = casts_infos = True

    def step(self, actions: object) -> VectorStep:
        if self.mode != AutoresetMode.SAME_STEP:
            return self.env.step(actions)
        core = self.core
        envs, core.envs = core.envs, [_FinalCopy(env) for env in core.envs]
        try:
            return self.env.step(actions)
        finally:
            core.envs = envs

    def run_tasks(self, tasks: Sequence[Task]) -> list[Any]:
        return [task(env) for task, env in zip(tasks, self.core.envs, strict=True)]

    def start_logs(self) -> list[EpisodeLog]:
        self.core.envs = [add_log(env) for env in self.core.envs]
        return [env.log for env in self.core.envs]

    def _seed(self, seeds: Seeds) -> list[int | None]:
        return [seeds.get(index) for index in range(self.size)]


class _FinalCopy:
    """A sub-env that copies its last observation: if it reuses its array, the autoreset would overwrite that."""

    def __init__(self, env: Env) -> None:
        self._env = env

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)

    def step(self, action: object) -> tuple[Any, ...]:
        observation, reward, terminated, truncated, info = self._env.step(action)
        kept = copy.deepcopy(observation) if terminated or truncated else observation
        return kept, reward, terminated, truncated, info
