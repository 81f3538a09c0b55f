"""The env that ``make_env`` returns."""

from torchrl_devicekit.env.device_env import DeviceEnv

__all__ = ["DeviceEnv"]
