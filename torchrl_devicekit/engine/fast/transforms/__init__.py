"""Fast paths for transforms."""

from torchrl_devicekit.engine.fast.transforms import counters, dtypes, elementwise, joining, memory, normalizers

__all__ = ["counters", "dtypes", "elementwise", "joining", "memory", "normalizers"]
