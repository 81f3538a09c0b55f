"""Settings for the whole test run."""

import gc

import pytest

from torchrl_devicekit.testing import is_present, simulate

pytest_plugins = ["tests.selection"]


def pytest_configure():
    # Specs and tensordicts are many small objects, which the default of 700 has the collector walk too often.
    gc.set_threshold(20_000)


def pytest_collection_finish():
    # Each full collection would otherwise walk all that torch and TorchRL made on import.
    gc.freeze()


@pytest.fixture
def mps():
    """Simulated MPS, for a test that need not run on every device."""
    if is_present("mps"):
        pytest.skip("A real mps device cannot be simulated.")
    with simulate("mps") as simulation:
        yield simulation


def pytest_addoption(parser):
    parser.addoption("--require-libraries", action="store_true", help="fail where a missing library would be a skip")


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return judge_skip((yield), collector.config)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return judge_skip((yield), item.config)


def judge_skip(report, config):
    """Say why ``pytest.importorskip`` may have found nothing, or make a failure of it."""
    if report.skipped and isinstance(report.longrepr, tuple) and "could not import" in report.longrepr[2]:
        path, line, reason = report.longrepr
        if config.getoption("require_libraries"):
            report.outcome, report.longrepr = "failed", f"{reason}, and --require-libraries was given"
        else:
            report.longrepr = path, line, f"{reason}; the test extra leaves out what has no wheel for this machine"
    return report
