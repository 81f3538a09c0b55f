"""``Batch``: recorded steps on their way to becoming one tensordict."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import torch
from tensordict import TensorDictBase

from torchrl_devicekit.core.devices import HOST
from torchrl_devicekit.core.flat import Flat, Groups, Value, as_tensor, nest
from torchrl_devicekit.core.keys import Key
from torchrl_devicekit.core.transfer import move, move_tensordict
from torchrl_devicekit.engine.placement import WHOLE


class Batch:
    """Holds a column for each key, on the host or the device, with time after the env's batch dimensions.

    Steps that cannot be taken apart by key, such as a lazy stack, are one tensordict under the key ``WHOLE``.
    """

    def __init__(self, columns: Flat, shape: torch.Size, groups: Groups | None = None) -> None:
        self.columns, self.shape, self._groups = columns, shape, groups

    @classmethod
    def whole(cls, tensordict: TensorDictBase) -> Batch:
        """Return a batch of steps that are stacked already."""
        return cls({WHOLE: tensordict.clear_device_()}, tensordict.shape)

    def get(self, key: Key) -> Value | None:
        """The column, or ``None``."""
        return self.columns.get(WHOLE, self.columns).get(key, None)

    def set(self, key: Key, column: Value) -> None:
        """Add or replace a column."""
        if WHOLE in self.columns:
            self.columns[WHOLE].set(key, as_tensor(column))
        else:
            self.columns[key] = column

    def drop(self, keys: Iterable[Key]) -> None:
        """Remove these columns, if they are there."""
        for key in keys:
            self.columns.get(WHOLE, self.columns).pop(key, None)

    def on(self, device: torch.device | None) -> TensorDictBase:
        """Return the batch as a tensordict on ``device``. Without one, each entry stays where it is."""
        if WHOLE in self.columns:
            whole = self.columns[WHOLE]
            return (whole if device is None else move_tensordict(whole, device)).refine_names(..., "time")
        values, away = {}, {}
        for key, value in self.columns.items():
            values[key] = tensor = torch.from_numpy(value) if type(value) is np.ndarray else value
            if device is not None and (tensor is value or device != HOST):
                if isinstance(tensor, torch.Tensor):
                    away[key] = tensor
                else:
                    values[key] = move_tensordict(value, device)
        if device is not None and away:
            values.update(move(away, device))
        return nest(values, self.shape, device, self._groups, time=len(self.shape) - 1)
