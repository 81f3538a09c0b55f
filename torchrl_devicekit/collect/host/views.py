"""Tensors that share memory on one side of the boundary, made to share it on the other."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable

import torch


def memory_of(tensor: torch.Tensor) -> object:
    """Equal for plain views of one memory in one dtype."""
    plain = tensor.layout is torch.strided and not tensor.is_nested and tensor.numel() and all(tensor.stride())
    return (tensor.untyped_storage().data_ptr(), tensor.dtype) if plain else id(tensor)


def share_alike(pairs: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> None:
    """Where the first tensors of some pairs are views of one memory, lay out their copies, the second, likewise."""
    groups = defaultdict(list)
    for source, copy in pairs:
        groups[memory_of(source)].append((source, copy))
    for group in (group for group in groups.values() if len(group) > 1):
        spans = sorted(_span(source) for source, _ in group)
        if any(following[0] < span[1] for span, following in itertools.pairwise(spans)):
            start = spans[0][0]
            memory = group[0][1].new_empty(max(end for _, end in spans) - start)
            for source, copy in group:
                view = memory.as_strided(source.shape, source.stride(), int(source.storage_offset()) - start)
                copy.data = view.copy_(copy.detach())


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    start = int(tensor.storage_offset())
    return start, start + 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
