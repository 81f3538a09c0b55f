"""The recipes of docs/development.md work as they stand on the page."""

import re
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.wrappers import TransformObservation, TransformReward
from torchrl.envs import BinarizeReward

import torchrl_devicekit as dk
from torchrl_devicekit.check.observe.events import Output
from torchrl_devicekit.check.rules import RULES
from torchrl_devicekit.engine import stages
from torchrl_devicekit.factory import libraries

PAGE = Path(__file__).parents[1] / "docs" / "development.md"


def run_recipe(title):
    """Run the code under a recipe's heading, and return the names that it defines."""
    section = PAGE.read_text(encoding="utf-8").split(f"\n### {title}\n")[1].split("\n##")[0]
    names = {"__name__": "recipe"}
    exec(compile("\n".join(re.findall(r"```python\n(.*?)```", section, re.DOTALL)), str(PAGE), "exec"), names)
    return names


@pytest.mark.parametrize("side", ["host", "device"])
def test_add_a_fast_path(mps, monkeypatch, side):
    def make(transform):
        shifted = TransformReward(gymnasium.make("Pendulum-v1"), lambda reward: reward + 4)  # Rewards of both signs.
        if side == "host":
            return dk.make_env(shifted, transforms=[transform], seed=0)
        return dk.make_env(shifted, seed=0).append_transform(transform)

    def roll_out(env):
        torch.manual_seed(0)
        return env.rollout(30)["next", "reward"].cpu()

    fallback = make(BinarizeReward())
    assert fallback.lean is None
    expected = roll_out(fallback)
    monkeypatch.setattr(stages, "_FAST_PATHS", dict(stages._FAST_PATHS))  # The recipe registers in this copy.
    run_recipe("Add a fast path")
    fast = make(BinarizeReward())
    assert fast.lean is not None and make(BinarizeReward(out_keys=["won"])).lean is None
    torch.testing.assert_close(roll_out(fast), expected)
    assert expected.unique().tolist() == [0, 1]


@pytest.mark.parametrize("options", [{}, {"num_envs": 3}, {"num_envs": 3, "parallel": 2}])
def test_add_an_env_library(mps, monkeypatch, options):
    monkeypatch.setattr(libraries, "_LIBRARIES", list(libraries._LIBRARIES))  # The recipe registers in this copy.
    walk = run_recipe("Add an env library")["Walk"]
    env = dk.make_env(walk, seed=5, **options)
    data = env.rollout(2).cpu().reshape(-1, 2)
    assert env.lean is not None and len(data) == options.get("num_envs", 1)
    for index, steps in enumerate(data):
        (plain := walk()).start(5 + index)
        for step in steps:
            assert step["position"].item() == np.float32(plain.position)
            assert step["next", "reward"].item() == np.float32(plain.move(step["action"].item()))
    env.close()
    with pytest.raises(dk.DeviceKitError, match="frame_skip applies to"):
        dk.make_env(walk, frame_skip=2)


def test_add_a_checker_rule(monkeypatch):
    def check(number):
        space = gymnasium.spaces.Box(0, 2**30, (1,), np.int64)
        env = TransformObservation(
            gymnasium.make("Pendulum-v1", max_episode_steps=2), lambda _: np.array([number]), space
        )
        return [(found.code, found.severity, found.key) for found in dk.check_env(env, device="cpu", steps=4).findings]

    assert check(2**25) == []
    monkeypatch.setitem(RULES, Output, list(RULES[Output]))  # The recipe registers in this copy.
    run_recipe("Add a checker rule")
    assert (check(2**25), check(2**24)) == ([("precision-loss", "warning", "observation")], [])
