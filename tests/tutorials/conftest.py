import pytest

from tests.tutorials.running import watch_updates


@pytest.fixture
def updates(monkeypatch):
    """The updates that a tutorial has called."""
    called = set()
    watch_updates(monkeypatch, lambda update, minibatch: called.add(update))
    return called
