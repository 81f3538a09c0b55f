"""Envs in worker processes: the serial data, and when something goes wrong a clear error and no process left."""

import contextlib
import multiprocessing
import os
import pickle
import shutil
import signal
import tempfile
import threading
import time
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torchrl.envs import GymWrapper

import torchrl_devicekit as dk
from tests import plain, zoo
from tests.runs import assert_same, roll
from torchrl_devicekit.libs.common.batches import count_processes, require_batch
from torchrl_devicekit.processes.shared_memory import share_arrays


@pytest.fixture
def workers():
    """Lists the processes that the test has started; none may outlive it."""
    before = set(multiprocessing.active_children())
    yield lambda: [child for child in multiprocessing.active_children() if child not in before]
    assert set(multiprocessing.active_children()) <= before


def test_an_env_that_raises_in_a_worker_surfaces_with_its_own_traceback(workers):
    def flat_tyre(env, observation):
        if env.t == 2:
            raise ValueError("no air")
        return observation

    env = dk.make_env(lambda: zoo.Obs(flat_tyre), device="cpu", num_envs=1, parallel=True)
    with pytest.raises(dk.DeviceKitError, match=r"(?s)Worker 0 failed: ValueError: no air.*in flat_tyre"):
        roll(env)
    assert not workers()
    env.close()


class Launching(zoo.ZooEnv):
    """Keeps a file for as long as it is open in a child, as an env keeps the program that it launched."""

    def __init__(self, path, fails_in=None):
        super().__init__()
        self.path, self.fails_in = path, fails_in
        self.visit("init")
        if multiprocessing.parent_process():
            path.touch()

    def visit(self, method):
        if method == self.fails_in and multiprocessing.parent_process():
            raise ValueError("broken")

    def reset(self, **options):
        self.visit("reset")
        return super().reset(**options)[0], {"x": 0}

    def step(self, action):
        self.visit("step")
        return *super().step(action)[:4], {"x": 0}

    def close(self):
        time.sleep(0.2 if self.fails_in == "never" else 0)  # Longer than TorchRL waits.
        self.path.unlink(missing_ok=True)
        self.visit("close")


@pytest.mark.parametrize("method", ["init", "reset", "step", "close"])
def test_one_env_s_error_still_closes_every_env(method, tmp_path, workers):
    makers = [partial(Launching, tmp_path / str(index), method if index == 3 else None) for index in range(5)]
    with contextlib.nullcontext() if method == "close" else pytest.raises(dk.DeviceKitError, match="broken"):
        env = dk.make_env(makers, device="cpu", parallel=2, info_keys=["x"])
        assert len(list(tmp_path.iterdir())) == 5
        roll(env, steps=2)
        env.close()
    assert not list(tmp_path.iterdir()) and not workers()


def test_the_workers_of_a_stock_batch_close_their_envs_after_an_error(tmp_path, workers):
    makers = [lambda name=name: GymWrapper(Launching(tmp_path / name, name)) for name in ("never", "step")]
    env = dk.make_env(makers, device="cpu", parallel=True)
    env.reset()
    assert len(list(tmp_path.iterdir())) == 2
    with pytest.raises((RuntimeError, EOFError, ConnectionError)):
        roll(env, steps=2)
    with contextlib.suppress(RuntimeError):  # TorchRL reports the worker that has ended once more.
        env.close()
    assert not list(tmp_path.iterdir()) and not workers()


def test_a_killed_worker_is_an_error_and_ends_the_others(workers):
    env = dk.make_env("Pendulum-v1", device="cpu", num_envs=2, parallel=True)
    roll(env, steps=2)
    victim = workers()[0].pid
    os.kill(victim, signal.SIGKILL)
    with pytest.raises(dk.DeviceKitError, match=rf"pid {victim}, exit code -9"):
        roll(env)
    assert not workers()
    env.close()
    env.close()


def test_a_copy_has_workers_of_its_own_and_closing_ends_them(workers):
    env = dk.make_env(zoo.ZooEnv, device="cpu", num_envs=2, parallel=1, seed=4)
    twin = pickle.loads(pickle.dumps(env))
    assert len(workers()) == 2
    env.close()
    assert len(workers()) == 1
    with pytest.raises(dk.DeviceKitError, match="have been closed"):
        env.reset()
    plain.assert_replays([zoo.ZooEnv(), zoo.ZooEnv()], roll(twin), 4)
    twin.close()


