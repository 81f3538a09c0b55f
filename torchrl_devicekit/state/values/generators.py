"""The random generators of NumPy, Python and torch, the global ones too. Importing this does not import torch."""

from __future__ import annotations

import contextlib
import random
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

#: The kind of a generator, and a copy of its state in numbers, strings and arrays.
GeneratorState = tuple[str, Any]


def read_generator(value: object) -> GeneratorState | None:
    """Return the state of ``value``, or ``None`` if it is no generator."""
    if isinstance(value, np.random.Generator):
        return "numpy", value.bit_generator.state
    if isinstance(value, np.random.RandomState):
        return "numpy legacy", value.get_state(legacy=False)
    if type(value) is random.Random:
        return "python", value.getstate()
    if "torch" in sys.modules and isinstance(value, sys.modules["torch"].Generator):
        return "torch", (value.get_state().numpy(), str(value.device))
    return None


def write_generator(saved: GeneratorState, current: Any) -> object:
    """Return a generator in the ``saved`` state. That is ``current`` if it is of the kind, since others may hold it."""
    kind, state = saved
    if (read_generator(current) or (None,))[0] != kind:
        current = _make_generator(kind, state)
    if kind == "numpy":
        current.bit_generator.state = state
    elif kind == "python":
        current.setstate(state)
    else:
        current.set_state(sys.modules["torch"].from_numpy(state[0]) if kind == "torch" else state)
    return current


def _make_generator(kind: str, state: Any) -> object:
    if kind in ("python", "torch"):
        return random.Random() if kind == "python" else sys.modules["torch"].Generator(state[1])
    bits = getattr(np.random, state["bit_generator"])()
    return np.random.Generator(bits) if kind == "numpy" else np.random.RandomState(bits)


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
