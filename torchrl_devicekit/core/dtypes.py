"""Torch's dtypes: which ones are downcast, and how tensors become arrays. ``arrays`` has the conversions themselves."""

from __future__ import annotations

import numpy as np
import torch

from torchrl_devicekit.core.arrays import FLOAT32, SIGNED_NAMES, Array, convert
from torchrl_devicekit.core.keys import Key

#: Few torch ops take these dtypes on any device, so they travel as signed integers.
SIGNED = {getattr(torch, unsigned): getattr(torch, signed) for unsigned, signed in SIGNED_NAMES.items()}
#: What some accelerator cannot hold or compute with.
DOWNCAST = {torch.float64: torch.float32, torch.complex128: torch.complex64, **SIGNED}
#: What a learner is given.
PORTABLE = {**DOWNCAST, torch.float16: torch.float32, torch.bfloat16: torch.float32}

_NAMES = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 float32 float64 complex64 complex128"
_TO_TORCH: dict[np.dtype, torch.dtype] = {np.dtype(name): getattr(torch, name) for name in _NAMES.split()}
_TO_NUMPY = {value: key for key, value in _TO_TORCH.items()}


def to_torch_dtype(dtype: np.dtype) -> torch.dtype | None:
    """Return the torch dtype for a NumPy one of any byte order; ``None`` if it is not a number."""
    return torch.float64 if dtype.kind == "f" and dtype.itemsize > 8 else _TO_TORCH.get(dtype.newbyteorder("="))


def to_numpy_dtype(dtype: torch.dtype) -> np.dtype:
    """Return the NumPy dtype that holds every value of a torch one."""
    return _TO_NUMPY.get(dtype, FLOAT32)


def to_array(tensor: torch.Tensor) -> Array:
    """Return a tensor's values, sharing its memory where it is on the host."""
    if not tensor.is_cpu:
        tensor = make_downloadable(tensor.detach()).cpu()
    return (tensor if tensor.dtype in _TO_NUMPY else tensor.float()).numpy(force=True)


def to_env_flags(mask: torch.Tensor, rows: int) -> Array:
    """Return a ``_reset`` or ``_step`` mask as one flag for each env."""
    return np.asarray(to_array(mask).reshape(rows, -1).any(-1))


def make_downloadable(tensor: torch.Tensor) -> torch.Tensor:
    """Return ``tensor`` without offset or gaps: copies from MPS through such views have come out wrong."""
    if tensor.storage_offset() or not tensor.is_contiguous():
        return tensor.clone(memory_format=torch.contiguous_format)
    return tensor


def convert_tensor(tensor: torch.Tensor, dtype: torch.dtype, key: Key) -> torch.Tensor:
    """Convert a tensor by the rules of :func:`convert`, keeping its device and its gradient."""
    if tensor.dtype == dtype:
        return tensor
    if tensor.is_cpu and not tensor.requires_grad and dtype in _TO_NUMPY:
        return torch.from_numpy(convert(to_array(tensor), to_numpy_dtype(dtype), key))
    result = tensor.to(dtype)
    if dtype.itemsize <= tensor.dtype.itemsize and (not dtype.is_floating_point or result.isinf().any()):
        convert(to_array(tensor), to_numpy_dtype(dtype), key)
    return result
