"""The old name of ``normalizer``."""

from torchrl_devicekit.transforms.normalizer import Normalizer as Normaliser

__all__ = ["Normaliser"]
