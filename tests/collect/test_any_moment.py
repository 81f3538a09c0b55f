"""A collector can be saved, paused and used beside other threads at any moment."""

import contextlib
import copy
import os
import signal
import threading
import time
from functools import partial
from pathlib import Path

import gymnasium as gym
import pytest
import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.envs import ExplorationType, GymWrapper, set_exploration_type
from torchrl.envs.utils import exploration_type
from torchrl.modules import ProbabilisticActor, TanhNormal, TruncatedNormal

import torchrl_devicekit as dk
from tests.collect import sample_states
from tests.collect.stateful import false_rows, linear, pendulum
from tests.collect.test_resume import assert_identical, through_a_file


class AtStep(gym.Wrapper):
    """Calls a function at one of its steps."""

    def __init__(self, step, function):
        super().__init__(gym.make("Pendulum-v1"))
        self.left, self.function = step, function

    def step(self, action):
        self.left -= 1
        if self.left == 0:
            self.function()
        return super().step(action)


def buffer(device="cpu"):
    return ReplayBuffer(storage=LazyTensorStorage(100_000, device=device))


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.mark.parametrize("distribution", [TruncatedNormal, TanhNormal])
def test_the_exploration_mode_holds_in_the_collector_s_thread_alone(distribution):
    inside, finished, seen = threading.Event(), threading.Event(), []

    def evaluate():
        seen.append(exploration_type())
        with set_exploration_type(ExplorationType.DETERMINISTIC):
            inside.set()
            finished.wait(30)

    thread = threading.Thread(target=evaluate)
    body = TensorDictModule(nn.Sequential(nn.Linear(3, 2), NormalParamExtractor()), ["observation"], ["loc", "scale"])
    policy = ProbabilisticActor(body, ["loc", "scale"], distribution_class=distribution)
    env = dk.make_env(AtStep(5, lambda: (thread.start(), inside.wait(30))), device="cpu", seed=0)
    batch = dk.make_collector(env, policy, frames_per_batch=50).next()
    finished.set()
    thread.join()
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        greedy = policy(batch.select("observation"))["action"]
    assert torch.isclose(batch["action"], greedy, atol=1e-5).sum() <= 2
    assert seen == [None] and exploration_type() is None


@pytest.mark.parametrize("saved_at", [0, 2, 3])
@pytest.mark.parametrize("resumable", [True, False])
def test_a_state_that_is_saved_in_the_hook_carries_its_batch(accelerator, saved_at, resumable):
    saved = []

    def build(saves):
        def hook(batch):
            batch["mark"] = batch["action"] + 1
            if saves:
                saved.append((through_a_file(collector.state_dict()), copy.deepcopy(rows.state_dict())))

        rows = buffer(accelerator)
        options = {"total_frames": 40, "replay_buffer": rows, "resumable": resumable, "post_collect_hook": hook}
        collector = dk.make_collector(pendulum(), linear(accelerator), frames_per_batch=10, **options)
        return rows, collector

    unbroken, first = build(saves=True)
    list(first)
    resumed, second = build(saves=False)
    second.load_state_dict(saved[saved_at][0])
    resumed.load_state_dict(saved[saved_at][1])
    second.load_state_dict(second.state_dict())  # It is still carried.
    assert len(list(second)) == 4 - saved_at and len(resumed) == 40
    exact = 40 if resumable else 10 * (saved_at + 1)
    assert_identical(resumed[:exact].cpu(), unbroken[:exact].cpu())
    assert "pending_batch" not in second.state_dict()


def test_a_carried_batch_of_format_1_reaches_the_buffer():
    sample = torch.load(Path(__file__).parents[1] / "data/collector_state_v1_pending.pt")
    collector = sample_states.build(resumable=True, replay_buffer=(rows := buffer()))
    collector.load_state_dict(sample["state"])
    collector.next()
    torch.testing.assert_close(rows[:].to_dict(), sample["next"])


def signalling(pid):
    """Signals the learner in its 15th step, and has running statistics of its own."""
    return gym.wrappers.NormalizeReward(AtStep(15, lambda: (os.kill(pid, signal.SIGUSR1), time.sleep(0.3))))


def signalling_stock_env(pid):
    return GymWrapper(signalling(pid))


SOURCES = {
    "plain": lambda make: {"env": dk.make_env(make, device="cpu", normalize_obs=True)},
    "parallel": lambda make: {"env": dk.make_env(make, device="cpu", num_envs=1, parallel=True, normalize_obs=True)},
    "workers": lambda make: {"env": lambda: dk.make_env(make, device="cpu", normalize_obs=True), "workers": 1},
    "stock batch": lambda make: {
        "env": dk.make_env(partial(signalling_stock_env, os.getpid()), device="cpu", num_envs=1, parallel=True)
    },
}


