"""A checksum of nested state, to tell whether it has changed."""

from __future__ import annotations

import zlib
from collections.abc import Mapping

import torch
from tensordict import TensorDictBase
from torch import nn

from torchrl_devicekit.core.devices import HOST


def compute_checksum(value: object, start: int = 0) -> int:
    """Return a checksum of tensors and plain values in nested containers, which is the same on every device."""
    if isinstance(value, torch.Tensor) and not nn.parameter.is_lazy(value) and not value.is_meta:
        # Copied, since a single element counts as contiguous whatever its stride, and then has no view as bytes.
        flat = value.detach().to(HOST).to_dense().reshape(-1).clone(memory_format=torch.contiguous_format)
        content = flat.view(torch.uint8).numpy()
        return zlib.crc32(content.tobytes(), compute_checksum(f"{value.dtype}{tuple(value.shape)}", start))
    if isinstance(value, (Mapping, TensorDictBase)):
        value = sorted(value.items(), key=lambda item: str(item[0]))
    if not isinstance(value, (list, tuple)):
        return zlib.crc32(repr(value).encode(), start)
    for item in (len(value), *value):
        start = compute_checksum(item, start)
    return start
