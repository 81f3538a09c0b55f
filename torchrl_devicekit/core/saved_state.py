"""Copies of nested state, with their tensors on one device."""

from __future__ import annotations

import copy
from collections import Counter, OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDictBase
from torch.nn.parameter import is_lazy

from torchrl_devicekit.compat import tensordict_compat
from torchrl_devicekit.core.dtypes import make_downloadable
from torchrl_devicekit.errors import DeviceKitError


def copy_state(value: Any, device: torch.device, *, plain: bool = False, share: bool = False) -> Any:
    """A copy of ``value`` in containers of the same types, with its tensors on ``device`` and TensorDicts as dicts.

    With ``plain``, ``weights_only=True`` can load it: any other kind of dict becomes an ``OrderedDict``, and
    tensors that have no shape yet are left out. ``share`` does not copy a tensor that is in place already.
    """

    def copy_item(item: Any) -> Any:
        if isinstance(item, torch.Tensor) and not is_lazy(item) and not item.is_meta:
            dense = item.layout == torch.strided and not item.is_nested
            return (make_downloadable(item.detach()) if dense else item.detach()).to(device, copy=not share)
        if isinstance(item, TensorDictBase):
            item = item.to_dict()
        if isinstance(item, Mapping):
            keeps_type = type(item) in (dict, OrderedDict, Counter) if plain else isinstance(item, dict)
            result: Any = copy.copy(item) if keeps_type else OrderedDict()  # A state dict has attributes too.
            result.clear()
            tensordict_compat.forget_devices(result)
            for key, entry in item.items():
                if not (plain and is_lazy(entry)):
                    result[key] = copy_item(entry)  # Not update(), which adds in a Counter.
            return result
        return type(item)(map(copy_item, item)) if type(item) in (list, tuple, set) else copy.deepcopy(item)

    return copy_item(value)


def require_version(found: object, newest: float, what: str) -> None:
    """Raise unless ``found``, the format version that ``what`` was saved with, is from 1 to ``newest``."""
    number = found.item() if isinstance(found, torch.Tensor) and found.numel() == 1 else found
    if type(number) is not int or not 1 <= number <= newest:
        raise DeviceKitError(
            f"{what} has format version {number!r}, expected at most {newest}. Open it with the release that wrote it."
        )
