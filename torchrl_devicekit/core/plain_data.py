"""Encodes Python, NumPy and torch data so that ``weights_only=True`` loads it, and restores it bit for bit."""

from __future__ import annotations

import io
import random
from collections import deque
from typing import Any

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, NonTensorData, NonTensorStack, TensorDict
from torch.nn.parameter import is_lazy

from torchrl_devicekit.core.devices import HOST
from torchrl_devicekit.core.saved_state import copy_state

#: The name of a kind of value, and then its content.
Encoded = list[Any]

_ATOMS = (type(None), bool, int, float, complex, str)
_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset, torch.Size)}


class NotPlainError(TypeError):
    """A value is, or holds, an object of a kind that :func:`encode` does not know."""


def encode(value: object, device: torch.device) -> Encoded:
    """Return a copy of ``value`` on the host.

    Args:
        value: A number, string, tensor, array, TensorDict or random generator, or a list, tuple, set, deque or dict of
            those.
        device: The device of the value's owner. A tensor that is there follows the owner to another device.
    """
    if type(value) in _ATOMS:
        return ["atom", value]
    if isinstance(value, torch.Tensor) and not is_lazy(value):
        return ["tensor", copy_state(value, HOST), None if value.device == device else str(value.device)]
    if isinstance(value, (np.ndarray, np.generic)) and not value.dtype.hasobject:
        np.save(file := io.BytesIO(), value)
        return ["array", torch.frombuffer(bytearray(file.getvalue()), dtype=torch.uint8), isinstance(value, np.generic)]
    if isinstance(value, dict):
        return ["dict", [[encode(key, device), encode(item, device)] for key, item in value.items()]]
    if isinstance(value, TensorDict):
        return ["tensordict", encode(dict(value.items()), device), list(value.batch_size), value.device == device]
    if type(value) is NonTensorData:
        return ["non-tensor", encode(value.data, device), list(value.batch_size)]
    if isinstance(value, LazyStackedTensorDict):
        return ["stack", encode(list(value.tensordicts), device), value.stack_dim, isinstance(value, NonTensorStack)]
    if isinstance(value, deque):
        return ["deque", encode(list(value), device), value.maxlen]
    if isinstance(value, (list, tuple, set, frozenset)) and type(value) in _COLLECTIONS.values():
        return [type(value).__name__, [encode(item, device) for item in value]]
    if isinstance(value, torch.Generator):
        return ["torch generator", value.get_state(), str(value.device)]
    if isinstance(value, np.random.Generator):
        return ["numpy generator", encode(value.bit_generator.state, device)]
    if isinstance(value, np.random.RandomState):
        return ["numpy legacy generator", encode(value.get_state(legacy=False), device)]
    if type(value) is random.Random:
        return ["python generator", encode(value.getstate(), device)]
    raise NotPlainError(type(value).__name__)


def decode(encoded: Encoded, device: torch.device, current: object = None) -> Any:
    """Return the value that :func:`encode` was given.

    Args:
        encoded: What it returned. The result shares no memory with it.
        device: The device that the value's owner is on now.
        current: The value to replace. A dict, list or generator is restored in place, since others may hold it too.
    """
    match encoded:
        case ["atom", value]:
            return value
        case ["tensor", tensor, place]:
            return tensor.to(place or device, copy=True)
        case ["array", data, is_scalar]:
            array = np.load(io.BytesIO(data.numpy(force=True).tobytes()))
            return array[()] if is_scalar else array
        case ["dict", pairs]:
            table = current if isinstance(current, dict) else {}
            items = {(key := decode(name, device)): decode(item, device, table.get(key)) for name, item in pairs}
            table.clear()
            table.update(items)
            return table
        case ["tensordict", entries, batch_size, is_on_device]:
            return TensorDict(decode(entries, device), batch_size, device=device if is_on_device else None)
        case ["non-tensor", data, batch_size]:
            return NonTensorData(decode(data, device), batch_size=torch.Size(batch_size))
        case ["stack", parts, dim, is_non_tensor]:
            return (NonTensorStack if is_non_tensor else LazyStackedTensorDict)(*decode(parts, device), stack_dim=dim)
        case ["deque", items, maxlen]:
            return deque(decode(items, device), maxlen)
        case ["list", items] if type(current) is list:
            current[:] = [decode(item, device) for item in items]
            return current
        case [kind, items] if kind in _COLLECTIONS:
            return _COLLECTIONS[kind]([decode(item, device) for item in items])
        case ["torch generator", state, place]:
            return (current if isinstance(current, torch.Generator) else torch.Generator(place)).set_state(state.cpu())
        case ["numpy generator", state]:
            state = decode(state, device)
            if not isinstance(current, np.random.Generator):
                current = np.random.Generator(getattr(np.random, state["bit_generator"])())
            current.bit_generator.state = state
            return current
        case ["numpy legacy generator", state]:
            legacy = current if isinstance(current, np.random.RandomState) else np.random.RandomState()
            legacy.set_state(decode(state, device))
            return legacy
        case ["python generator", state]:
            generator = current if isinstance(current, random.Random) else random.Random()
            generator.setstate(decode(state, device))
            return generator
    raise NotPlainError(f"{encoded!r:.60} is not an encoded value.")
