"""Flat dicts keyed as TensorDict keys them: far cheaper to build and read than the TensorDicts themselves."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDict

from torchrl_devicekit import upstream
from torchrl_devicekit.dtypes import Key

Flat = dict[Key, Any]


def as_path(key: Key) -> tuple[str, ...]:
    """``key`` as a tuple."""
    return (key,) if isinstance(key, str) else key


def as_key(path: tuple[str, ...]) -> Key:
    """``path`` as TensorDict spells it."""
    return path[0] if len(path) == 1 else path


def flatten(tensordict: TensorDict) -> Flat:
    """The entries of a plain TensorDict. A node that :func:`nest` could not make again stays whole."""
    flat: Flat = {}
    for name, value in upstream.entries(tensordict).items():
        if type(value) is TensorDict and value.batch_size == tensordict.batch_size:
            flat.update({(name, *as_path(key)): leaf for key, leaf in flatten(value).items()})
        else:
            flat[name] = value
    return flat


def nest(flat: Mapping[Any, Any], batch_size: torch.Size, device: torch.device | None) -> TensorDict:
    """A TensorDict over values that have this batch size and device already."""
    entries: dict[str, Any] = {}
    groups: dict[str, Flat] = {}
    for key, value in flat.items():
        if type(key) is str:
            entries[key] = value
        else:
            groups.setdefault(key[0], {})[as_key(key[1:])] = value
    for name, group in groups.items():
        entries[name] = nest(group, batch_size, device)
    return upstream.new_tensordict(entries, batch_size, device)
