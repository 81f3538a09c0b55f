"""Test MPS and CUDA code on a machine that has neither.

Names load on first use: pytest imports this package for its plugin in every run, and must not pay for torch.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torchrl_devicekit.testing.device.lifecycle import is_present, simulate
    from torchrl_devicekit.testing.device.state import Counts, Hotspot, Simulation, active

__all__ = ["Counts", "Hotspot", "Simulation", "active", "is_present", "simulate"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "lifecycle" if name in ("simulate", "is_present") else "state"
    return getattr(importlib.import_module(f"{__name__}.device.{module}"), name)
