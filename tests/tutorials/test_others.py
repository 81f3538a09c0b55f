import re

import numpy as np
import pytest
import torch

import torchrl_devicekit as dk
from tests import zoo
from tests.tutorials.running import run, shrink
from tutorials import td3_small_actions as td3


def last_number(line):
    return float(line.rpartition(" ")[2])


def test_td3_learns(capsys, updates):
    *_, before, after = run("td3_small_actions", capsys, "--device", "cpu", "--total-frames", 800)
    # Standing still gives about -15, and the best policy about -1.
    assert last_number(before) < -10
    assert last_number(after) > -4
    assert [update.reason for update in updates] == ["the loss is recorded"] * 2


@pytest.mark.parametrize("accelerator, dtype", [("mps", "int8"), ("cuda", "float16")], indirect=["accelerator"])
def test_td3_runs_on_a_device_with_each_dtype(accelerator, dtype, capsys, monkeypatch):
    shrink(monkeypatch, td3, random_frames=10, frames_per_batch=10, updates_per_batch=2, lr=0.1)
    first, *_, before, after = run("td3_small_actions", capsys, "--dtype", dtype, "--total-frames", 20)
    assert first == f"the env takes {dtype}; the policy gives torch.float32 on {accelerator}"
    assert last_number(before) != last_number(after)


@pytest.mark.one_device
def test_td3_trains_on_images_with_3200_int8_actions(accelerator):
    torch.manual_seed(0)
    simulator = zoo.ZOO["int8_action_3200"]()
    env = dk.make_env(simulator, seed=0)
    networks = td3.build_networks(env)
    before = [next(network.parameters()).detach().clone() for network in networks]
    sizes = {"total_frames": 32, "random_frames": 16, "frames_per_batch": 16, "updates_per_batch": 2, "batch_size": 8}
    td3.train(env, *networks, td3.Options(**sizes))
    weights = next(networks[0].parameters())
    assert weights.device == accelerator
    assert weights.isfinite().all()
    assert not torch.equal(weights, before[0])
    assert len(simulator.actions) >= 32
    assert {action.dtype for action in simulator.actions} == {np.dtype(np.int8)}


def test_the_recurrent_policy_remembers_and_opens_no_locked_door(capsys):
    output = run("recurrent_masked", capsys, "--device", "cpu")
    assert last_number(output[-1]) > 3.5  # Without memory at most 1 + 4 / 3.


def test_the_recurrent_policy_keeps_its_memory_on_the_device(accelerator, capsys):
    *batches, _ = run("recurrent_masked", capsys, "--total-frames", 640)
    assert [line.endswith(f"memory on {accelerator}") for line in batches] == [True, True]


def test_the_budget_tells_the_two_drivers_apart(accelerator, capsys):
    pattern = rf"\w+: distance (.*), return (.*), cost (.*), over budget (.*) of 12 episodes, on {accelerator}"
    reckless, careful = ([*map(float, re.fullmatch(pattern, line).groups())] for line in run("safety_budget", capsys))
    assert (reckless[3], careful[3]) == (12, 0)
    assert reckless[1] < careful[1] == careful[0]
    for distance, _, cost, _ in (reckless, careful):  # Twenty steps at 0.5 are free.
        assert distance == pytest.approx(10 + cost, abs=0.06)
