"""The env that ``make_env`` returns."""

import torchrl_devicekit.engine.fast  # noqa: F401  (registers the fast paths)
from torchrl_devicekit.env.device_env import DeviceEnv

__all__ = ["DeviceEnv"]
