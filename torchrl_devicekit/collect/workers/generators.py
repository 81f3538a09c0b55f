"""A worker's own random generators, made from the learner's."""

from __future__ import annotations

import pickle
import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch


class Generators:
    """Each goes on from batch to batch, and no two workers' are alike. The first worker's start as the learner's."""

    def __init__(self, worker: int) -> None:
        self._worker = worker
        self._states: dict[int, bytes] = {}
        self.own: dict[int, Any] = {}

    def follow(self, states: Mapping[int, bytes]) -> None:
        """Start anew from each that the learner has seeded or drawn from, without repeating the learner's numbers."""
        for number, state in states.items():
            if state != self._states.get(number):
                self.own[number] = _branch(pickle.loads(state), self._worker + (number in self._states))
                self._states[number] = state


def _branch(generator: Any, index: int) -> Any:
    if isinstance(generator, bytes):
        generator = torch.Generator().set_state(torch.frombuffer(bytearray(generator), dtype=torch.uint8))
    if not index:
        return generator
    if isinstance(generator, torch.Generator):
        drawn = int(torch.randint(2**62, (), generator=generator))
    else:
        drawn = int(generator.random() * 2**53)
    seeds = np.random.SeedSequence([drawn, index])
    if isinstance(generator, np.random.Generator):
        return np.random.Generator(type(generator.bit_generator)(seeds))
    seed = int(seeds.generate_state(1)[0])
    if isinstance(generator, torch.Generator):
        return generator.manual_seed(seed)
    assert isinstance(generator, (np.random.RandomState, random.Random))
    generator.seed(seed)
    return generator
