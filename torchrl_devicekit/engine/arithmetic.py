"""Arithmetic for a policy's fast paths: NumPy's on the host, where it is much faster, and torch's elsewhere.

Random numbers come from torch's generator either way, by the calls that TorchRL's own code comes down to.
"""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np
import torch
from torchrl.data import BoundedContinuous, Categorical, OneHot, TensorSpec

from torchrl_devicekit.core.arrays import FLOAT32, Array, Shape
from torchrl_devicekit.core.devices import HOST
from torchrl_devicekit.core.dtypes import to_numpy_dtype
from torchrl_devicekit.core.flat import as_tensor, as_value
from torchrl_devicekit.engine.placement import Placement

#: An array on the host, and a tensor on a device. A formula's operands are all of one of these kinds. The union
#: ``Value`` cannot say that, and the type checker would then refuse their arithmetic.
Operand: TypeAlias = Any

_BELOW_ONE = np.nextafter(np.float32(1), np.float32(0))


class Arithmetic:
    """Operations on the values of one placement. ``xp`` is NumPy on the host, and torch on a device."""

    def __init__(self, placement: Placement) -> None:
        self.placement, self.on_host = placement, placement.on_host
        self.device = HOST if placement.on_host else placement.device
        self.xp: ModuleType = np if placement.on_host else torch
        self.kind: type[Operand] = np.ndarray if placement.on_host else torch.Tensor
        self.float32: np.dtype | torch.dtype = FLOAT32 if placement.on_host else torch.float32
        self.boolean: np.dtype | torch.dtype = np.dtype(bool) if placement.on_host else torch.bool
        self._scratch: dict[tuple[Shape, torch.dtype], tuple[torch.Tensor, Array]] = {}

    @classmethod
    def of(cls, placement: Placement) -> Arithmetic | None:
        """Return ``None`` where torch would record gradients or change the precision, which NumPy cannot do."""
        autocast = torch.is_autocast_enabled((placement.device or HOST).type)
        plain = not torch.is_grad_enabled() and not autocast and torch.get_default_dtype() is torch.float32
        return cls(placement) if plain else None

    def constant(self, value: Any) -> Operand:
        """Return a view of a module's float32 tensor, or a number as a value. Anything else gives ``None``."""
        if type(value) in (int, float):
            return np.array(value, FLOAT32) if self.on_host else torch.full((), value, device=self.device)
        if type(value) not in (torch.Tensor, torch.nn.Parameter) or value.dtype is not torch.float32:
            return None
        if self.on_host:
            return value.numpy(force=True) if value.is_cpu and value.layout is torch.strided else None
        return value if value.device == self.device else None

    def cast(self, value: Operand, dtype: torch.dtype) -> Operand:
        """Convert ``value`` to ``dtype``."""
        return np.asarray(value, to_numpy_dtype(dtype)) if self.on_host else value.to(dtype)

    def clip(self, value: Operand, low: Operand, high: Operand) -> Operand:
        """Clip ``value``, and keep its NaNs."""
        return np.minimum(np.maximum(value, low), high) if self.on_host else torch.clamp(value, low, high)

    def exact_tanh(self, value: Operand) -> Operand:
        """Return a correctly rounded tanh. Near 1, NumPy's last bit makes a large error in a log-probability."""
        return np.tanh(value, dtype=np.float64).astype(FLOAT32) if self.on_host else value.tanh()

    def sigmoid(self, value: Operand) -> Operand:
        """Return the logistic function, by a formula that cannot overflow."""
        return 0.5 * np.tanh(0.5 * value) + 0.5 if self.on_host else value.sigmoid()

    def pick(self, values: Operand, index: Operand) -> Operand:
        """Gather the element at ``index`` along the last dimension, which keeps the size 1."""
        if not self.on_host:
            return values.gather(-1, index.unsqueeze(-1))
        return values[int(index), None].copy() if values.ndim == 1 else np.take_along_axis(values, index[..., None], -1)

    def one_hot(self, index: Operand, size: int, dtype: torch.dtype = torch.int64) -> Operand:
        """Encode ``index`` in a new last dimension of ``size``."""
        if self.on_host and not index.ndim:
            result = np.zeros(size, to_numpy_dtype(dtype))
            result[index] = 1
            return result
        choices = np.arange(size) if self.on_host else torch.arange(size, device=self.device)
        return self.cast(index[..., None] == choices, dtype)

    def draw(self, method: str, shape: Shape, *arguments: int, dtype: torch.dtype = torch.float32) -> Operand:
        """Draw with a tensor's in-place ``method``, such as ``"normal_"``. The next draw may overwrite the result."""
        if not self.on_host:
            return getattr(torch.empty(shape, dtype=dtype, device=self.device), method)(*arguments)
        scratch = self._scratch.get((shape, dtype))
        if scratch is None:
            tensor = torch.empty(shape, dtype=dtype, device=HOST)
            scratch = self._scratch[shape, dtype] = tensor, tensor.numpy()
        getattr(scratch[0], method)(*arguments)
        return scratch[1]

    def bounds(self, spec: TensorSpec) -> tuple[Operand, Operand] | None:
        """Return the bounds of a stock float32 ``Bounded`` spec, or ``None`` for any other."""
        if type(spec) is not BoundedContinuous:
            return None
        low, high = self.constant(spec.space.low), self.constant(spec.space.high)
        return None if low is None or high is None else (low, high)

    def sampler(self, spec: TensorSpec, batch: Shape = ()) -> Callable[[], Operand]:
        """Return a function that does ``spec.rand(batch)``."""
        shape = (*batch, *spec.shape)

        def stock() -> Operand:
            return as_value(spec.rand(torch.Size(batch)))

        if not self.on_host or spec.device != HOST or -1 in shape or not (shape or type(spec) is Categorical):
            return stock
        if bounds := self.bounds(spec):
            low, high = bounds
            span = high - low
            if (_BELOW_ONE * span + low <= high).all():  # Then rounding cannot pass a bound.
                return lambda: self.draw("uniform_", shape) * span + low
            return lambda: self.clip(self.draw("uniform_", shape) * span + low, low, high)
        if type(spec) not in (OneHot, Categorical) or (size := int(spec.space.n)) < 1:
            return stock

        def unmasked() -> Operand:
            if type(spec) is OneHot:
                return self.one_hot(self.draw("random_", shape[:-1], 0, size, dtype=torch.int64), size, spec.dtype)
            return self.draw("random_", shape, 0, size, dtype=spec.dtype).copy()

        return lambda: unmasked() if spec.mask is None else stock()

    def projector(self, spec: TensorSpec) -> Callable[[Operand], Operand]:
        """Return a function that does ``spec.project``, without that method's wait for the device."""
        bounds, shape = self.bounds(spec), tuple(spec.shape)

        def project(value: Operand) -> Operand:
            if bounds and shape and self.is_float32(value) and value.shape[-len(shape) :] == shape:
                return self.clip(value, *bounds)
            return as_value(spec.project(as_tensor(value)))

        return project

    def is_mask(self, value: Operand) -> bool:
        """Whether ``value`` is a bool value."""
        return type(value) is self.kind and value.dtype == self.boolean

    def is_float32(self, value: Operand) -> bool:
        """Whether ``value`` is a float32 value with a last dimension."""
        return type(value) is self.kind and value.dtype == self.float32 and value.ndim > 0
