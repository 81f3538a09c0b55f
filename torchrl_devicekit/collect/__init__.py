"""Collectors whose batches go to the device in one transfer."""

from torchrl_devicekit.collect.factory import make_collector

__all__ = ["make_collector"]
