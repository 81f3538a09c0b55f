"""Fast paths for transforms."""

from torchrl_devicekit.engine.fast.transforms import own, stateful, stateless  # noqa: F401
