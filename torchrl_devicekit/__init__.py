"""Correct, fast TorchRL environments for Apple MPS and CUDA."""

from torchrl_devicekit.errors import DeviceKitError

__all__ = ["DeviceKitError"]
