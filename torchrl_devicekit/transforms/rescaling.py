"""Applies a normaliser's statistics in torch, where NumPy would lose a gradient or wait for a device."""

from __future__ import annotations

from weakref import WeakKeyDictionary

import numpy as np
import torch

from torchrl_devicekit.compat import torch_compat
from torchrl_devicekit.core.arrays import FLOAT32, FLOAT64, Array, convert
from torchrl_devicekit.core.devices import HOST, supported_dtypes
from torchrl_devicekit.core.dtypes import to_array
from torchrl_devicekit.core.flat import Value
from torchrl_devicekit.core.keys import Key
from torchrl_devicekit.core.transfer import move
from torchrl_devicekit.transforms.moments import Moments

#: Statistics between these magnitudes leave float32 arithmetic room on both sides.
_SMALLEST, _LARGEST = 1e-30, 1e30
#: The last terms that were uploaded for each set of statistics, as bytes and as the tensor on the device.
_UPLOADS: WeakKeyDictionary[Moments, tuple[bytes, torch.Tensor]] = WeakKeyDictionary()


def is_tracked(value: Value) -> bool:
    """Return whether autograd or ``vmap`` follows ``value``, so that NumPy cannot compute with it."""
    return isinstance(value, torch.Tensor) and (value.requires_grad or torch_compat.is_vmapped(value))


def rescale_tensor(
    value: torch.Tensor, terms: Array, clip: float | None, filled: torch.Tensor | None, moments: Moments, key: Key
) -> torch.Tensor:
    """Return ``(value - origin - mean) / scale``, clipped, as float32 on the device of ``value``.

    It computes in float64, and so gives NumPy's result. Where the device has no float64, the result is within a few
    float32 roundings of that. An overflow is an error only on the host, since looking for one would be a wait.

    Args:
        value: The data.
        terms: The origin, mean and scale, stacked. They count as constants for the gradient.
        clip: The largest magnitude of a result, if there is one.
        filled: A mask over the first dimensions of ``value``. The result is zero where it is.
        moments: The statistics that the terms are from. The terms are uploaded again only when they have changed.
        key: The key of the data, for errors.
    """
    device = value.device
    if torch.float64 in supported_dtypes(device):
        data = value.double()
    elif (value.is_floating_point() or value.dtype.itemsize <= 2) and _fits_float32(terms):
        data, terms = value.float(), _split_center(terms)
    else:
        data = value.to(HOST).double()
    origin, mean, scale = _upload(terms, data.device, moments)
    result = (data - origin - mean) / scale
    if clip is not None:
        result = result.clamp(-clip, clip)
    if filled is not None:
        result = zero_padding(result, filled.to(result.device))
    if result.is_cpu and not torch_compat.is_vmapped(result):
        convert(to_array(result), FLOAT32, key, "It is far outside what the statistics have seen.")
    return result.float().to(device)


def zero_padding(values: torch.Tensor, filled: torch.Tensor) -> torch.Tensor:
    """Return ``values`` with zeros where ``filled``, a mask over its first dimensions, is zero."""
    return torch.where(filled.reshape(*filled.shape, *[1] * (values.ndim - filled.ndim)) != 0, values, 0)


def _fits_float32(terms: Array) -> bool:
    return bool((np.abs(terms) < _LARGEST).all() and (terms[2] > _SMALLEST).all())


def _split_center(terms: Array) -> Array:
    """The terms in float32, with the centre as its nearest float32 and the rest, so that no digit of it is lost."""
    origin, mean, scale = terms
    nearest = np.asarray(origin + mean).astype(FLOAT32).astype(FLOAT64)
    return np.array([nearest, origin - nearest + mean, scale], FLOAT32)


def _upload(terms: Array, device: torch.device, moments: Moments) -> torch.Tensor:
    content, last = terms.tobytes(), _UPLOADS.get(moments)
    if last is None or last[0] != content or last[1].device != device:
        with torch.inference_mode(False):  # A later call may need it for a gradient.
            last = _UPLOADS[moments] = content, move({"terms": torch.from_numpy(terms)}, device)["terms"]
    return last[1]
