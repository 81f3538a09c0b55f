"""The pytest plugin, as another project meets it: found by its entry point, in a run of its own."""

import os
import re
import subprocess
import sys

import pytest

# Makes a machine of known hardware out of any machine.
HARDWARE = """
import torch
from torchrl_devicekit.testing.device import lifecycle

lifecycle._PROBES.update(mps=lambda: {mps}, cuda=lambda: False)
torch.mps.device_count = lambda: int({mps})
"""

TESTS = """
import pytest
from torchrl_devicekit.testing import active

def test_accelerator(accelerator):
    assert accelerator.index == 0
    assert (active() is None) == {real}

def test_simulation(simulation):
    assert simulation is active()

@pytest.mark.parametrize("accelerator", ["cuda"], indirect=True)
def test_one_kind(accelerator):
    assert accelerator.type == "cuda"

def test_afterwards():
    assert active() is None
"""


@pytest.fixture
def run(tmp_path):
    def run(tests, *options, conftest=""):
        (tmp_path / "pytest.ini").write_text("[pytest]")
        (tmp_path / "conftest.py").write_text(conftest)
        (tmp_path / "test_it.py").write_text(tests)
        command = [sys.executable, "-m", "pytest", "-v", "-rs", *options]
        environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300)
        result.outcomes = dict(re.findall(r"::test_(\S+) ([A-Z]+)", result.stdout))
        return result

    return run


def test_it_costs_nothing_and_leaves_other_fixtures_of_its_names_alone(run):
    result = run(
        "import sys, pytest\n"
        "@pytest.fixture\n"
        "def accelerator(): return 'theirs'\n"
        "def test_it(accelerator):\n"
        "    assert accelerator == 'theirs'\n"
        "    assert 'torchrl_devicekit.testing.plugin' in sys.modules\n"
        "    assert 'torch' not in sys.modules\n"
    )
    assert result.outcomes == {"it": "PASSED"}, result.stdout


def test_each_kind_is_simulated(run):
    result = run(TESTS.format(real=False), conftest=HARDWARE.format(mps=False))
    tests = ["accelerator[mps]", "accelerator[cuda]", "simulation[mps]", "simulation[cuda]", "one_kind[cuda]"]
    assert result.outcomes == dict.fromkeys([*tests, "afterwards"], "PASSED"), result.stdout


def test_a_kind_that_is_present_is_skipped_with_the_option_named(run):
    result = run(TESTS.format(real=False), "-k", "mps", conftest=HARDWARE.format(mps=True))
    assert result.outcomes == {"accelerator[mps]": "SKIPPED", "simulation[mps]": "SKIPPED"}, result.stdout
    assert "--accelerator=mps" in result.stdout


def test_the_option_hands_out_the_real_device(run):
    result = run(TESTS.format(real=True), "--accelerator=mps", "-k", "not simul", conftest=HARDWARE.format(mps=True))
    expected = {"accelerator[mps]": "PASSED", "one_kind[cuda]": "SKIPPED", "afterwards": "PASSED"}
    assert result.outcomes == expected, result.stdout


@pytest.mark.parametrize(("name", "message"), [("mps", "no such device"), ("abacus", "not a torch device")])
def test_the_option_is_an_error_without_the_device(run, name, message):
    result = run(TESTS.format(real=True), f"--accelerator={name}", conftest=HARDWARE.format(mps=False))
    assert result.returncode == pytest.ExitCode.USAGE_ERROR
    assert message in result.stderr
