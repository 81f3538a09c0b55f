"""Against real Ray. Run with ``scripts/isolated .venv/bin/pytest tests/collect/workers/test_ray.py``."""

import contextlib
import os
import socket
import time

import gymnasium
import psutil
import pytest
import torch

import torchrl_devicekit as dk
from tests.collect.workers import worker_checks
from tests.collect.workers.worker_checks import assert_gone, pids
from tests.tutorials.running import load, run

if not os.environ.get("DEVICEKIT_TEST_RAY"):
    pytest.skip("Ray reaches for the network as it starts: run through scripts/isolated", allow_module_level=True)

import ray
from ray.cluster_utils import Cluster


@pytest.fixture(autouse=True)
def alone_on_loopback():
    assert {name for name, link in psutil.net_if_stats().items() if link.isup} == {"lo"}
    before = children()
    yield
    left_running = ray.is_initialized()
    ray.shutdown()
    assert not left_running
    assert_gone(children() - before)


def children():
    """Without Python's own resource tracker, which the progress bar's lock starts."""
    found = {child.pid for child in psutil.Process().children(recursive=True)}
    return found - {p.pid for p in psutil.process_iter(["cmdline"]) if "resource_tracker" in str(p.info["cmdline"])}


def test_collection(accelerator):
    worker_checks.check_collection(accelerator, backend="ray")


def test_a_killed_worker_is_an_error():
    worker_checks.check_a_killed_worker(torch.device("cpu"), backend="ray")


def test_actors_with_keywords_of_their_own_go_back_to_a_saved_state():
    def make(g, seed):
        return dk.make_env("Pendulum-v1", device="cpu", normalize_obs=True, g=g, seed=seed)

    options = {"create_env_kwargs": [{"g": 1.0, "seed": 7}, {"g": 2.0, "seed": 3}], "workers": 2, "backend": "ray"}
    with contextlib.closing(dk.make_collector(make, None, frames_per_batch=10, resumable=True, **options)) as collector:
        assert collector.env.get_attr("g") == (1.0, 2.0)
        collector.next()
        state, unbroken = collector.state_dict(), collector.next()
        collector.load_state_dict(state)
        assert (collector.next() == unbroken).all()


def test_it_joins_a_cluster_and_leaves_it_running():
    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 2, "include_dashboard": False})
    try:
        collector, _ = worker_checks.start(torch.device("cpu"), backend="ray", address=cluster.address)
        workers = pids(next(iter(collector)))
        assert ray.get_runtime_context().gcs_address == cluster.address
        collector.shutdown()
        collector.shutdown()
        assert len(workers) == 2
        assert_gone(workers)
        host, port = cluster.address.split(":")
        socket.create_connection((host, int(port)), timeout=5).close()
    finally:
        cluster.shutdown()


def test_it_leaves_the_users_own_ray_running():
    ray.init(address="local", num_cpus=2, include_dashboard=False)
    try:
        with pytest.raises(dk.DeviceKitError, match="running already"):
            worker_checks.start(torch.device("cpu"), backend="ray", address=ray.get_runtime_context().gcs_address)
        worker_checks.start(torch.device("cpu"), backend="ray")[0].shutdown()
        assert ray.is_initialized()
    finally:
        ray.shutdown()


@pytest.mark.one_device
def test_the_ppo_tutorial_runs_on_it(accelerator, tmp_path, capsys):
    output = run("ppo_mps", capsys, "--total-frames", 1000, "--workers", 2, "--backend", "ray", "--out", tmp_path)
    assert output[-1].startswith("eval return: ")
    assert load(tmp_path)["env"]["NormalizeObservation.0.observation.count"].min() > 1000


def test_uneven_workers_do_not_wait_and_a_busy_one_closes_its_env(tmp_path):
    class Closing(gymnasium.Wrapper):
        def __init__(self, delay):
            super().__init__(gymnasium.make("Pendulum-v1"))
            self.delay, self.steps = delay, 0

        def step(self, action):
            self.steps += 1
            time.sleep(self.delay)
            return super().step(action)

        def close(self):
            (tmp_path / f"{self.delay} {bool(self.steps)}").touch()

    options = {"create_env_kwargs": [{"delay": 0}, {"delay": 5}], "workers": 2, "backend": "ray", "sync": False}
    collector = dk.make_collector(
        lambda delay: dk.make_env(Closing(delay), device="cpu"), None, frames_per_batch=50, **options
    )
    assert [collector.next().shape for _ in range(3)] == [(50,)] * 3
    collector.shutdown()
    assert {"0 True", "5 True"} <= {path.name for path in tmp_path.iterdir()}
