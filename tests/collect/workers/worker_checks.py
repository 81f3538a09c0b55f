"""What every backend with workers must do. One collector serves many checks, since starting workers takes seconds."""

import os
import signal
import time

import gymnasium
import numpy as np
import psutil
import pytest
import torch
from gymnasium.envs.registration import EnvSpec
from torchrl.envs import ObservationNorm

import torchrl_devicekit as dk
from tests.collect import parts
from tests.collect.parts import IDS, assert_on


def env_function(device):
    """Its classes are local, so that they reach a worker that cannot import the tests. Its id is new too."""

    class Reporting(gymnasium.Env):
        """Reports its raw observation, its process and whether that has used the device. It fails on a large action."""

        observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (3,), np.float64)
        action_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,), np.float32)

        def observe(self):
            raw = self.np_random.normal(100, 5, 3)
            simulation = dk.testing.active()
            used = torch.cuda.is_initialized() if simulation is None else simulation.used
            return raw, {"raw": raw, "pid": os.getpid(), "used_device": used}

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            return self.observe()

        def step(self, action):
            if action.max() > 50:
                raise ValueError("the motor has burnt out")
            observation, info = self.observe()
            return observation, 1.0, bool(self.np_random.random() < 0.2), False, info

    gymnasium.registry["Reporting-v0"] = EnvSpec("Reporting-v0", Reporting, disable_env_checker=True)

    def make():
        keys = {"raw": np.zeros(3), "pid": 0, "used_device": False}
        env = dk.make_env("Reporting-v0", device=device, num_envs=2, normalize_obs=True, info_keys=keys, seed=7)
        loc, scale = torch.ones(3, device=device), torch.full((3,), 2.0, device=device)
        return env.append_transform(ObservationNorm(loc, scale, in_keys=["observation"], out_keys=["shifted"]))

    return make


def start(device, **options):
    make = env_function(device)
    policy = parts.deterministic(make())
    return dk.make_collector(make, policy, frames_per_batch=40, workers=2, **options), policy


def pids(batch):
    return set(batch["pid"].flatten().tolist())


def assert_gone(processes, seconds=10):
    def running():
        return [pid for pid in processes if psutil.pid_exists(pid) and _status(pid) != psutil.STATUS_ZOMBIE]

    deadline = time.monotonic() + seconds
    while running() and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not running()


def _status(pid):
    try:
        return psutil.Process(pid).status()
    except psutil.NoSuchProcess:
        return psutil.STATUS_ZOMBIE


def check_collection(device, **options):
    collector, policy = start(device, init_random_frames=40, **options)
    iterator, batches = iter(collector), []
    for index in range(4):
        batches.append(batch := next(iterator))
        assert batch.shape == (2, 2, 10)
        assert_on(batch, device)
        with torch.no_grad():
            assert torch.allclose(batch["action"], policy.module(batch["observation"]), atol=1e-5) == (index > 0)
            policy.module[0].weight.neg_()
    data = torch.cat(batches, -1).cpu()
    workers = pids(data)
    assert len(workers - {os.getpid()}) == 2
    assert not data["next", "used_device"].any()
    torch.testing.assert_close(data["shifted"], 2 * data["observation"] + 1)

    # Env i of the four has the seed 7 + i, and no step is lost between batches.
    first = np.stack([np.random.default_rng(7 + index).normal(100, 5, 3) for index in range(4)])
    torch.testing.assert_close(data["raw"][..., 0, :].reshape(4, 3), torch.from_numpy(first).float())
    done = data["next", "done"][..., :-1, 0]
    assert torch.equal((data["raw"][..., 1:, :] != data["next", "raw"][..., :-1, :]).any(-1), done)
    assert torch.equal(data[IDS][..., 1:] != data[IDS][..., :-1], done)
    assert len(data[IDS].unique()) == 4 + done.sum()

    # The statistics are those of all that both workers have seen.
    state = collector.state_dict()
    statistics = {key.rpartition(".")[2]: value for key, value in state["env_state_dict"].items()}
    seen = torch.cat([data["raw"][..., 0, :].reshape(-1, 3), data["next", "raw"].reshape(-1, 3)])
    seen = torch.cat([seen, data["raw"][..., 1:, :][done]]).double()
    unseen = data["next", "done"][..., -1, 0].sum()  # Resets whose observation opens the next batch.
    assert statistics["count"].tolist() == [len(seen) + unseen] * 3
    assert (statistics["origin"] + statistics["mean"] - seen.mean(0)).abs().max() < 20 * (unseen + 1e-3) / len(seen)
    torch.testing.assert_close(statistics["m2"] / statistics["count"], seen.var(0, correction=0), rtol=0.1, atol=0)

    # Freezing and loading reach the workers.
    collector.env.eval()
    name = next(key for key in state["env_state_dict"] if key.endswith(".origin"))
    state["env_state_dict"][name] += 1000
    collector.load_state_dict(state)
    batch = next(iterator).cpu()
    mean, deviation = statistics["origin"] + statistics["mean"], (statistics["m2"] / statistics["count"]).sqrt()
    torch.testing.assert_close(batch["observation"], ((batch["raw"] - mean) / deviation).float())
    torch.testing.assert_close(collector.env.state_dict(), state["env_state_dict"], rtol=0, atol=0)
    assert batch[IDS].min() > data[IDS].max()

    # An env's error comes with its own traceback, and ends the workers.
    policy.module.register_forward_hook(lambda module, inputs, output: output + 100)
    with pytest.raises(dk.DeviceKitError, match=r'(?s)motor has burnt out.*worker_checks\.py", line \d+, in step'):
        next(iterator)
    assert_gone(workers)
    collector.shutdown()


def check_a_killed_worker(device, **options):
    collector, _ = start(device, **options)
    iterator = iter(collector)
    workers = pids(next(iterator))
    os.kill(max(workers), signal.SIGKILL)
    began = time.monotonic()
    with pytest.raises(dk.DeviceKitError, match="died"):
        for _ in range(1 if options.get("sync", True) else 1000):
            next(iterator)
    assert time.monotonic() - began < 30
    assert_gone(workers)
