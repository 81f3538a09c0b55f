"""Splits a TensorDict into its tensors and a hashable description of all else, and joins them again."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from tensordict import NonTensorData, TensorDict

from torchrl_devicekit.compat.tensordict_compat import get_entries, make_unchecked


class NotRecordableError(Exception):
    """A call must run plainly. The message is the reason that the user sees."""


class Layout(NamedTuple):
    """An entry is a nested layout, a tuple that describes a tensor, or the value of a non-tensor entry."""

    batch_size: torch.Size
    device: torch.device | None
    names: tuple[str | None, ...]
    is_locked: bool
    entries: tuple[tuple[str, Any], ...]


def split(data: Any, tensors: list[torch.Tensor], name: str) -> Any:
    """Return the layout of ``data``, and add its tensors to ``tensors``."""
    if type(data) is torch.Tensor and data.layout is torch.strided and not data.is_nested:
        tensors.append(data)
        return data.shape, data.stride(), data.dtype, data.device
    if type(data) is TensorDict:
        entries = tuple([(key, split(value, tensors, key)) for key, value in get_entries(data).items()])
        return Layout(data.batch_size, data.device, tuple(data.names), data.is_locked, entries)
    if type(data) is NonTensorData and isinstance(data.data, (str, int, float, type(None))):
        return data.data
    raise NotRecordableError(f"{name} is a {type(data).__name__}")


def join(layout: Layout, tensors: Iterator[torch.Tensor]) -> TensorDict:
    """Return a new TensorDict of a layout, which holds the next of ``tensors``."""
    entries: dict[str, Any] = {}
    for key, entry in layout.entries:
        if isinstance(entry, tuple):
            entries[key] = join(entry, tensors) if isinstance(entry, Layout) else next(tensors)
        else:
            entries[key] = NonTensorData(entry, batch_size=layout.batch_size)
    return make_unchecked(entries, layout.batch_size, layout.device, list(layout.names) if any(layout.names) else None)
