"""Fast paths for transforms."""

from torchrl_devicekit.engine.fast.transforms import (
    counters,
    dtypes,
    elementwise,
    joining,
    memory,
    normalizers,
    stock_casts,
)

__all__ = ["counters", "dtypes", "elementwise", "joining", "memory", "normalizers", "stock_casts"]