def test_an_env_function_that_cannot_be_sent_is_refused(workers):
    lock = threading.Lock()
    with pytest.raises(dk.DeviceKitError, match="cannot be sent to a worker"):
        dk.make_env(lambda: lock and zoo.ZooEnv(), device="cpu", num_envs=1, parallel=True)


class Everything(zoo.ZooEnv):
    """Every kind of leaf, on both sides. Its info holds something that cannot be pickled."""

    def __init__(self):
        said = spaces.Text(6, charset="abcxyz")  # Gymnasium 1.1 orders its default set anew in each process.
        seen = spaces.Dict(said=said, pos=zoo.box(np.float64), cell=spaces.Discrete(4, start=1))
        parts = {"say": spaces.Text(4), "pick": spaces.Discrete(3, start=-1), "dials": spaces.MultiDiscrete([2, 3])}
        super().__init__(seen, spaces.Dict(push=zoo.box(np.int8), tilt=zoo.box(shape=()), **parts))

    def info(self, obs, done):
        return {"x": self.t / 3, "lock": threading.Lock()}


def test_processes_that_share_the_envs_give_the_serial_data(workers):
    env = dk.make_env(Everything, device="cpu", num_envs=5, parallel=2, seed=3, info_keys=["x"])
    assert len(workers()) == 2
    plain.assert_replays([Everything() for _ in range(5)], roll(env), 3, info_keys=["x"])

    runs, actions = [], env.base_env.full_action_spec.rand()
    for each in (env.base_env, dk.GymnasiumEnv(Everything, num_envs=5, info_keys=["x"], reward_dtype=torch.float64)):
        some = torch.tensor([False, True, False, False, True])
        runs.append(each.step(each.reset(seed=4).update(actions).set("_step", some)))
    assert runs[0]["next", "reward"].flatten().ne(0).tolist() == [False, True, False, False, True]
    assert_same(*runs)
    env.close()


def test_an_env_may_keep_its_action_and_a_bad_value_is_the_serial_error(workers):
    class Keeper(zoo.ZooEnv):
        kept = np.zeros(2, np.float32)

        def step(self, action):
            previous, self.kept = self.kept, action
            return previous if action[0] >= 0 else None, 0.0, False, False, {}

    env = dk.GymnasiumEnv(lambda: Keeper(zoo.box(shape=(2,))), num_envs=3, parallel=1)
    step = lambda value: env.step(env.reset().set("action", torch.full((3, 2), value)))["next", "observation"]  # noqa: E731
    first, second = step(0.25), step(0.5)
    assert (first == 0).all() and (second == 0.25).all()
    with pytest.raises(dk.DeviceKitError, match=r"^'observation' holds None"):
        step(-1.0)
    assert (step(0.5)[0] == -1).all()
    env.close()


@pytest.mark.parametrize(("parallel", "expected"), [(True, 5), (np.True_, 5), (1, 1), (np.int64(2), 2), (9, 5), (0, 0)])
def test_a_count_is_a_number_of_processes(parallel, expected):
    assert count_processes(5, parallel) == expected


def test_the_limit_is_on_processes_and_not_on_the_envs_that_share_them():
    require_batch(5000, 2)
    for parallel, message in [(2000, "at most 1,024"), (-1, "parallel is -1"), (2.0, "parallel is 2.0")]:
        with pytest.raises(dk.DeviceKitError, match=message):
            require_batch(5000, parallel)


@pytest.mark.parametrize("room", [0, 10**12])
def test_shared_arrays_leave_no_file_and_need_no_room_in_dev_shm(room, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=room))
    with share_arrays({"odd": np.ones(3, bool), "empty": np.zeros((2, 0)), "x": np.arange(4.0)}) as block:
        ours, theirs = block.map(), block.map()
    ours["x"] += 1
    assert theirs["x"].tolist() == [1, 2, 3, 4] and theirs["x"].flags.aligned
    assert not os.path.exists(os.path.dirname(block.path))
    assert room or block.path.startswith(tempfile.gettempdir())
