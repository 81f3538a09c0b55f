"""``Batch``: recorded steps on their way to becoming one tensordict."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from torchrl_devicekit.core.devices import HOST
from torchrl_devicekit.core.flat import Flat, Groups, as_tensor, nest
from torchrl_devicekit.core.keys import Key
from torchrl_devicekit.core.transfer import move, move_tensordict
from torchrl_devicekit.engine.placement import WHOLE


class Batch:
    """A column for each key, on either side, with time after the env's dimensions; or a tensordict that is whole."""

    def __init__(self, columns: Flat, shape: torch.Size, groups: Groups | None = None) -> None:
        self.columns, self.shape, self._groups = columns, shape, groups

    @classmethod
    def whole(cls, tensordict: TensorDictBase) -> Batch:
        """Steps that are stacked already."""
        return cls({WHOLE: tensordict.clear_device_()}, tensordict.shape)

    def get(self, key: Key) -> Any:
        """The column, or ``None``."""
        return self.columns.get(WHOLE, self.columns).get(key, None)

    def set(self, key: Key, column: Any) -> None:
        """Add or replace a column."""
        if WHOLE in self.columns:
            self.columns[WHOLE].set(key, as_tensor(column))
        else:
            self.columns[key] = column

    def drop(self, keys: Iterable[Key]) -> None:
        """Remove those of these columns that it has."""
        for key in keys:
            self.columns.get(WHOLE, self.columns).pop(key, None)

    def on(self, device: torch.device | None) -> TensorDictBase:
        """The tensordict. Without a ``device`` each entry stays where it is."""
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
