"""The pytest plugin: the ``accelerator`` and ``simulation`` fixtures. It imports torch only when a test uses one."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

import pytest

from torchrl_devicekit import testing

if TYPE_CHECKING:
    import torch

_SIMULATED = ("mps", "cuda")


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("devicekit").addoption(
        "--accelerator",
        dest="devicekit_accelerator",
        metavar="DEVICE",
        help="run the tests that use the accelerator fixture on this real device (mps, cuda, cuda:1, xpu, ...), "
        "not on simulated MPS and CUDA",
    )


def pytest_sessionstart(session: pytest.Session) -> None:
    if name := session.config.getoption("devicekit_accelerator"):
        _real_device(name)


@pytest.hookimpl(trylast=True)
def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    real = metafunc.config.getoption("devicekit_accelerator")
    for fixture, kinds in (("accelerator", [real] if real else _SIMULATED), ("simulation", _SIMULATED)):
        if _uses_ours(metafunc, fixture) and not _parametrizes(metafunc, fixture):
            metafunc.parametrize(fixture, kinds, indirect=True)


def _uses_ours(metafunc: pytest.Metafunc, fixture: str) -> bool:
    """Other projects have fixtures of these names, and the plugin is loaded in their runs too."""
    return f"_devicekit_{fixture}" in metafunc.fixturenames


def _parametrizes(metafunc: pytest.Metafunc, fixture: str) -> bool:
    for mark in metafunc.definition.iter_markers("parametrize"):
        names = mark.args[0] if mark.args else mark.kwargs["argnames"]
        if fixture in (names.replace(" ", "").split(",") if isinstance(names, str) else names):
            return True
    return False


def _real_device(name: str) -> torch.device:
    import torch

    try:
        device = torch.device(name)
    except RuntimeError:
        raise pytest.UsageError(f"--accelerator={name}: not a torch device. Name one such as mps or cuda.") from None
    index = device.index or 0
    if device.type == "cpu":
        raise pytest.UsageError("--accelerator=cpu: the CPU is no accelerator. Name one such as mps or cuda.")
    if not testing.is_present(device.type) or index >= getattr(torch, device.type).device_count():
        raise pytest.UsageError(
            f"--accelerator={name}: this machine has no such device. Drop the option to run on simulated ones."
        )
    return torch.device(device.type, index)


def _simulate(kind: str) -> AbstractContextManager[testing.Simulation]:
    if testing.is_present(kind):
        pytest.skip(f"{kind} is really present, so it cannot be simulated; --accelerator={kind} runs tests on it")
    return testing.simulate(kind)


@pytest.fixture
def _devicekit_accelerator() -> None:
    """Marks the tests that use this plugin's ``accelerator``."""


@pytest.fixture
def _devicekit_simulation() -> None:
    """Marks the tests that use this plugin's ``simulation``."""


@pytest.fixture
def accelerator(request: pytest.FixtureRequest, _devicekit_accelerator: None) -> Iterator[torch.device]:
    """Run a test on simulated MPS and then on simulated CUDA, or on the real device that ``--accelerator`` names.

    Yields:
        The ``torch.device``.
    """
    if real := request.config.getoption("devicekit_accelerator"):
        device = _real_device(real)
        if request.param not in (real, device.type):
            pytest.skip(f"this test is for {request.param}, and --accelerator names {real}")
        yield device
    else:
        with _simulate(request.param) as sim:
            yield sim.device


@pytest.fixture
def simulation(request: pytest.FixtureRequest, _devicekit_simulation: None) -> Iterator[testing.Simulation]:
    """Run a test on simulated MPS and then on simulated CUDA, whatever ``--accelerator`` says.

    Yields:
        The ``Simulation``, whose ``counts`` show the test's transfers.
    """
    with _simulate(request.param) as sim:
        yield sim
