"""What a resumable worker saves beside its episodes: the global generators, and its replica's own state."""

from __future__ import annotations

import random
from typing import Any

import numpy as np
import torch
from torch import nn

from torchrl_devicekit.core.devices import HOST
from torchrl_devicekit.state.values.plain_data import Encoded
from torchrl_devicekit.state.values.tensors import TensorEncoder, compute_checksum, copy_state


def save_global_generators() -> Encoded:
    """Return the state of Python's, NumPy's and torch's. In a worker they are the package's, not the user's."""
    return TensorEncoder().encode([random.getstate(), np.random.get_state(), torch.get_rng_state()])


def load_global_generators(saved: Encoded) -> None:
    """Restore what :func:`save_global_generators` returned."""
    python, numpy, torch_state = TensorEncoder().decode(saved)
    random.setstate(python)
    np.random.set_state(numpy)
    torch.set_rng_state(torch_state)


def find_own_entries(replica: object, learner_policy: object) -> dict[str, Any]:
    """Return the entries of the replica's state dict that are not the learner's, such as a batch norm's statistics."""
    if not isinstance(replica, nn.Module) or not isinstance(learner_policy, nn.Module):
        return {}
    own, shared = (copy_state(policy.state_dict(), HOST, plain=True) for policy in (replica, learner_policy))
    return {key: value for key, value in own.items() if compute_checksum(value) != compute_checksum(shared.get(key))}


def load_own_entries(replica: object, entries: dict[str, Any]) -> None:
    """Give a new replica what :func:`find_own_entries` returned."""
    if entries and isinstance(replica, nn.Module):
        state = replica.state_dict()  # Whole, since some modules cannot load a part of theirs.
        state.update(copy_state(entries, HOST))
        replica.load_state_dict(state)
