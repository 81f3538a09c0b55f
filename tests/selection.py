"""Two marks that leave out cases which repeat others. ``--exhaustive`` runs every case, and so does a real device.

``--accelerator-only``, for scripts/hardware, keeps only the tests that take the device, and those pairwise.
"""

from collections import defaultdict
from itertools import combinations

from torchrl_devicekit.testing import is_present

MARKS = (
    "one_device: the code under test is the same on all devices, so of the simulated ones only MPS runs it",
    "pairwise: of the product of the parameters, run cases in which every two values meet; on CUDA, each value once",
)


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="also run what pairwise and one_device leave out")
    parser.addoption("--accelerator-only", action="store_true", help="run a quick choice of the accelerator's tests")


def pytest_configure(config):
    for mark in MARKS:
        config.addinivalue_line("markers", mark)


def pytest_collection_modifyitems(config, items):
    if config.getoption("exhaustive"):
        return
    is_quick = config.getoption("accelerator_only")
    # MPS refuses the most, so it gets the most cases. A Mac cannot simulate it.
    second_device = "mps" if is_present("mps") else "cuda"
    second_device = None if is_quick else second_device
    left_out, products = set(), defaultdict(list)
    for item in items:
        takes_device = "accelerator" in getattr(item, "fixturenames", ())
        if is_quick and not takes_device:
            left_out.add(item)
            continue
        if not hasattr(item, "callspec") or (takes_device and config.getoption("--accelerator") and not is_quick):
            continue
        device = item.callspec.params.get("accelerator") or item.callspec.params.get("simulation")
        if item.get_closest_marker("one_device") and device == second_device:
            left_out.add(item)
        elif item.get_closest_marker("pairwise"):
            products[item.function, device].append(item)
    for (_, device), cases in products.items():
        left_out |= set(cases) - choose_cases(cases, 1 if device == second_device else 2)
    config.hook.pytest_deselected(items=[item for item in items if item in left_out])
    items[:] = [item for item in items if item not in left_out]


def choose_cases(cases, size):
    """Return few of ``cases`` that still have every combination of up to ``size`` values that any of them has."""
    covers = {case: list_combinations(case, size) for case in cases}
    missing, chosen = set().union(*covers.values()), set()
    while missing:
        best = max(cases, key=lambda case: len(covers[case] & missing))
        chosen.add(best)
        missing -= covers[best]
    return chosen


def list_combinations(case, size):
    values = [(name, id(value)) for name, value in case.callspec.params.items()]  # Not every value has a hash.
    return {part for length in range(1, size + 1) for part in combinations(values, length)}
