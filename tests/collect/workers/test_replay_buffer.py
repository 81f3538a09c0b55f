"""Workers that write to a replay buffer, and batches that are lost on the way."""

import time

import pytest
import torch
from tensordict.nn import TensorDictModule
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, ReplayBuffer

import torchrl_devicekit as dk
from tests.collect.parts import IDS
from tests.collect.stateful import linear, pendulum


def make_buffer(ndim=1, device="cpu"):
    return ReplayBuffer(storage=LazyTensorStorage(400, ndim=ndim, device=device))


@pytest.mark.parametrize("num_envs, ndim", [(None, 1), (2, 1), (2, 2)])
def test_the_buffer_holds_what_a_stock_collector_for_each_worker_writes(pooled, num_envs, ndim):
    """Those are what MultiSyncCollector runs."""
    ours, theirs = make_buffer(ndim), make_buffer(ndim)
    collector = pooled(lambda: pendulum("cpu", num_envs=num_envs), linear(), workers=2, replay_buffer=ours)
    seeds = [0, num_envs or 1]
    envs = [dk.make_env("Pendulum-v1", device="cpu", num_envs=num_envs, seed=seed) for seed in seeds]
    stock = [Collector(env, linear(), frames_per_batch=10, replay_buffer=theirs, extend_buffer=True) for env in envs]
    for _ in range(2):
        for each in (collector, *stock):
            each.next()
    assert ours[:].shape == theirs[:].shape
    torch.testing.assert_close(ours[:]["next", "observation"], theirs[:]["next", "observation"])


@pytest.mark.parametrize(
    "num_envs, ndim, postproc, shape",
    [(None, 2, None, (2, 20)), (2, 3, None, (2, 2, 10)), (2, 1, lambda batch: batch.reshape(-1), (40,))],
)
def test_a_batch_that_fits_the_storage_is_written_whole(pooled, num_envs, ndim, postproc, shape):
    options = {"replay_buffer": (buffer := make_buffer(ndim)), "total_frames": 40, "postproc": postproc}
    list(pooled(lambda: pendulum("cpu", num_envs=num_envs), None, workers=2, **options))
    assert buffer[:].shape == shape


@pytest.mark.parametrize("num_envs, ndim", [(None, 1), (None, 2), (2, 1), (2, 3)])
def test_the_warm_up_counts_frames(pooled, num_envs, ndim):
    idle = linear()
    torch.nn.utils.vector_to_parameters(torch.zeros(4), idle.parameters())
    options = {"replay_buffer": (buffer := make_buffer(ndim)), "total_frames": 100, "init_random_frames": 40}
    list(pooled(lambda: pendulum("cpu", num_envs=num_envs), idle, workers=2, **options))
    assert (buffer[:].numel(), buffer[:]["action"].count_nonzero()) == (100, 40)


def test_a_started_collector_uses_the_device_only_under_its_lock(mps, in_processes):
    def make():
        return pendulum().append_transform(dk.NormalizeObservation())

    buffer, policy = make_buffer(device="mps"), TensorDictModule(torch.nn.Linear(3, 1), ["observation"], ["action"])
    collector = in_processes(make, policy.to("mps"), workers=2, replay_buffer=buffer, total_frames=60)
    lock, outside = collector.device_lock, []

    class Watching:
        """Notes the counts whenever the lock is taken or given up."""

        depth, last = 0, repr(mps.counts)

        def acquire(self):
            lock.acquire()
            if not self.depth:
                outside.append(repr(mps.counts) != self.last)
            self.depth += 1

        def release(self):
            self.depth -= 1
            self.last = repr(mps.counts)
            lock.release()

        def __enter__(self):
            self.acquire()

        def __exit__(self, *error):
            self.release()

    collector.device_lock = watching = Watching()
    collector.start()
    deadline = time.monotonic() + 60
    while buffer.write_count < 60 and time.monotonic() < deadline:
        time.sleep(0.02)
    collector.async_shutdown()
    assert len(buffer) == 60 and outside and not any(outside) and watching.last == repr(mps.counts)


@pytest.mark.parametrize("place", ["postproc", "post_collect_hook"])
def test_a_lost_batch_leaves_no_hole_inside_a_trajectory(in_processes, place):
    failures = iter([False, True, False, False])

    def fail_once(batch):
        if next(failures):
            raise ValueError("lost")
        return batch

    collector = in_processes(lambda: pendulum("cpu"), None, workers=2, **{place: fail_once})
    first = collector.next()
    with pytest.raises(ValueError, match="lost"):
        collector.next()
    third, fourth = collector.next(), collector.next()
    assert third[IDS].min() > first[IDS].max() and torch.equal(third[IDS], fourth[IDS])


def test_a_lazy_policy_s_trajectories_go_on(pooled):
    policy = TensorDictModule(torch.nn.LazyLinear(1), ["observation"], ["action"])
    collector = pooled(lambda: pendulum("cpu"), policy, workers=2, init_random_frames=20, trust_policy=True)
    assert len(torch.cat([collector.next()[IDS] for _ in range(3)]).unique()) == 2
