"""Collectors whose batches cross to the device once."""

from torchrl_devicekit.collect.factory import make_collector

__all__ = ["make_collector"]
