"""Settings for the whole test run."""

import gc


def pytest_collection_finish():
    # Each full collection would otherwise walk all that torch and TorchRL made on import.
    gc.freeze()
