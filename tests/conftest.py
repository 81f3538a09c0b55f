"""Settings for the whole test run."""

import gc

import pytest

from torchrl_devicekit.testing import simulate


def pytest_collection_finish():
    # Each full collection would otherwise walk all that torch and TorchRL made on import.
    gc.freeze()


@pytest.fixture
def mps():
    """Simulated MPS, for a test that need not run on every device."""
    with simulate("mps") as simulation:
        yield simulation
