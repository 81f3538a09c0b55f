"""What the one serial and the one parallel batch do for every library."""

import multiprocessing
import subprocess
import sys
from functools import partial

import gymnasium
import pytest
import torch

import torchrl_devicekit as dk
from tests.runs import assert_same
from torchrl_devicekit.libs.common import parallel
from torchrl_devicekit.processes import pickling


def spread():
    return pytest.importorskip("mpe2.simple_spread_v4").parallel_env()


def tictactoe():
    return pytest.importorskip("pettingzoo.classic.tictactoe_v3").env()


def cartpole():
    return pytest.importorskip("dm_control.suite").load("cartpole", "balance")


def pool():
    return pytest.importorskip("envpool").make("CartPole-v1", env_type="gymnasium", num_envs=2)


def navigation():
    return pytest.importorskip("vmas").make_env("navigation", num_envs=2, continuous_actions=False)


SERIAL, PARALLEL = {"num_envs": 2}, {"num_envs": 2, "parallel": 1}


@pytest.mark.parametrize("categorical", [False, True])
@pytest.mark.parametrize(
    ("source", "options"),
    [
        *((source, options) for source in ("CartPole-v1", spread) for options in ({}, SERIAL, PARALLEL)),
        (tictactoe, SERIAL),
        (cartpole, SERIAL),
        (partial(gymnasium.make_vec, "CartPole-v1", 2, "sync"), {}),
        (pool, {}),
        (navigation, {}),
    ],
)
def test_a_bad_action_has_its_code_and_changes_nothing(source, options, categorical):
    if source in (spread, tictactoe, cartpole):
        source()  # Skips here, and not in a child.
    env = dk.make_env(source, device="cpu", categorical_action_encoding=categorical, **options)
    good = env.rand_action(env.reset())
    env.set_seed(0)
    expected = env.step(env.reset().update(good.select(*env.action_keys)))["next"]
    env.set_seed(0)
    start, bad = env.reset(), good.select(*env.action_keys).clone()
    for key in env.action_keys:
        bad[key].fill_(torch.nan if bad[key].is_floating_point() else 99 * categorical)
    with pytest.raises(dk.DeviceKitError) as raised:
        env.step(start.clone().update(bad))
    assert raised.value.code == "bad-action"
    assert_same(env.step(start.update(good.select(*env.action_keys)))["next"], expected)
    env.close()


def test_a_dropped_batch_ends_its_children():
    before = set(multiprocessing.active_children())
    batch = dk.GymnasiumEnv("CartPole-v1", **PARALLEL).runner.__dict__.pop("batch")
    assert set(multiprocessing.active_children()) > before
    del batch
    assert set(multiprocessing.active_children()) <= before


CHILD = """
import pickle, sys
import numpy as np
import torchrl_devicekit.processes.serving

for make in pickle.load(sys.stdin.buffer):
    child = make()
    child.start()
    child.batch.reset({0: 0}, None)
    child.batch.step([0], [np.zeros(1, int)])
assert "torch" not in sys.modules
"""


def test_what_a_child_runs_for_gymnasium_imports_no_torch(monkeypatch):
    sent = []

    def keep(makers, **options):
        sent.extend(makers)
        raise InterruptedError

    monkeypatch.setattr(parallel, "Processes", keep)
    for source in ("CartPole-v1", partial(gymnasium.make, "CartPole-v1")):
        with pytest.raises(InterruptedError):
            dk.make_env(source, device="cpu", num_envs=1, parallel=True, frame_skip=2)
    subprocess.run([sys.executable, "-c", CHILD], input=pickling.dumps(sent), check=True)
