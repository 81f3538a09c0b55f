"""Reads and writes the state of a random generator of NumPy, Python or torch. Importing this does not import torch."""

from __future__ import annotations

import random
import sys
from typing import Any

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
