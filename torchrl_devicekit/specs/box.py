"""Box specs whose ``rand()`` is finite and varied whatever their bounds."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torchrl.data import Bounded, BoundedContinuous, TensorSpec, Unbounded
from torchrl.data.tensor_specs import BoundedDiscrete

from torchrl_devicekit.core.arrays import FLOAT32_MAX, Array
from torchrl_devicekit.core.devices import HOST, DeviceLike
from torchrl_devicekit.core.dtypes import to_array

#: Pickles name this class of an earlier release, which mended a ``rand()`` that TorchRL now gets right.
IntegerBounded = BoundedDiscrete


class _KeepClass(type(Bounded)):  # type: ignore[misc]
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        # Bounded's metaclass turns every instance into one of TorchRL's own two subclasses.
        return type.__call__(cls, *args, **kwargs)


class OpenBounded(BoundedContinuous, metaclass=_KeepClass):
    """A ``Bounded`` with some infinite or very distant bounds, for which the stock ``rand()`` gives NaN or inf.

    It samples as Gymnasium does: uniform between two bounds, exponential from one, normal with none.
    """

    def rand(self, shape: Sequence[int] | None = None) -> torch.Tensor:
        low, high = self.space.low, self.space.high
        uniform = torch.rand((*(shape or ()), *low.shape), dtype=self.dtype, device=self.device)
        normal = torch.randn_like(uniform)
        tail = -torch.log1p(-uniform)
        has_low, has_high = low.isfinite(), high.isfinite()
        one_sided = torch.where(has_low, low + tail, torch.where(has_high, high - tail, normal))
        value = torch.where(has_low & has_high, low * (1 - uniform) + high * uniform, one_sided)
        return torch.minimum(torch.maximum(value, low), high)

    def to(self, dest: torch.dtype | DeviceLike) -> TensorSpec:
        moved = super().to(dest)
        if moved is self or not moved.dtype.is_floating_point:
            return moved
        return OpenBounded(moved.space.low, moved.space.high, moved.shape, moved.device, moved.dtype)


def make_box_spec(low: Array, high: Array, shape: Sequence[int], dtype: torch.dtype) -> TensorSpec:
    """The host spec for these bounds, which ``dtype`` must be able to hold."""
    kind = Bounded
    if dtype.is_floating_point:
        # Envs write the largest float to mean "no bound".
        low, high = (np.asarray(bound, dtype=np.float64) for bound in (low, high))
        low = np.where(np.isin(low, (-FLOAT32_MAX, np.finfo(np.float64).min)), -np.inf, low)
        high = np.where(np.isin(high, (FLOAT32_MAX, np.finfo(np.float64).max)), np.inf, high)
        if np.isneginf(low).all() and np.isposinf(high).all():
            return Unbounded(torch.Size(shape), device=HOST, dtype=dtype)
        if not (high / 2 - low / 2 <= torch.finfo(dtype).max / 2).all():
            kind = OpenBounded
    low_tensor, high_tensor = (torch.from_numpy(np.array(bound)).to(dtype) for bound in (low, high))
    return kind(low_tensor, high_tensor, shape=torch.Size(shape), device=HOST, dtype=dtype)


def read_bounds(spec: TensorSpec) -> tuple[Array, Array]:
    """The bounds of a ``Bounded`` or ``Unbounded`` spec, on the host."""
    low, high = to_array(spec.space.low), to_array(spec.space.high)
    if isinstance(spec, Unbounded) and spec.dtype.is_floating_point:
        return np.full_like(low, -np.inf), np.full_like(high, np.inf)
    return low, high


def is_box(spec: TensorSpec) -> bool:
    """Whether ``spec`` describes numbers, as opposed to categories, text or a group of specs."""
    return isinstance(spec, (Bounded, Unbounded))
