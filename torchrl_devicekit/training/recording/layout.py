"""Splits a TensorDict into its tensors and a hashable description of all else, and joins them again."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from tensordict import NonTensorData, TensorDict

from torchrl_devicekit.compat.tensordict_compat import get_entries, make_unchecked

Tensors = dict[tuple[str, ...], torch.Tensor]


class NotRecordableError(Exception):
    """A call must run plainly. The message is the reason that the user sees."""


class Layout(NamedTuple):
    """An entry is a nested layout, a tuple that describes a tensor, or the value of a non-tensor entry."""

    batch_size: torch.Size
    device: torch.device | None
    names: tuple[str | None, ...]
    is_locked: bool
    entries: tuple[tuple[str, Any], ...]


def split(data: Any, tensors: Tensors, path: tuple[str, ...] = ()) -> Any:
    """Return the layout of ``data``, and add its tensors to ``tensors``."""
    if type(data) is torch.Tensor and data.layout is torch.strided and not data.is_nested:
        tensors[path] = data
        return data.shape, data.stride(), data.dtype, data.device
    if type(data) is TensorDict:
        entries = tuple([(key, split(value, tensors, (*path, key))) for key, value in get_entries(data).items()])
        return Layout(data.batch_size, data.device, tuple(data.names), data.is_locked, entries)
    if type(data) is NonTensorData and isinstance(data.data, (str, int, float, type(None))):
        return data.data
    raise NotRecordableError(f"{'.'.join(path) or 'the minibatch'} is a {type(data).__name__}")


def join(layout: Any, tensors: Iterator[torch.Tensor]) -> Any:
    """Return new data of a layout, which holds the next of ``tensors``."""
    if not isinstance(layout, Layout):
        return next(tensors) if isinstance(layout, tuple) else NonTensorData(layout)
    entries = {key: join(entry, tensors) for key, entry in layout.entries}
    return make_unchecked(entries, layout.batch_size, layout.device, list(layout.names) if any(layout.names) else None)
