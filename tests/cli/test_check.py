"""``devicekit check``."""

import json
import re
from pathlib import Path

import gymnasium
import pytest
import torch

from torchrl_devicekit.testing import is_present

ENVS = """
    import os

    import gymnasium
    import torch

    import torchrl_devicekit as dk

    print("importing")

    class Noisy(gymnasium.Wrapper):
        def step(self, action):
            print("from Python")
            os.write(1, b"from C\\n")
            return super().step(action)

    def noisy():
        return Noisy(gymnasium.make("CartPole-v1"))

    def broken():
        return torch.zeros(3, dtype=torch.float64, device=dk.detect_device())

    def wild(observation):
        return observation[:1] * 0 + 5
"""


@pytest.fixture(autouse=True)
def users_module(write, monkeypatch):
    write("my_envs.py", ENVS)
    monkeypatch.delenv("TORCHRL_DEVICEKIT_DEVICE", raising=False)


def test_a_sound_id_exits_with_0(devicekit):
    code, out, _ = devicekit("check", "CartPole-v1", "--steps", "10", "--device", "cpu")
    assert code == 0
    assert out.startswith("Checked CartPole-v1 on real cpu\n")
    assert out.splitlines()[-1].startswith("OK on real cpu")


@pytest.mark.parametrize("name", ["my_envs:broken", "my_envs.py:broken"])
def test_a_fault_exits_with_1_and_is_shown_at_its_line(devicekit, name):
    code, out, err = devicekit("check", name)
    assert code == 1
    assert "error [float64]" in out and "  at:       my_envs.py:20\n" in out
    assert "Traceback" not in out + err


def test_json_is_alone_on_stdout_though_the_env_prints(devicekit):
    code, out, err = devicekit("check", "my_envs:noisy", "--json", "--steps", "10")
    report = json.loads(out)
    assert (code, report["ok"], report["env"], report["findings"]) == (0, True, "my_envs:noisy", [])
    assert {"importing", "from Python", "from C"} <= set(err.splitlines())


def test_a_policy_is_checked_too(devicekit):
    code, out, _ = devicekit("check", "Pendulum-v1", "--policy", "my_envs:wild", "--steps", "2", "--json")
    assert (code, [finding["code"] for finding in json.loads(out)["findings"]]) == (1, ["illegal-action"])


def test_a_module_may_register_the_id(devicekit, write, monkeypatch):
    monkeypatch.setitem(gymnasium.registry, "Mine-v0", None)
    del gymnasium.registry["Mine-v0"]
    write("mine.py", "import gymnasium\ngymnasium.register('Mine-v0', 'gymnasium.envs.classic_control:CartPoleEnv')")
    code, out, _ = devicekit("check", "mine:Mine-v0", "--steps", "10")
    assert code == 0 and out.startswith("Checked mine:Mine-v0")


def test_a_module_may_build_its_env_on_the_device_as_it_loads(devicekit, write):
    write("built.py", "import torchrl_devicekit as dk\nenv = dk.make_env('CartPole-v1', device='mps')")
    code, out, _ = devicekit("check", "built:env", "--steps", "10", "--json")
    assert (code, json.loads(out)["findings"]) == (0, [])


@pytest.mark.parametrize(
    ("argv", "words"),
    [
        (["Pendulm-v1"], "Pendulum"),
        (["no_such_module:make"], "No module named 'no_such_module'"),
        (["no_such_file.py:make"], "no such file"),
        (["my_envs.py"], "my_envs.py:make_env"),
        (["quiet:nosy"], "It defines: make"),
        (["quiet:make"], "returned None"),
        (["quiet:"], "no attribute ''"),
        (["needs_more:make"], "needs_more.py:1"),
        (["NeedsExtra-v0"], "needs a package that is missing"),
        (["CartPole-v1", "--device", "tpu"], "cannot be checked"),
        (["CartPole-v1", "--policy", "quiet"], "expected module:name"),
    ],
)
def test_a_bad_name_gets_one_line(devicekit, write, monkeypatch, argv, words):
    write("quiet.py", "def make(): pass")
    write("needs_more.py", "import no_such_package")
    spec = gymnasium.envs.registration.EnvSpec("NeedsExtra-v0", "no_such_package:Env")
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    code, out, err = devicekit("check", *argv)
    assert (code, out, len(err.splitlines())) == (2, "", 1)
    assert words in err


@pytest.mark.skipif(is_present("mps"), reason="The docs show a simulated device.")
@pytest.mark.skipif(torch.__version__ < "2.13", reason="the docs show the report that torch 2.13 and later give")
def test_the_report_in_the_docs_is_real(devicekit, write):
    docs = (Path(__file__).parents[2] / "docs" / "check.md").read_text()
    source, shown = re.search(r"`my_env.py`:\s+```python\n(.*?)```\s+```console\n.*?\n(.*?)```", docs, re.S).groups()
    write("my_env.py", source)
    assert devicekit("check", "my_env:make")[:2] == (1, shown)
