"""The pytest plugin, as another project meets it: found by its entry point, in a run of its own."""

import re
from types import SimpleNamespace

import pytest
import torch

from torchrl_devicekit.testing.device import lifecycle

pytest_plugins = ["pytester"]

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


def list_outcomes(result):
    return dict(re.findall(r"::test_(\S+) ([A-Z]+)", str(result.stdout)))


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs ``TESTS`` in this process, on a machine that has MPS or no accelerator."""

    def run(*options, has_mps, real=False):
        monkeypatch.setitem(lifecycle._PROBES, "mps", lambda: has_mps)
        monkeypatch.setitem(lifecycle._PROBES, "cuda", lambda: False)
        monkeypatch.setattr(torch.mps, "device_count", lambda: int(has_mps))
        (path := tmp_path / f"{tmp_path.name}.py").write_text(TESTS.format(real=real))
        # Not through pytester, which forgets the modules that a run imports: the simulated device must load once.
        code = pytest.main(["-v", "-rs", "--import-mode=importlib", f"--rootdir={tmp_path}", *options, str(path)])
        stdout, stderr = capsys.readouterr()
        return SimpleNamespace(code=code, stdout=stdout, stderr=stderr)

    return run


def test_it_costs_nothing_and_leaves_other_fixtures_of_its_names_alone(pytester):
    pytester.makepyfile(
        """
        import sys, pytest
        @pytest.fixture
        def accelerator(): return "theirs"
        def test_it(accelerator):
            assert accelerator == "theirs"
            assert "torchrl_devicekit.testing.plugin" in sys.modules
            assert "torch" not in sys.modules
        """
    )
    assert list_outcomes(pytester.runpytest_subprocess("-v", timeout=300)) == {"it": "PASSED"}


def test_each_kind_is_simulated(run):
    tests = ["accelerator[mps]", "accelerator[cuda]", "simulation[mps]", "simulation[cuda]", "one_kind[cuda]"]
    assert list_outcomes(run(has_mps=False)) == dict.fromkeys([*tests, "afterwards"], "PASSED")


def test_a_kind_that_is_present_is_skipped_with_the_option_named(run):
    result = run("-k", "mps", has_mps=True)
    assert list_outcomes(result) == {"accelerator[mps]": "SKIPPED", "simulation[mps]": "SKIPPED"}
    assert "--accelerator=mps" in result.stdout


def test_the_option_hands_out_the_real_device(run):
    result = run("--accelerator=mps", "-k", "not simul", has_mps=True, real=True)
    assert list_outcomes(result) == {"accelerator[mps]": "PASSED", "one_kind[cuda]": "SKIPPED", "afterwards": "PASSED"}


@pytest.mark.parametrize(("name", "message"), [("mps", "no such device"), ("abacus", "not a torch device")])
def test_the_option_is_an_error_without_the_device(run, name, message):
    result = run(f"--accelerator={name}", has_mps=False)
    assert result.code == pytest.ExitCode.USAGE_ERROR and message in result.stderr
