"""The private names of torch and TorchRL that checkpoints and evaluations need."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from tensordict import TensorDict, is_tensor_collection
from torch import nn
from torch._dynamo import OptimizedModule
from torch.utils._pytree import tree_leaves
from torchrl.collectors import BaseCollector
from torchrl.data import PrioritizedSampler, ReplayBuffer, TensorStorage
from torchrl.envs import EnvBase, MultiStepTransform, Transform, VecNorm, VecNormV2
from torchrl.modules.utils.utils import _compute_missing_env_transforms

from torchrl_devicekit.errors import DeviceKitError

_TREES = ("_sum_tree", "_min_tree")
_SAMPLE_COUNTS = ("_sample_call_count_value", "_sampled_item_count_value")


def get_uncompiled(value: object) -> object:
    """The module that ``torch.compile`` was given, or else ``value`` itself."""
    return value._orig_mod if isinstance(value, OptimizedModule) else value


def map_attributes(function: Callable[[Any], Any], module: nn.Module) -> dict[str, Any]:
    """Apply a function to a module's attributes, children and buffers, for a copy. That is not compiled."""
    attributes = {name: function(value) for name, value in vars(module).items() if name != "_compiled_call_impl"}
    tables = ("_modules", "_buffers", "_parameters")
    return attributes | {name: {key: function(value) for key, value in vars(module)[name].items()} for name in tables}


def list_missing_primers(env: EnvBase, policy: nn.Module) -> list[Transform]:
    """The ``InitTracker`` and the primers that a collector would add to ``env`` for a recurrent policy."""
    return _compute_missing_env_transforms(env, policy)


def has_statistics(normalizer: VecNorm | VecNormV2) -> bool:
    """Whether a stock normaliser has seen data. Frozen without any, it gives NaN."""
    counts = normalizer._td if isinstance(normalizer, VecNorm) else getattr(normalizer, "_count", None)
    return counts is not None and bool(counts.any())


def list_started_collectors() -> list[BaseCollector]:
    """The collectors whose ``start()`` has a thread running. TorchRL keeps no list of them."""
    owners = (getattr(getattr(thread, "_target", None), "__self__", None) for thread in threading.enumerate())
    return [owner for owner in owners if isinstance(owner, BaseCollector)]


def lock_buffer(buffer: ReplayBuffer) -> AbstractContextManager[object]:
    """Keep other threads from writing and sampling. Raise if this thread is doing so: rows may be half written."""
    if buffer._replay_lock._is_owned():
        raise DeviceKitError("A signal handler has interrupted the buffer. Save between steps, with StopOnSignal.")
    return buffer._replay_lock


def drop_prefetched(buffer: ReplayBuffer) -> None:
    """Forget the samples that were drawn ahead."""
    buffer.synchronize()
    buffer._clear_prefetch_queue_locked()


def get_generator(buffer: ReplayBuffer) -> torch.Generator | None:
    """The buffer's own generator."""
    return buffer._rng


def count_rows_and_slots(storage: TensorStorage, rows: Any) -> tuple[int, int]:
    """How many rows these are, and how many the storage can hold. With ``ndim=2``, a row is one step of all envs."""
    first = rows if is_tensor_collection(rows) else tree_leaves(rows)[0]
    return len(first), storage._max_size_along_dim0(batched_data=rows)


def allocate_for(storage: TensorStorage, state: Mapping[str, Any]) -> None:
    """Allocate a lazy storage for a buffer's ``state_dict()``, or else it would take the device of that state."""
    if not storage.initialized and len(saved := state["_storage"]["_storage"]):
        storage._init((saved if torch.is_tensor(saved) else TensorDict().load_state_dict(saved, strict=False))[0])


def read_marks(buffer: ReplayBuffer) -> list[Any]:
    """The row that was written last, at which a slice sampler ends a trajectory, and the counts of samples."""
    return [buffer.storage._last_cursor_index, *(buffer._counter_value(getattr(buffer, n)) for n in _SAMPLE_COUNTS)]


def write_marks(buffer: ReplayBuffer, last_row: int | None, *counts: int) -> None:
    """Put back what :func:`read_marks` gave."""
    buffer.storage._set_last_cursor(last_row)
    for name, count in zip(_SAMPLE_COUNTS, counts, strict=False):
        buffer._set_counter(name, count)


def read_held_steps(buffer: ReplayBuffer) -> list[Any]:
    """The steps that each ``MultiStepTransform`` holds back until it has their rewards."""
    return [each._buffer for each in buffer.transform.modules() if isinstance(each, MultiStepTransform)]


def write_held_steps(buffer: ReplayBuffer, held: list[Any]) -> None:
    """Put back what :func:`read_held_steps` gave."""
    transforms = [each for each in buffer.transform.modules() if isinstance(each, MultiStepTransform)]
    for transform, steps in zip(transforms, held, strict=True):
        transform._buffer = steps


def read_priorities(sampler: PrioritizedSampler, count: int) -> dict[str, Any]:
    """The sampler's state, with the first ``count`` leaves of each tree in place of the tree."""
    state, index = sampler.state_dict(), torch.arange(min(count, sampler._max_capacity), device=sampler.device)
    return {**state, **{name: state[name][index] for name in _TREES}}


def write_priorities(sampler: PrioritizedSampler, storage: TensorStorage, state: Mapping[str, Any]) -> None:
    """Put back what :func:`read_priorities` gave."""
    if (count := len(state[_TREES[0]])) > sampler._max_capacity:  # The trees do not check their bounds.
        raise ValueError(f"it has {count} priorities, but the sampler holds {sampler._max_capacity}")
    sampler._maybe_init_from_storage(storage)  # Beside a CUDA storage, the first sample would start new trees.
    sampler._init()
    trees = {name: getattr(sampler, name) for name in _TREES}
    for name, tree in trees.items():
        tree[torch.arange(count, device=sampler.device)] = state[name].to(sampler.device, sampler.dtype)
    highest = tuple(each.to(sampler.device) if torch.is_tensor(each) else each for each in state["_max_priority"])
    sampler.load_state_dict({**state, **trees, "_max_priority": highest})
