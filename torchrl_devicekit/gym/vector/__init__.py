"""Gymnasium vector envs, driven so that no transition crosses a reset."""

from torchrl_devicekit.gym.vector.envpool import is_envpool
from torchrl_devicekit.gym.vector.source import Vector

__all__ = ["Vector", "is_envpool"]
