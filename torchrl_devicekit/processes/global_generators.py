"""The global random generators of Python, NumPy and torch. Importing this does not import torch."""

from __future__ import annotations

import contextlib
import random
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import torch


def seed_global_generators(seed: int) -> None:
    """Seed all three in a child, whose envs may draw from them. Torch's is left out unless torch is imported."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.manual_seed(seed % 2**64)


@contextlib.contextmanager
def preserve_global_generators(device: torch.device | None = None) -> Iterator[None]:
    """Undo what the block draws or seeds. Of torch's generators, that is the CPU's and that of ``device``."""
    import torch

    python, numpy = random.getstate(), np.random.get_state()
    try:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.random.fork_rng(devices=[]))
            if device is not None and device.type != "cpu":
                stack.enter_context(torch.random.fork_rng([device], device_type=device.type))
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
