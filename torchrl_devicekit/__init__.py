"""Correct, fast TorchRL environments for Apple MPS and CUDA."""

import importlib
from typing import TYPE_CHECKING, Any

from torchrl_devicekit.compat.old_names import register_old_modules
from torchrl_devicekit.errors import DeviceKitError

if TYPE_CHECKING:
    from torchrl_devicekit import checkpoint as checkpoint
    from torchrl_devicekit import testing as testing
    from torchrl_devicekit import wrappers as wrappers
    from torchrl_devicekit.check import Report, check_env
    from torchrl_devicekit.collect import make_collector
    from torchrl_devicekit.core.devices import detect_device, supported_dtypes
    from torchrl_devicekit.core.offline import to_device
    from torchrl_devicekit.env import DeviceEnv
    from torchrl_devicekit.factory import make_env
    from torchrl_devicekit.libs.gymnasium.env import GymnasiumEnv
    from torchrl_devicekit.specs import safe_spec, spec_from_space
    from torchrl_devicekit.training.evaluation import evaluate
    from torchrl_devicekit.training.update import Update
    from torchrl_devicekit.transforms import (
        DeviceCast,
        DoubleToFloat,
        FloatAction,
        NormalizeObservation,
        NormalizeReward,
    )

__version__ = "0.3.0"
__all__ = [
    "DeviceCast",
    "DeviceEnv",
    "DeviceKitError",
    "DoubleToFloat",
    "FloatAction",
    "GymnasiumEnv",
    "NormalizeObservation",
    "NormalizeReward",
    "Report",
    "Update",
    "check_env",
    "detect_device",
    "evaluate",
    "make_collector",
    "make_env",
    "safe_spec",
    "spec_from_space",
    "supported_dtypes",
    "to_device",
]

# Imported on first use: pytest loads this package for its plugin in every run, and torch takes seconds.
_HOMES = {
    "check": ("Report", "check_env"),
    "collect": ("make_collector",),
    "core.devices": ("detect_device", "supported_dtypes"),
    "env": ("DeviceEnv",),
    "factory": ("make_env",),
    "libs.gymnasium.env": ("GymnasiumEnv",),
    "core.offline": ("to_device",),
    "specs": ("safe_spec", "spec_from_space"),
    "training.evaluation": ("evaluate",),
    "training.update": ("Update",),
    "transforms": ("DeviceCast", "DoubleToFloat", "FloatAction", "NormalizeObservation", "NormalizeReward"),
}
_SUBMODULES = ("checkpoint", "testing", "wrappers")

register_old_modules()


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"{__name__}.{name}")
    for module, names in _HOMES.items():
        if name in names:
            globals()[name] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
            return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, *_SUBMODULES})
