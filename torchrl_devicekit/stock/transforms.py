"""Two stock transforms that need help beside our env: ``DoubleToFloat`` and ``ActionDiscretizer``."""

from __future__ import annotations

import warnings

import torchrl.envs
from torchrl.envs import Compose, EnvBase, Transform

from torchrl_devicekit.compat import torchrl_compat
from torchrl_devicekit.engine.stages import derives_action
from torchrl_devicekit.transforms import DoubleToFloat


def accept_float32(transform: Transform) -> Transform:
    """Return ``transform`` with our ``DoubleToFloat`` in the place of each stock one that names its keys.

    The stock class refuses a key that is float32 already. Ours lets it pass, and neither has state.
    """
    if isinstance(transform, Compose):
        for index, part in enumerate(transform):
            if (replacement := accept_float32(part)) is not part:
                transform.transforms[index] = replacement
                replacement.set_container(transform)
    elif type(transform) is torchrl.envs.DoubleToFloat and any(keys := torchrl_compat.get_given_keys(transform)):
        return DoubleToFloat(*keys)
    return transform


def warn_of_lost_action(env: EnvBase, cause: str, fix: str) -> None:
    """Warn of an ``ActionDiscretizer`` with ``out_action_key``: TorchRL steps a copy, and keeps only its ``"next"``."""
    for transform in filter(derives_action, env.modules()):
        warnings.warn(
            f"{cause}, so the continuous action {transform.action_key!r} of ActionDiscretizer may be missing from the "
            f"data, or be zeros. {fix}",
            stacklevel=3,
        )
