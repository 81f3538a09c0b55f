"""Which attributes a CPU copy can serve. A check returns the reason why it cannot, or ``None``."""

from __future__ import annotations

import enum
import functools
import itertools
import numbers
import pathlib
import random
import sys
import types
from collections import defaultdict, deque
from collections.abc import Iterable

import gymnasium
import numpy as np
import torch
from tensordict.nn import CudaGraphModule
from torch import nn
from torch.nn.utils import parametrize

from torchrl_devicekit.collect.contents import iter_nested
from torchrl_devicekit.collect.host.tensors import TensorPair
from torchrl_devicekit.compat import torch_compat
from torchrl_devicekit.core.libraries import get_library, is_from_library

_KNOWN_KINDS = (
    *(numbers.Number, str, bytes, range, slice, frozenset, enum.Enum, pathlib.PurePath, torch.dtype, torch.device),
    *(types.FunctionType, types.BuiltinFunctionType, functools.partial, type),
    *(np.ndarray, np.generic, np.dtype, gymnasium.Space),
    *(np.random.Generator, np.random.RandomState, random.Random, torch.Generator),
)
_PLAIN_DATA = (type(None), numbers.Number, str, np.ndarray, np.generic)
_LONG = 1000
#: The copy reads all containers for each batch. With more items than this, that takes longer than a short batch does
#: on the device. A tensor takes as long as 25 other items.
MAX_ITEMS, ITEMS_IN_A_TENSOR = 3000, 25


def is_library_module(module: nn.Module) -> bool:
    """Return whether a call of ``module`` runs none of the user's code, but for that of its submodules."""
    kind = parametrize.type_before_parametrizations(module)
    hooks = [hook for by_id in torch_compat.get_forward_hooks(module) for hook in by_id.values()]
    return all(map(is_from_library, [kind, *hooks]))


def is_known_kind(value: object, in_library_module: bool) -> bool:
    """Return whether the twin can safely use the very same object as the original."""
    is_standard = get_library(type(value)) in sys.stdlib_module_names
    return isinstance(value, _KNOWN_KINDS) or (in_library_module and (is_standard or is_from_library(type(value))))


def is_long_log(value: object) -> bool:
    """Return whether ``value`` is a long list, deque, set or dict whose last item is plain data.

    Reading all of a log that grows at each step would make each batch slower than the last.
    """
    if not isinstance(value, (list, deque, set, dict)) or len(value) <= _LONG:
        return False
    items = value.values() if isinstance(value, dict) else value
    last = next(iter(items) if isinstance(items, set) else reversed(items))
    return all(isinstance(leaf, _PLAIN_DATA) for leaf in iter_nested(last))


def check_copyable(value: object) -> str | None:
    """Refuse what is bound to the device, so that no twin can stand for it."""
    if isinstance(value, (torch.cuda.graphs.CUDAGraph, CudaGraphModule)):
        return "is a CUDA graph"
    if isinstance(value, torch.Generator) and value.device.type != "cpu":
        return f"is a generator on {value.device.type}"
    if isinstance(value, nn.Module) and torch_compat.is_scripted_or_compiled(value):
        return "is scripted or compiled"
    if isinstance(value, nn.Module) and not is_from_library(getattr(type(value), "__del__", nn.Module)):
        return "has a __del__ method, which its copy would run too"
    if isinstance(value, torch.Tensor) and (value.layout is not torch.strided or value.is_nested):
        return "is not a dense tensor"
    return None


def check_memory(pairs: Iterable[TensorPair], spec_tensors: Iterable[torch.Tensor]) -> str | None:
    """Refuse two tensors that overlap in memory. Views of a spec's bounds do no harm, as nobody writes to them."""
    by_storage = defaultdict(list)
    for pair in pairs:
        if (tensor := pair.original).numel():
            extent = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)) + 1
            start = int(tensor.storage_offset()) * tensor.element_size()
            span = start, start + extent * tensor.element_size(), pair.path
            by_storage[tensor.untyped_storage().data_ptr()].append(span)
    for tensor in spec_tensors:
        by_storage.pop(tensor.untyped_storage().data_ptr(), None)
    for spans in by_storage.values():
        for (_, end, first), (start, _, second) in itertools.pairwise(sorted(spans)):
            if start < end:
                return f"{first} shares memory with {second}"
    return None
