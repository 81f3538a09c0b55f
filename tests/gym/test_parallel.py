"""``parallel=True`` when something goes wrong: a clear error, and no process left behind."""

import multiprocessing
import os
import pickle
import signal
import threading

import pytest

import torchrl_devicekit as dk
from tests import plain, zoo
from tests.runs import roll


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
    env = dk.make_env(zoo.ZooEnv, device="cpu", num_envs=1, parallel=True, seed=4)
    twin = pickle.loads(pickle.dumps(env))
    assert len(workers()) == 2
    env.close()
    assert len(workers()) == 1
    with pytest.raises(dk.DeviceKitError, match="have been closed"):
        env.reset()
    plain.assert_replays([zoo.ZooEnv()], roll(twin), 4)
    twin.close()


def test_an_env_function_that_cannot_be_sent_is_refused(workers):
    lock = threading.Lock()
    with pytest.raises(dk.DeviceKitError, match="cannot be sent to a worker"):
        dk.make_env(lambda: lock and zoo.ZooEnv(), device="cpu", num_envs=1, parallel=True)
