"""What a policy remembers outside its state dict, such as a hidden state in an attribute.

That is its buffers that are not persistent, and each attribute of the user's that holds tensors, arrays,
TensorDicts or random generators: alone, or in tuples, lists, deques, dicts, namespaces and dataclasses. A number by
itself and any other object are taken for settings, and are not saved.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections import deque, namedtuple
from collections.abc import Mapping
from contextlib import suppress
from types import MethodType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.envs import EnvBase

from torchrl_devicekit.compat import torch_compat
from torchrl_devicekit.core.devices import HOST
from torchrl_devicekit.state.per_env_state import is_user_module
from torchrl_devicekit.state.values.generators import read_generator
from torchrl_devicekit.state.values.plain_data import Encoded, NotPlainError
from torchrl_devicekit.state.values.tensors import TensorEncoder, compute_checksum

_INHERITED = frozenset(vars(nn.Module()))


def save_policy_memory(policy: object, device: torch.device = HOST) -> dict[str, Encoded]:
    """Return a copy on the host, which loads with ``weights_only=True``.

    Args:
        policy: A module or any other callable.
        device: Where the policy is, if it has no parameter or buffer to tell by.
    """
    saved, encoder = {}, _make_encoder(policy, device)
    in_state_dict = policy.state_dict() if isinstance(policy, nn.Module) else ()
    for path, part in _find_parts(policy).items():
        buffers = torch_compat.get_buffers(part) if isinstance(part, nn.Module) else {}
        for name, value in (buffers | getattr(part, "__dict__", {}) if is_user_module(part) else buffers).items():
            key = f"{path}.{name}".lstrip(".")
            with suppress(NotPlainError, RecursionError):  # A container may hold itself.
                if key not in in_state_dict and name not in _INHERITED and _is_memory(value):
                    saved[key] = encoder.encode(value)
    return saved


def load_policy_memory(policy: object, saved: Mapping[str, Encoded], device: torch.device = HOST) -> None:
    """Restore what :func:`save_policy_memory` returned, on the policy's device. Load the weights first."""
    parts, encoder, present = _find_parts(policy), _make_encoder(policy, device), save_policy_memory(policy, device)
    for key, encoded in saved.items():
        path, _, name = key.rpartition(".")
        # What is as it was is left alone, since it may be a view of a weight, or be shared with other code.
        if path not in parts or compute_checksum(encoded) == compute_checksum(present.get(key, ())):
            continue
        current = getattr(parts[path], name, None)
        if encoded is not None or _is_memory(current):  # None may also be a setting that has been given since.
            setattr(parts[path], name, encoder.decode(encoded, current))


def _find_parts(policy: object) -> dict[str, Any]:
    """The modules of a policy by their paths, and the plain objects that act in it or in a ``TensorDictModule``."""
    parts: dict[str, Any] = dict(policy.named_modules()) if isinstance(policy, nn.Module) else {"": policy}
    for path, part in list(parts.items()):
        if isinstance(part, TensorDictModule):
            parts[f"{path}.module".lstrip(".")] = part.module
        for name, value in getattr(part, "__dict__", {}).items() if is_user_module(part) else ():
            if isinstance(value, SimpleNamespace) or dataclasses.is_dataclass(value):
                parts[f"{path}.{name}".lstrip(".")] = value
    owners = {path: part.__self__ if isinstance(part, MethodType) else part for path, part in parts.items()}
    return {path: part for path, part in owners.items() if not isinstance(part, (TensorDictBase, EnvBase, type))}


def _is_memory(value: object) -> bool:
    if isinstance(value, (tuple, list, deque, dict)):
        items = [item for item in (value.values() if isinstance(value, dict) else value) if item is not None]
        has_weights = any(isinstance(item, nn.Parameter) for item in items)
        return not items or (any(map(_is_memory, items)) and not has_weights)
    is_data = isinstance(value, (torch.Tensor, np.ndarray, TensorDict)) and not isinstance(value, nn.Parameter)
    return value is None or is_data or read_generator(value) is not None


def _make_encoder(policy: object, device: torch.device) -> TensorEncoder:
    tensors = itertools.chain(policy.parameters(), policy.buffers()) if isinstance(policy, nn.Module) else ()
    return _MemoryEncoder(next((tensor.device for tensor in tensors), device))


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
