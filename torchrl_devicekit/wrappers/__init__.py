"""Gymnasium wrappers with ``make_env``'s conversions, for programs that keep Gymnasium's API. They need no torch."""

from torchrl_devicekit.wrappers.float32 import Float32
from torchrl_devicekit.wrappers.pad_sequences import PadSequences

__all__ = ["Float32", "PadSequences"]
