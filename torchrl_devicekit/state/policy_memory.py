"""What a policy remembers outside its state dict, such as a hidden state in an attribute.

That is its buffers that are not persistent, and each attribute of a user's module that holds only tensors or arrays:
alone, or in tuples, lists, deques and dicts. Numbers and other objects are taken for settings, and are not saved.
"""

from __future__ import annotations

import itertools
from collections import deque, namedtuple
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import nn

from torchrl_devicekit.compat import torch_compat
from torchrl_devicekit.core.devices import HOST
from torchrl_devicekit.state.per_env_state import is_user_module
from torchrl_devicekit.state.values.plain_data import Encoded, NotPlainError
from torchrl_devicekit.state.values.tensors import TensorEncoder, compute_checksum

_INHERITED = frozenset(vars(nn.Module()))


def save_policy_memory(policy: object, device: torch.device = HOST) -> dict[str, Encoded]:
    """Return a copy on the host, which loads with ``weights_only=True``.

    Args:
        policy: A module. Any other policy has no memory that can be found.
        device: Where the policy is, if it has no parameter or buffer to tell by.
    """
    if not isinstance(policy, nn.Module):
        return {}
    saved, in_state_dict, encoder = {}, policy.state_dict().keys(), _make_encoder(policy, device)
    for path, module in policy.named_modules():
        attributes = vars(module) if is_user_module(module) else {}
        entries = (*torch_compat.get_buffers(module).items(), *attributes.items())
        for name, value in () if isinstance(module, TensorDictBase) else entries:
            key = f"{path}.{name}".lstrip(".")
            if key not in in_state_dict and name not in _INHERITED and _is_memory(value):
                with suppress(NotPlainError):
                    saved[key] = encoder.encode(value)
    return saved


def load_policy_memory(policy: object, saved: Mapping[str, Encoded], device: torch.device = HOST) -> None:
    """Restore what :func:`save_policy_memory` returned, on the policy's device. Load the weights first."""
    if not isinstance(policy, nn.Module):
        return
    modules, encoder = dict(policy.named_modules()), _make_encoder(policy, device)
    present = save_policy_memory(policy, device)
    for key, encoded in saved.items():
        path, _, name = key.rpartition(".")
        # What is as it was is left alone, since it may be a view of a weight, or be shared with other code.
        if path not in modules or compute_checksum(encoded) == compute_checksum(present.get(key, ())):
            continue
        current = getattr(modules[path], name, None)
        if encoded is not None or _is_memory(current):  # None may also be a setting that has been given since.
            setattr(modules[path], name, encoder.decode(encoded, current))


def _is_memory(value: object) -> bool:
    if isinstance(value, (tuple, list, deque, dict)):
        return all(map(_is_memory, value.values() if isinstance(value, dict) else value))
    return value is None or (isinstance(value, (torch.Tensor, np.ndarray)) and not isinstance(value, nn.Parameter))


def _make_encoder(policy: nn.Module, device: torch.device) -> TensorEncoder:
    tensor = next(itertools.chain(policy.parameters(), policy.buffers()), None)
    return _MemoryEncoder(device if tensor is None else tensor.device)


class _MemoryEncoder(TensorEncoder):
    """A named tuple comes back with its fields, in a class of the same name: a saved state can hold no class."""

    def _encode_other(self, value: Any) -> Encoded:
        if isinstance(value, tuple) and hasattr(value, "_asdict"):
            return ["named tuple", type(value).__name__, self.encode(value._asdict())]
        return super()._encode_other(value)

    def _decode_other(self, encoded: Encoded) -> object:
        if encoded[0] != "named tuple":
            return super()._decode_other(encoded)
        fields = self.decode(encoded[2])
        return namedtuple(encoded[1], fields)(**fields)
