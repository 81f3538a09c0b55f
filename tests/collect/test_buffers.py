"""A collector that writes to a replay buffer, also from a thread of its own."""

import threading

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, ReplayBuffer

import torchrl_devicekit as dk
from tests.collect import parts
from tests.collect.parts import short_env


def idle(env):
    """An action that is not 0 was drawn at random."""
    policy = parts.deterministic(env)
    for parameter in policy.parameters():
        nn.init.zeros_(parameter)
    return policy


@pytest.mark.parametrize(("num_envs", "ndim"), [(None, 1), (4, 1), (4, 2)])
def test_the_warm_up_counts_frames(num_envs, ndim):
    env, buffer = short_env("cpu", num_envs=num_envs), ReplayBuffer(storage=LazyTensorStorage(1000, ndim=ndim))
    options = {"frames_per_batch": 20, "total_frames": 100, "init_random_frames": 40, "replay_buffer": buffer}
    assert list(dk.make_collector(env, idle(env), **options)) == [None] * 5
    assert (buffer[:].numel(), int(buffer[:]["action"].any(-1).sum())) == (100, 40)


def test_a_buffer_that_is_filled_already_shortens_the_warm_up_as_in_stock():
    def run(kind):
        env, buffer = short_env("cpu"), ReplayBuffer(storage=LazyTensorStorage(100))
        for total in (20, 40):
            list(
                kind(
                    env, idle(env), frames_per_batch=10, total_frames=total, init_random_frames=30, replay_buffer=buffer
                )
            )
        return buffer[:]["action"].any(-1).tolist()

    assert run(dk.make_collector) == run(Collector) == [True] * 30 + [False] * 30


class UnlockedOperators(TorchDispatchMode):
    """Lists the operators that touch a tensor off the CPU while this thread does not hold ``lock``."""

    def __init__(self, lock):
        super().__init__()
        self.lock, self.found, self.count = lock, [], 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if any(isinstance(leaf, torch.Tensor) and not leaf.is_cpu for leaf in tree_leaves((args, result))):
            self.count += 1
            self.found += [] if self.lock._is_owned() else [operator]
        return result


@pytest.mark.parametrize("act_on", ["cpu", "device"])
@pytest.mark.parametrize("options", [{}, {"trajs_per_batch": 2}, {"set_truncated": True}], ids=str)
def test_every_use_of_the_device_holds_the_lock(mps, act_on, options):
    env, buffer = short_env(), ReplayBuffer(storage=LazyTensorStorage(100, device="mps"))
    hooks = {"pre_collect_hook": lambda: torch.ones(1, device="mps"), "post_collect_hook": torch.clone}
    options = {**options, **hooks, "init_random_frames": 10, "replay_buffer": buffer, "act_on": act_on}
    collector = dk.make_collector(env, parts.gaussian_noise(env), frames_per_batch=10, total_frames=30, **options)
    with UnlockedOperators(collector.device_lock) as operators:
        list(collector)
    assert len(buffer) and operators.count and operators.found == []


def test_the_learner_gets_the_lock_while_a_started_collector_acts_on_the_cpu(mps):
    stepping, go_on = threading.Event(), threading.Event()

    def pause(data):
        calls.append(None)
        if len(calls) == 15:
            stepping.set(), go_on.wait(30)
        return data

    calls, buffer = [], ReplayBuffer(storage=LazyTensorStorage(100, device="mps"))
    env = short_env(transforms=[pause])
    collector = dk.make_collector(env, parts.deterministic(env), frames_per_batch=20, replay_buffer=buffer)
    collector.start()
    is_free = stepping.wait(30) and collector.device_lock.acquire(blocking=False)
    if is_free:
        collector.device_lock.release()
    go_on.set()
    collector.async_shutdown()
    assert is_free and len(buffer) >= 20
