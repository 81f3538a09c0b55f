"""Names the NaN behind a bad action. A Q-value policy that is given one marks no action, and the NaN is gone."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import torch

from torchrl_devicekit.core.keys import Key
from torchrl_devicekit.errors import DeviceKitError


def name_nan_inputs(error: DeviceKitError, inputs: Iterable[tuple[Key, object]]) -> None:
    """If ``error`` is about an action, add to its message the step's other inputs that hold a NaN."""
    if error.code != "bad-action":
        return
    keys = [repr(key) for key, value in inputs if key != error.key and _has_nan(value)]
    if keys:
        cause = f"There is a NaN in {', '.join(keys)}, which is the likely cause: correct what first gives it."
        error.args = (f"{error.args[0]} {cause}", *error.args[1:])


def _has_nan(value: object) -> bool:
    if isinstance(value, torch.Tensor):
        return value.is_floating_point() and bool(value.isnan().any())
    return isinstance(value, np.ndarray) and value.dtype.kind == "f" and bool(np.isnan(value).any())
