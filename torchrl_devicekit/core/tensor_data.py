"""``TensorEncoder``: the encoding of ``plain_data``, with tensors and TensorDicts."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from tensordict import LazyStackedTensorDict, NonTensorData, NonTensorStack, TensorDict
from torch.nn.parameter import is_lazy

from torchrl_devicekit.core.devices import HOST
from torchrl_devicekit.core.plain_data import Encoded, Encoder
from torchrl_devicekit.core.saved_state import copy_state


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
