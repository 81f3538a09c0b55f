"""State that holds tensors: its copies, its format version, its encoding and its checksum."""

from __future__ import annotations

import copy
import zlib
from collections import Counter, OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import LazyStackedTensorDict, NonTensorData, NonTensorStack, TensorDict, TensorDictBase
from torch import nn
from torch.nn.parameter import is_lazy

from torchrl_devicekit.compat import tensordict_compat
from torchrl_devicekit.core.devices import HOST
from torchrl_devicekit.core.dtypes import make_downloadable
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.state.values.plain_data import Encoded, Encoder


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


@dataclass
class TensorEncoder(Encoder):
    """Copies tensors to the host, in a form that loads with ``weights_only=True``."""

    #: Where the values' owner is now. A tensor that is there follows its owner to another device.
    device: torch.device = HOST

    def _encode_other(self, value: object) -> Encoded:
        if isinstance(value, torch.Tensor) and not is_lazy(value):
            return ["tensor", copy_state(value, HOST), None if value.device == self.device else str(value.device)]
        if isinstance(value, torch.Size):
            return ["size", list(value)]
        if isinstance(value, TensorDict):
            return ["tensordict", self.encode(dict(value.items())), list(value.batch_size), value.device == self.device]
        if type(value) is NonTensorData:
            return ["non-tensor", self.encode(value.data), list(value.batch_size)]
        if isinstance(value, LazyStackedTensorDict):
            return ["stack", self.encode(list(value.tensordicts)), value.stack_dim, isinstance(value, NonTensorStack)]
        return super()._encode_other(value)

    def _decode_other(self, encoded: Encoded) -> object:
        match encoded:
            case ["tensor", tensor, place]:
                return tensor.to(place or self.device, copy=True)
            case ["size", sizes]:
                return torch.Size(sizes)
            case ["tensordict", entries, batch_size, is_on_device]:
                return TensorDict(self.decode(entries), batch_size, device=self.device if is_on_device else None)
            case ["non-tensor", data, batch_size]:
                return NonTensorData(self.decode(data), batch_size=torch.Size(batch_size))
            case ["stack", parts, dim, is_non_tensor]:
                return (NonTensorStack if is_non_tensor else LazyStackedTensorDict)(*self.decode(parts), stack_dim=dim)
        return super()._decode_other(encoded)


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
