"""The Gymnasium wrappers behind ``GymnasiumEnv``'s arguments."""

from __future__ import annotations

import copy
from typing import Any

import gymnasium

from torchrl_devicekit.gym.sources import Env, number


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
