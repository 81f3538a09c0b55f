"""A worker's own random generators, derived from those that the learner's policy and transforms hold."""

from __future__ import annotations

import pickle
import random
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from torchrl_devicekit.state.values.plain_data import Encoder
from torchrl_devicekit.state.values.tensors import compute_checksum

Generator = np.random.Generator | np.random.RandomState | random.Random | torch.Generator


def dump_generator(generator: Generator) -> bytes:
    """Its state, for a worker."""
    return pickle.dumps(bytes(generator.get_state().numpy()) if isinstance(generator, torch.Generator) else generator)


class WorkerGenerators:
    """Each goes on from batch to batch, and no two workers' are alike. The first worker's start as the learner's."""

    def __init__(self, worker_index: int) -> None:
        self._worker_index = worker_index
        #: A checksum of the state that each has in the learner.
        self._learner_states: dict[int, int] = {}
        self.by_number: dict[int, Generator] = {}

    def follow(self, states: Mapping[int, bytes]) -> None:
        """Start anew from each that the learner has seeded or drawn from, without repeating the learner's numbers."""
        for number, state in states.items():
            checksum = compute_checksum(Encoder().encode(generator := _load(state)))
            if checksum != self._learner_states.get(number):
                self.by_number[number] = _derive(generator, self._worker_index + (number in self._learner_states))
                self._learner_states[number] = checksum

    def save(self, numbers: Sequence[int]) -> list[dict[str, Any]]:
        """Return the state of these, in their order. A resumed run may give them other numbers."""
        return [
            {"own": Encoder().encode(self.by_number[each]), "learner": self._learner_states[each]} for each in numbers
        ]

    def load(self, numbers: Sequence[int], saved: Sequence[Mapping[str, Any]]) -> None:
        """Restore what :meth:`save` returned, in place."""
        for number, entry in zip(numbers, saved, strict=False):
            Encoder().decode(entry["own"], self.by_number[number])
            self._learner_states[number] = entry["learner"]


def _load(state: bytes) -> Generator:
    generator = pickle.loads(state)
    if isinstance(generator, bytes):
        return torch.Generator().set_state(torch.frombuffer(bytearray(generator), dtype=torch.uint8))
    return generator


def _derive(generator: Any, stream: int) -> Generator:
    """Stream 0 is the generator itself. Any other is seeded from a draw of it and the stream's number."""
    is_torch = isinstance(generator, torch.Generator)
    if not stream:
        return generator
    drawn = torch.randint(2**62, (), generator=generator) if is_torch else generator.random() * 2**53
    seeds = np.random.SeedSequence([int(drawn), stream])
    if isinstance(generator, np.random.Generator):
        return np.random.Generator(type(generator.bit_generator)(seeds))
    (generator.manual_seed if is_torch else generator.seed)(int(seeds.generate_state(1)[0]))
    return generator
