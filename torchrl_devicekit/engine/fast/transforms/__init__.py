"""Fast paths for transforms."""

from torchrl_devicekit.engine.fast.transforms import own, stateful, stateless

__all__ = ["own", "stateful", "stateless"]
