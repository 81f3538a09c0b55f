"""Gymnasium envs as TorchRL envs on the host."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torchrl_devicekit.libs.gymnasium.env import GymnasiumEnv

__all__ = ["GymnasiumEnv"]


def __getattr__(name: str) -> type:
    """Import the TorchRL env at its first use: a child process needs this folder, but not torch."""
    if name != "GymnasiumEnv":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from torchrl_devicekit.libs.gymnasium.env import GymnasiumEnv

    return GymnasiumEnv
