"""With ``sync=False`` nobody waits, and nothing is lost."""

import time
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.data import LazyTensorStorage, ReplayBuffer

import torchrl_devicekit as dk
from tests.collect import parts
from tests.collect.parts import IDS, assert_on, short_env
from tests.collect.test_resume import through_a_file
from tests.collect.workers import worker_checks


class Paced(gym.Env):
    """Observes its tag and its number of steps, and never ends."""

    observation_space = gym.spaces.Box(0, np.inf, (2,), np.float64)
    action_space = gym.spaces.Box(-100, 100, (1,))

    def __init__(self, tag, delay):
        self.tag, self.delay = tag, delay

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.array([self.tag, 0.0]), {}

    def step(self, action):
        time.sleep(self.delay)
        self.steps += 1
        return np.array([self.tag, self.steps]), 0.0, False, False, {}


def paced(tag, delay=0.0, device="cpu"):
    normalizer = dk.NormalizeObservation(["observation"], ["normalized"])
    return dk.make_env(Paced(tag, delay), device=device, transforms=[normalizer])


def start(build, policy=None, workers=3, **options):
    options = {"create_env_kwargs": [{"tag": tag} for tag in range(workers)], "frames_per_batch": 10, **options}
    return build(paced, policy, workers=workers, sync=False, **options)


def constant(value):
    network = nn.Linear(2, 1)
    nn.init.zeros_(network.weight), nn.init.constant_(network.bias, value)
    return TensorDictModule(network, ["observation"], ["action"])


def assert_unbroken(steps, workers):
    for tag in range(workers):
        own = steps[steps["observation"][:, 0] == tag]
        assert own["observation"][:, 1].tolist() == list(range(len(own))) and len(own[IDS].unique()) == 1
    assert len(steps[IDS].unique()) == workers


@pytest.mark.one_device
def test_a_slow_worker_holds_nobody_up_and_each_frame_counts_once(accelerator, in_processes):
    keywords = [{"tag": tag, "delay": delay, "device": accelerator} for tag, delay in enumerate([0, 0.2])]
    collector = start(in_processes, constant(1).to(accelerator), 2, create_env_kwargs=keywords, total_frames=120)
    batches = list(collector)
    assert [batch.shape for batch in batches] == [(10,)] * 12
    assert_on(batches[0], accelerator)
    assert_unbroken(steps := torch.cat(batches).cpu(), 2)
    assert 0 < steps["observation"][:, 0].sum() < 60
    seen = torch.cat([torch.tensor([[0.0, 0.0], [1.0, 0.0]]), steps["next", "observation"]]).double()
    moments = collector.env.transform[0].moments["observation"]
    assert moments.count == 122
    np.testing.assert_allclose([moments.center, moments.variance], [seen.mean(0), seen.var(0, correction=0)])


def test_a_batch_is_at_most_one_of_its_worker_s_batches_behind(pooled):
    collector, last = start(pooled, policy := constant(0)), {}
    for update in range(9):
        batch = collector.next()
        tag = batch["observation"][0, 0].item()
        assert batch["action"].unique().tolist() == [last.get(tag, 0)]
        last[tag] = update
        nn.init.constant_(policy.module.bias, update + 1)


@pytest.mark.parametrize("random_frames", [10, 50])
def test_the_warm_up_and_the_replay_buffer(pooled, random_frames):
    buffer = ReplayBuffer(storage=LazyTensorStorage(200))
    collector = start(pooled, constant(0), total_frames=100, init_random_frames=random_frames, replay_buffer=buffer)
    assert list(collector) == [None] * 10
    assert buffer[:]["action"].count_nonzero() == random_frames
    assert_unbroken(buffer[:], 3)


def test_attributes_are_reached_while_batches_are_under_way(pooled):
    collector = start(pooled)
    batches = [collector.next()]
    assert collector.env.get_attr("tag") == (0, 1, 2)
    collector.env.set_attr("delay", [0.001, 0.002, 0.003])
    assert collector.env.get_attr("delay") == (0.001, 0.002, 0.003)
    assert_unbroken(torch.cat(batches + [collector.next() for _ in range(5)]), 3)


def test_a_batch_of_envs_keeps_its_trajectories_apart(pooled):
    make = partial(short_env, "cpu", num_envs=2, max_steps=3)
    collector = pooled(make, parts.deterministic(make()), 2, sync=False, frames_per_batch=8, total_frames=48)
    steps = torch.cat(batches := list(collector), -1)
    assert batches[0].shape == collector.fake_tensordict().shape == (2, 4)
    for each in steps[IDS].unique():
        counts = steps["step_count"][steps[IDS] == each].flatten().tolist()
        assert counts == list(range(len(counts)))


@pytest.mark.parametrize("way", ["reset", "load"])
def test_no_old_episode_follows_a_reset_or_a_load(pooled, way):
    collector = start(pooled)
    before = torch.cat([collector.next() for _ in range(4)])
    state = through_a_file(collector.state_dict())
    collector.reset() if way == "reset" else collector.load_state_dict(state)
    assert_unbroken(after := torch.cat([collector.next() for _ in range(6)]), 3)
    assert after[IDS].min() > before[IDS].max() and collector.state_dict()["frames"] == 100


def test_a_killed_worker_is_an_error():
    worker_checks.check_a_killed_worker(torch.device("cpu"), sync=False)


@pytest.mark.parametrize(("options", "word"), [({"workers": 2, "resumable": True}, "timing"), ({}, "workers is 0")])
def test_what_it_refuses(options, word):
    with pytest.raises(dk.DeviceKitError, match=word):
        dk.make_collector(paced, None, frames_per_batch=10, sync=False, **options)
