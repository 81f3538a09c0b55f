"""Gymnasium envs as TorchRL envs on the host."""

from torchrl_devicekit.libs.gymnasium.env import GymnasiumEnv

__all__ = ["GymnasiumEnv"]
