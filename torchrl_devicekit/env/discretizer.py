"""Warns where TorchRL drops the continuous action that an ``ActionDiscretizer`` with ``out_action_key`` works out."""

from __future__ import annotations

import warnings

from torchrl.envs import EnvBase

from torchrl_devicekit.engine.stages import derives_action


def warn_of_lost_action(env: EnvBase, cause: str, fix: str) -> None:
    """Warn if ``env`` has such a transform. TorchRL steps a copy of the data, and keeps only its ``"next"``."""
    for transform in filter(derives_action, env.modules()):
        warnings.warn(
            f"{cause}, so the continuous action {transform.action_key!r} of ActionDiscretizer may be missing from the "
            f"data, or be zeros. {fix}",
            stacklevel=3,
        )
