"""``devicekit info``, and the command's own usage."""

import subprocess
import sys
from importlib import metadata

import pytest
from torchrl.data import PrioritizedReplayBuffer

from torchrl_devicekit import __version__


def rows(text):
    return dict(line.split(maxsplit=1) for line in text.splitlines() if line)


def test_info_gives_versions_and_obeys_the_variable(devicekit, monkeypatch):
    monkeypatch.setenv("TORCHRL_DEVICEKIT_DEVICE", "cpu")
    code, out, _ = devicekit("info")
    shown = rows(out)
    assert code == 0
    assert all(shown[name] == metadata.version(name) for name in ("torch", "torchrl", "gymnasium"))
    assert shown["device"] == "cpu, because TORCHRL_DEVICEKIT_DEVICE=cpu"
    assert "float64" in shown["dtypes"].split()


@pytest.mark.parametrize("simulation", ["mps"], indirect=True)
def test_info_on_a_mac_says_what_mps_lacks(simulation, devicekit, monkeypatch):
    monkeypatch.delenv("TORCHRL_DEVICEKIT_DEVICE", raising=False)
    shown = rows(devicekit("info")[1])
    assert shown["device"].startswith("mps") and "first available" in shown["device"]
    assert "float64" in shown["lacks"].split()
    assert "float64" not in shown["dtypes"].split()


def test_info_says_whether_prioritised_replay_works_and_what_to_install(devicekit):
    (line,) = [line for line in devicekit("info")[1].splitlines() if line.startswith("prioritised replay")]
    try:
        PrioritizedReplayBuffer(alpha=0.7, beta=0.5).add(1)
    except RuntimeError:
        assert "C++ extension" in line and f"beside torch {metadata.version('torch')}" in line
        assert "pip install 'torch==2.1" in line or "from its source" in line
    else:
        assert line.endswith(" works")


def test_info_with_a_bad_variable_still_gives_versions(devicekit, monkeypatch):
    monkeypatch.setenv("TORCHRL_DEVICEKIT_DEVICE", "abacus")
    code, out, err = devicekit("info")
    assert (code, len(err.splitlines())) == (2, 1)
    assert "torch" in rows(out) and "abacus" in err


@pytest.mark.parametrize(
    "argv",
    [
        (),
        ("train",),
        ("check",),
        ("check", "CartPole-v1", "--steps", "0"),
        ("run", "script.py"),
        ("run", "--simulate", "tpu", "script.py"),
        ("run", "--simulate", "mps"),
        ("run", "--simulate", "mps", "--"),
    ],
)
def test_bad_usage_gets_one_line(devicekit, argv):
    code, out, err = devicekit(*argv)
    assert (code, out, len(err.splitlines())) == (2, "", 1)


def test_python_m_is_the_same_command_and_starts_without_torch():
    command = [sys.executable, "-X", "importtime", "-m", "torchrl_devicekit", "--version"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout == f"torchrl-devicekit {__version__}\n"
    assert "torch" not in [line.rpartition("|")[2].strip() for line in done.stderr.splitlines()]
