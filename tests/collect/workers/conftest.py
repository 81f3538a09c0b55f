import pickle

import pytest

import torchrl_devicekit as dk
from torchrl_devicekit.collect import factory
from torchrl_devicekit.collect.workers.worker import Worker
from torchrl_devicekit.processes import pickling


def send(value):
    return pickle.loads(pickling.dumps(value))


class InProcess:
    """Workers that get all through the pickler, without the time that a process takes to start."""

    def __init__(self, sources, options):
        self.workers = [Worker(send(source), **options) for source in sources]

    def call(self, method, arguments):
        return {i: send(getattr(self.workers[i], method)(*send(given))) for i, given in arguments.items()}

    def close(self):
        pass


@pytest.fixture
def pooled(monkeypatch):
    """``make_collector`` with its workers in this process, and ten frames a batch for each."""

    def build(make, policy, workers=1, **options):
        with monkeypatch.context() as patch:
            patch.setattr(factory, "local_pool", InProcess)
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
