"""VMAS envs, on whichever device they were built for."""

from torchrl_devicekit.vmas.env import VmasEnv, is_vmas, is_vmas_wrapper

__all__ = ["VmasEnv", "is_vmas", "is_vmas_wrapper"]
