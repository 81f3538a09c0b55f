"""Gymnasium envs as TorchRL envs on the host."""

from torchrl_devicekit.gym.env import GymnasiumEnv

__all__ = ["GymnasiumEnv"]
