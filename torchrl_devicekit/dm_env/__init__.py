"""Envs of DeepMind's ``dm_env`` API, dm_control's among them, under the keys of TorchRL's ``DMControlWrapper``."""

from torchrl_devicekit.dm_env.env import DmEnv, is_dm_env

__all__ = ["DmEnv", "is_dm_env"]
