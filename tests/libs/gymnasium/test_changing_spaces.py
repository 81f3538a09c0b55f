"""An env whose reset changes its spaces is refused, with a fix that works."""

from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import SyncVectorEnv
from torchrl.envs import GymWrapper

import torchrl_devicekit as dk
from tests.runs import roll


class Configured(gymnasium.Env):
    """Each reset makes its spaces anew from its settings, as highway-env's does."""

    def __init__(self, actions=2, reach=1, in_place=False):
        self.actions, self.reach, self.in_place = actions, reach, in_place
        self.action_space, self.observation_space = Discrete(2), Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        if self.in_place:
            self.action_space.n = np.int64(self.actions)
        else:
            self.action_space, self.observation_space = Discrete(self.actions), Box(-self.reach, self.reach, (2,))
        return np.zeros(2, np.float32), {"x": 0.0}

    def step(self, action):
        return np.zeros(2, np.float32), 0.0, True, False, {"x": 0.0}


KINDS = {
    "single": lambda make: dk.make_env(make, device="cpu"),
    "serial": lambda make: dk.make_env(make, device="cpu", num_envs=2),
    "parallel": lambda make: dk.make_env(make, device="cpu", num_envs=2, parallel=1),
    "vector": lambda make: dk.make_env(SyncVectorEnv([make] * 2), device="cpu"),
    "stock": lambda make: dk.make_env(GymWrapper(make()), device="cpu"),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("settings", "name"),
    [({"actions": 9}, "action"), ({"actions": 9, "in_place": True}, "action"), ({"reach": 5}, "observation")],
)
def test_a_space_that_the_first_reset_changes_is_refused(kind, settings, name):
    env = KINDS[kind](partial(Configured, **settings))
    with pytest.raises(dk.DeviceKitError, match=f"A reset has changed the env's {name}_space") as raised:
        roll(env, steps=3)
    assert raised.value.code == "bad-space"
    env.close()


@pytest.mark.parametrize("kind", KINDS)
def test_an_env_that_was_reset_before_takes_all_its_actions(kind):
    def make():
        (env := Configured(actions=9, reach=5)).reset()
        return env

    env = KINDS[kind](make)
    assert roll(env, steps=3)["action"].shape[-1] == 9 and env.observation_spec["observation"].high.max() == 5
    env.close()


def test_a_change_at_the_reset_that_finds_the_info_is_followed():
    assert roll(dk.make_env(Configured(actions=9), device="cpu", info_keys=["x"]))["action"].shape[-1] == 9


def test_a_later_reset_may_change_the_bounds_of_observations_but_not_the_actions():
    env = dk.make_env(Configured(), device="cpu")
    env.reset()
    env.set_attr("reach", 5)
    env.reset()
    env.set_attr("actions", 9)
    with pytest.raises(dk.DeviceKitError, match=r"action_space to Discrete\(9\)"):
        env.reset()
