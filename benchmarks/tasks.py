"""What is collected: the envs, and the policy that every contender runs."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from typing import Any

import gymnasium
import mujoco
import numpy as np
import torch
from torch import nn

IMAGE = "Image-v0"
COSTLY = "Costly-v0"

mujoco.set_mju_user_warning(warnings.warn)
warnings.filterwarnings("ignore", "compiler attribute 'settotalmass'")  # Once for every HalfCheetah that is made.


class Image(gymnasium.Env[Any, Any]):
    """Frames of 84 by 84 by 3 bytes that cost next to nothing to make."""

    observation_space = gymnasium.spaces.Box(0, 255, (84, 84, 3), np.uint8)
    action_space = gymnasium.spaces.Box(-1, 1, (2,), np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.frame = self.np_random.integers(256, size=(84, 84, 3), dtype=np.uint8)
        return self.frame, {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.frame = self.frame + np.uint8(1)
        return self.frame, float(action[0]), False, False, {}


@dataclass(frozen=True)
class Task:
    """An env, how many of it step together, and the length of a batch."""

    name: str
    envs: int
    frames: int
    device: torch.device

    @property
    def steps(self) -> int:
        return self.frames // self.envs

    @property
    def normalised(self) -> bool:
        """Images stay bytes."""
        return self.name != IMAGE

    def make(self) -> gymnasium.Env[Any, Any]:
        if self.name == IMAGE:
            return gymnasium.wrappers.TimeLimit(Image(), 200)
        # Forty physics steps in place of five.
        return gymnasium.make("HalfCheetah-v5", frame_skip=40) if self.name == COSTLY else gymnasium.make(self.name)

    def network(self) -> nn.Module:
        """Two hidden layers of 64, with the same weights at each call."""
        torch.manual_seed(0)
        env: Any = self.make()
        first, inputs = ([], env.observation_space.shape[0]) if self.normalised else ([_Thumbnail()], 7 * 7 * 3)
        hidden = [nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh()]
        return nn.Sequential(*first, *hidden, nn.Linear(64, env.action_space.shape[0]), nn.Tanh()).to(self.device)


class _Thumbnail(nn.Module):
    def forward(self, image: torch.Tensor) -> torch.Tensor:
        return image[..., ::12, ::12, :].flatten(-3) / 255
