import pickle
import random

import numpy as np
import pytest
import torch

import torchrl_devicekit as dk
from torchrl_devicekit.collect import factory
from torchrl_devicekit.processes import pickling


def send(value):
    return pickle.loads(pickling.dumps(value))


def swap_generators(states):
    """Give the global generators these states, and return those that they had."""
    before = random.getstate(), np.random.get_state(), torch.get_rng_state()
    if states is not None:
        random.setstate(states[0]), np.random.set_state(states[1]), torch.set_rng_state(states[2])
    return before


class InProcess:
    """Workers that get all through the pickler and have global generators of their own, but start no process."""

    def __init__(self, makers):
        self.generators, self.answers = {}, {}
        self.workers = [self.run(index, send(make)) for index, make in enumerate(makers)]

    def run(self, index, function, *arguments):
        learner = swap_generators(self.generators.get(index))
        try:
            return function(*arguments)
        finally:
            self.generators[index] = swap_generators(learner)

    def send(self, index, method, *arguments):
        self.answers[index] = send(self.run(index, getattr(self.workers[index], method), *send(arguments)))

    def receive(self):
        answers, self.answers = self.answers, {}
        return answers

    def close(self):
        for worker in self.workers:
            worker.close()


@pytest.fixture
def pooled(monkeypatch):
    """``make_collector`` with its workers in this process, and ten frames a batch for each."""

    def build(make, policy, workers=1, **options):
        with monkeypatch.context() as patch:
            patch.setattr(factory, "Processes", InProcess)
            return dk.make_collector(make, policy, workers=workers, **{"frames_per_batch": 10 * workers, **options})

    return build


@pytest.fixture
def in_processes():
    """``make_collector``, whose workers end with the test."""
    collectors = []

    def build(make, policy, workers=1, **options):
        options = {"frames_per_batch": 10 * workers, **options}
        collectors.append(dk.make_collector(make, policy, workers=workers, **options))
        return collectors[-1]

    yield build
    for collector in collectors:
        collector.shutdown()
