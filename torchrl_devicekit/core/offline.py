"""``to_device``: downcasts and moves data that comes from no env, such as a data set."""

from __future__ import annotations

from typing import TypeVar

import torch
from tensordict import TensorDictBase, is_tensor_collection

from torchrl_devicekit.core.devices import DeviceLike, resolve_device
from torchrl_devicekit.core.dtypes import PORTABLE, convert_tensor
from torchrl_devicekit.core.keys import Key
from torchrl_devicekit.core.transfer import move, move_tensordict
from torchrl_devicekit.errors import DeviceKitError

Data = TypeVar("Data", torch.Tensor, TensorDictBase)


def to_device(data: Data, device: DeviceLike) -> Data:
    """Downcast data by ``make_env``'s rules, and move it to a device.

    Args:
        data: A tensor or a tensordict, in any dtypes. It is not changed.
        device: A device, or ``"auto"``.

    Returns:
        The data on ``device``, with floats as float32, and unsigned integers wider than a byte as signed ones. A
        tensor that needs no change is not copied.

    Raises:
        DeviceKitError: If a finite value overflows its new dtype. The error names its key.

    Example:
        >>> to_device(torch.ones(2, dtype=torch.float64), "cpu").dtype
        torch.float32
    """
    target = resolve_device(device)
    if isinstance(data, torch.Tensor):
        return move({"data": _downcast("data", data)}, target)["data"]
    if not is_tensor_collection(data):
        raise DeviceKitError(
            f"data is a {type(data).__name__}, expected a TensorDict or a tensor. "
            "Wrap arrays in TensorDict(arrays, batch_size) or torch.as_tensor."
        )
    return move_tensordict(data.named_apply(_downcast, nested_keys=True, filter_empty=False), target)


def _downcast(key: Key, value: torch.Tensor) -> torch.Tensor:
    dtype = PORTABLE.get(value.dtype, value.dtype)
    if value.layout is torch.strided and not value.is_nested:
        return convert_tensor(value, dtype, key)
    convert_tensor((value.coalesce() if value.is_sparse else value).values(), dtype, key)  # Raises on an overflow.
    return value.to(dtype)
