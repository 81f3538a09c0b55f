"""A worker's own random generators, derived from those that the learner's policy and transforms hold."""

from __future__ import annotations

import pickle
import random
from collections.abc import Mapping

import numpy as np
import torch

Generator = np.random.Generator | np.random.RandomState | random.Random | torch.Generator


def dump_generator(generator: Generator) -> bytes:
    """Its state, in bytes that are equal for as long as the state is."""
    return pickle.dumps(bytes(generator.get_state().numpy()) if isinstance(generator, torch.Generator) else generator)


class WorkerGenerators:
    """Each goes on from batch to batch, and no two workers' are alike. The first worker's start as the learner's."""

    def __init__(self, worker_index: int) -> None:
        self._worker_index = worker_index
        self._learner_states: dict[int, bytes] = {}
        self.by_number: dict[int, Generator] = {}

    def follow(self, states: Mapping[int, bytes]) -> None:
        """Start anew from each that the learner has seeded or drawn from, without repeating the learner's numbers."""
        for number, state in states.items():
            if state != self._learner_states.get(number):
                self.by_number[number] = _derive(state, self._worker_index + (number in self._learner_states))
                self._learner_states[number] = state


def _derive(state: bytes, stream: int) -> Generator:
    """Stream 0 is the dumped generator itself. Any other is seeded from a draw of it and the stream's number."""
    generator = pickle.loads(state)
    if is_torch := isinstance(generator, bytes):
        generator = torch.Generator().set_state(torch.frombuffer(bytearray(generator), dtype=torch.uint8))
    if not stream:
        return generator
    drawn = torch.randint(2**62, (), generator=generator) if is_torch else generator.random() * 2**53
    seeds = np.random.SeedSequence([int(drawn), stream])
    if isinstance(generator, np.random.Generator):
        return np.random.Generator(type(generator.bit_generator)(seeds))
    (generator.manual_seed if is_torch else generator.seed)(int(seeds.generate_state(1)[0]))
    return generator
