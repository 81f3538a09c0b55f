"""The random generators of NumPy, Python and torch, the global ones too. Importing this does not import torch."""

from __future__ import annotations

import contextlib
import random
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import torch

#: The kind of a generator, and a copy of its state in numbers, strings and arrays.
GeneratorState = tuple[str, Any]


def read_generator(value: object) -> GeneratorState | None:
    """Return the state of ``value``, or ``None`` if it is no generator."""
    if isinstance(value, np.random.Generator):
        return "numpy", value.bit_generator.state
    if isinstance(value, np.random.RandomState):
        return "numpy legacy", value.get_state(legacy=False)
    if isinstance(value, random.Random):
        return "python", random.Random.getstate(value)  # A subclass may save more, or refuse.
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
        random.Random.setstate(current, state)
    elif kind == "numpy legacy":
        current.set_state(state)
    elif state[1].startswith(current.device.type):  # Another kind of device has its own random numbers.
        current.set_state(sys.modules["torch"].from_numpy(state[0]))
    return current


def _make_generator(kind: str, state: Any) -> object:
    if kind in ("python", "torch"):
        return random.Random() if kind == "python" else sys.modules["torch"].Generator(state[1])
    bits = getattr(np.random, state["bit_generator"])()
    return np.random.Generator(bits) if kind == "numpy" else np.random.RandomState(bits)


def seed_global_generators(seed: int) -> None:
    """Seed all three in a child, whose envs may draw from them. Torch's is left out unless torch is imported."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.manual_seed(seed % 2**64)


def read_global_generators() -> list[Any]:
    """Return the state of Python's, NumPy's and torch's CPU generator. Saved states hold this list as it is."""
    return [random.getstate(), np.random.get_state(), sys.modules["torch"].get_rng_state()]


def write_global_generators(saved: list[Any]) -> None:
    """Restore what :func:`read_global_generators` returned."""
    random.setstate(saved[0])
    np.random.set_state(saved[1])
    sys.modules["torch"].set_rng_state(saved[2])


@contextlib.contextmanager
def preserve_global_generators(device: torch.device | None = None) -> Iterator[None]:
    """Undo what the block draws or seeds. Of torch's generators, that is the CPU's and that of ``device``."""
    import torch

    with contextlib.ExitStack() as stack:
        stack.callback(write_global_generators, read_global_generators())
        if device is not None and device.type != "cpu":
            stack.enter_context(torch.random.fork_rng([device], device_type=device.type))
        yield
