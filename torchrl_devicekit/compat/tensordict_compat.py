"""The private names of TensorDict that the package uses. A test fails when one moves."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase, nn


def make_unchecked(
    entries: dict[str, Any], batch_size: torch.Size, device: torch.device | None, names: list[str | None] | None = None
) -> TensorDict:
    """A TensorDict over entries that are known to fit: validating them costs more than a step of most envs."""
    return TensorDict._new_unsafe(entries, batch_size, device, names, nested=False)


def get_entries(tensordict: TensorDict) -> dict[str, Any]:
    """The live top-level entries of a plain TensorDict."""
    return tensordict._tensordict


def declare_device(tensordict: TensorDictBase, device: torch.device | None) -> None:
    """Set the device of a tensordict whose entries are there already, in place."""
    tensordict._device = device


def forget_devices(state: Mapping[str, object]) -> None:
    """Let a state dict load anywhere. That of a TensorDict notes its device, and one on another would refuse it."""
    for name, notes in getattr(state, "_metadata", {}).items():
        if "device" in notes:
            state._metadata = {**state._metadata, name: {**notes, "device": None}}  # type: ignore[attr-defined]


def only_passes_tensors(module: nn.TensorDictModule) -> bool:
    """Whether a ``TensorDictModule`` calls its module with its inputs in order, and writes each output in place."""
    return (
        module.inplace is True
        and module._kwargs is None
        and module.method is None
        and not module.method_kwargs
        and "_" not in module.out_keys
    )


def only_runs_its_modules(sequence: nn.TensorDictSequential) -> bool:
    """Whether a ``TensorDictSequential`` runs each of its modules in place, and keeps all that they write."""
    return sequence.inplace is None and not sequence.partial_tolerant and not sequence._select_before_return


def samples_anew(sequence: nn.ProbabilisticTensorDictSequential) -> bool:
    """Whether a probabilistic sequence's head draws a sample, as opposed to scoring one that is there."""
    return sequence._requires_sample


def draws_plainly(head: nn.ProbabilisticTensorDictModule) -> bool:
    """Whether a probabilistic module draws one sample, from torch's own generator."""
    return head.num_samples is None and head._generator is None and head._generator_key is None