@pytest.mark.parametrize("source", SOURCES)
def test_saving_in_a_signal_handler_after_its_exception_and_after_shutdown(source):
    def build():
        options = SOURCES[source](partial(signalling, os.getpid()))
        return contextlib.closing(dk.make_collector(frames_per_batch=10, resumable=True, **options))

    def save():
        with pytest.warns(UserWarning, match="new episode"):
            states.append(collector.state_dict())

    def stop(*_):
        save()
        raise KeyboardInterrupt

    states, before = [], signal.signal(signal.SIGUSR1, stop)
    try:
        with build() as collector:
            collector.next()
            whole = collector.state_dict()
            with pytest.raises(KeyboardInterrupt):
                collector.next()
            save()
            assert collector.env.device.type == "cpu"
    finally:
        signal.signal(signal.SIGUSR1, before)
    save()
    assert [(state["frames"], state["iter"]) for state in states] == [(10, 0)] * 3
    assert all(state.keys() == whole.keys() - {"episodes"} for state in states)
    assert all(state["env_state_dict"].keys() == whole["env_state_dict"].keys() for state in states)
    with build() as resumed:
        with pytest.warns(UserWarning, match="new episode"):
            resumed.load_state_dict(states[0])
        assert resumed.next().numel() == 10


@pytest.mark.parametrize("workers", [0, 2])
def test_a_state_that_is_saved_in_a_pause_resumes_exactly(workers):
    def build():
        options = {"replay_buffer": (rows := buffer()), "workers": workers, "resumable": True}
        make = partial(pendulum, "cpu", normalize_obs=True)
        return rows, dk.make_collector(make, linear(), frames_per_batch=16, **options)

    unbroken, first = build()
    first.start()
    wait_until(lambda: len(unbroken) >= 32)
    with first.pause():
        written = len(unbroken)
        time.sleep(0.1)
        with first.device_lock, first.pause():
            state = first.state_dict()
        assert len(unbroken) == written == state["frames"]
    wait_until(lambda: len(unbroken) >= written + 32)
    with first.pause():
        written_at_end = len(unbroken)
        first.async_shutdown()
    assert not first.is_running() and len(unbroken) == written_at_end
    resumed, second = build()
    second.load_state_dict(state)
    second.next(), second.next(), second.shutdown()
    assert_identical(resumed[:32], unbroken[written : written + 32])


def test_a_wait_that_would_never_end_is_an_error():
    def pause(*_):
        with collector.pause():
            pass

    collector = dk.make_collector(pendulum("cpu"), None, frames_per_batch=4, replay_buffer=buffer())
    with collector.device_lock, pytest.raises(dk.DeviceKitError, match="device_lock"):
        pause()
    with collector.pause(), pytest.raises(dk.DeviceKitError, match=r"inside collector\.pause"):
        collector.next()
    for hook in ("pre_collect_hook", "post_collect_hook"):
        setattr(collector, hook, pause)
        with pytest.raises(dk.DeviceKitError, match="in a hook"):
            collector.next()
        setattr(collector, hook, None)
    collector.next()
    assert len(collector.replay_buffer) == 4


@pytest.mark.parametrize("options", [{}, {"workers": 1, "sync": False}], ids=["alone", "workers"])
def test_a_started_collector_can_be_reset_loaded_and_shut_down_under_its_lock(options):
    def make():
        slow = gym.wrappers.TransformReward(gym.make("Pendulum-v1"), lambda reward: time.sleep(0.002) or reward)
        return dk.make_env(slow, device="cpu")

    collector = dk.make_collector(make, linear(), frames_per_batch=20, replay_buffer=(rows := buffer()), **options)
    state = collector.state_dict()
    collector.start()
    for call in (collector.reset, partial(collector.load_state_dict, state), collector.fake_tensordict):
        enough = len(rows) + 20
        wait_until(lambda enough=enough: len(rows) >= enough)
        time.sleep(0.01)
        call()
    with collector.pause():
        written = len(rows)
        time.sleep(0.1)
        assert len(rows) == written
    with collector.device_lock:
        collector.shutdown()
    assert not collector.is_running() and false_rows(rows[:]) == []


def test_a_batch_that_cannot_be_carried_leaves_the_rest_of_the_state():
    def hook(batch):
        batch.set_non_tensor("note", object())
        with pytest.warns(UserWarning, match="leaves out the batch"):
            assert collector.state_dict()["frames"] == 4

    options = {"replay_buffer": ReplayBuffer(), "post_collect_hook": hook}
    (collector := dk.make_collector(pendulum("cpu"), None, frames_per_batch=4, **options)).next()
    assert len(collector.replay_buffer) == 4


def test_saving_in_a_handler_while_the_user_steps_a_parallel_env_harms_nothing():
    def save(*_):
        with pytest.warns(UserWarning, match="new episode"):
            states.append(collector.state_dict())

    env = dk.make_env(partial(signalling, os.getpid()), device="cpu", num_envs=1, parallel=True)
    collector = dk.make_collector(env, None, frames_per_batch=5, resumable=True)
    collector.next()
    states, before = [], signal.signal(signal.SIGUSR1, save)
    try:
        assert env.rollout(20).numel() == 20
    finally:
        signal.signal(signal.SIGUSR1, before)
        collector.shutdown()
    assert [state["frames"] for state in states] == [5] and "wrapper_statistics" in states[0]["env_state_dict"]
