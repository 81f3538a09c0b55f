"""Gymnasium vector envs, driven so that no transition crosses a reset."""

from torchrl_devicekit.libs.gymnasium.vector.envpool import is_envpool
from torchrl_devicekit.libs.gymnasium.vector.source import Vector

__all__ = ["Vector", "is_envpool"]
