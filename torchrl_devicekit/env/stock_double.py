"""TorchRL's ``DoubleToFloat`` after our cast, where a ported chain of transforms still has it."""

from __future__ import annotations

import torchrl.envs
from torchrl.envs import Compose, Transform

from torchrl_devicekit.compat import torchrl_compat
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
