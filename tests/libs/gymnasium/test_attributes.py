"""``call``, ``get_attr`` and ``set_attr`` reach every Gymnasium env."""

import threading

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

import torchrl_devicekit as dk
from tests import zoo


class Levels(zoo.ZooEnv):
    """Observes its level, and earns it twice over."""

    level, reward_space = 0.0, zoo.box(shape=(2,))

    def set_level(self, level, *, plus=0):
        self.level = level + plus
        return self.level

    def observe(self):
        return np.full(3, self.level, np.float32)

    def reward(self, value):
        return [self.level] * 2

    def lock(self):
        return threading.Lock()


def wrapped():
    return gymnasium.wrappers.TimeLimit(Levels(), 5)


def assert_reaches_every_env(env, count):
    def levels():
        return env.reset()["observation"].reshape(count, 3)[:, 0].tolist()

    assert env.call("set_level", 2, plus=1) == (3,) * count and levels() == [3] * count
    env.set_attr("level", 4)
    assert env.get_attr("level") == (4,) * count and levels() == [4] * count
    env.set_attr("level", list(range(count)))
    with pytest.raises(dk.DeviceKitError, match="no attribute 'levl'"):
        env.get_attr("levl")
    with pytest.raises(dk.DeviceKitError, match="'level'"):
        env.set_attr("level", [1] * 9)
    assert env.call("level") == tuple(range(count)) and levels() == list(range(count))


@pytest.mark.parametrize(
    ("given", "options", "count"),
    [
        (wrapped, {}, 1),
        (wrapped, {"num_envs": 3, "frame_skip": 2}, 3),
        (lambda: gymnasium.wrappers.vector.RecordEpisodeStatistics(SyncVectorEnv([wrapped] * 3)), {}, 3),
        (lambda: AsyncVectorEnv([wrapped] * 2, context="fork"), {}, 2),
    ],
    ids=["one", "serial", "sync", "async"],
)
def test_a_curriculum_reaches_every_env(given, options, count):
    env = dk.GymnasiumEnv(given, **options)
    assert_reaches_every_env(env, count)
    env.close()


def test_it_reaches_envs_that_share_processes_and_a_mistake_leaves_them_running():
    env = dk.GymnasiumEnv(wrapped, num_envs=3, parallel=2)
    assert_reaches_every_env(env, 3)
    with pytest.raises(TypeError, match="level"):
        env.call("set_level")
    for mistake in (lambda: env.call("lock"), lambda: env.set_attr("level", threading.Lock())):
        with pytest.raises(dk.DeviceKitError, match="cannot pass between processes"):
            mistake()
    assert env.rollout(2)["next", "reward"][:, -1].tolist() == [[0, 0], [1, 1], [2, 2]]
    env.close()


def test_a_native_vector_env_says_that_it_has_no_envs_to_reach():
    with pytest.raises(dk.DeviceKitError, match="nothing to reach"):
        dk.GymnasiumEnv(gymnasium.make_vec("CartPole-v1", 1)).set_attr("gravity", 1.0)
