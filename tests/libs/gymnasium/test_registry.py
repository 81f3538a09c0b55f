"""Real envs: Gymnasium's registry, and MiniGrid as a third party's."""

import warnings

import gymnasium
import numpy as np
import pytest
from torchrl.envs import check_env_specs

import torchrl_devicekit as dk
from tests import plain
from tests.runs import assert_on, collect, roll

IDS = [name for name, spec in gymnasium.registry.items() if "gymnasium.envs" in str(spec.entry_point)]


@pytest.mark.filterwarnings("ignore:.*is out of date")
@pytest.mark.one_device
@pytest.mark.parametrize("name", IDS)
def test_every_id_that_can_be_made_stores_what_it_emits(accelerator, name):
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            reference = gymnasium.make(name, max_episode_steps=5)
    except (gymnasium.error.DependencyNotInstalled, ImportError):
        with pytest.raises(dk.DeviceKitError, match="needs a package that is missing"):
            dk.make_env(name, device=accelerator)
        return
    env = dk.make_env(name, device=accelerator, seed=1, max_episode_steps=5)
    data = roll(env, steps=12)
    assert_on(data, accelerator)
    plain.assert_replays([reference], data, 1)
    check_env_specs(env)


@pytest.mark.parametrize("num_envs", [None, 2])
@pytest.mark.parametrize("run", [roll, collect])
def test_minigrid_keeps_its_image_direction_and_mission(accelerator, run, num_envs):
    pytest.importorskip("minigrid")
    name, count = "minigrid:MiniGrid-Fetch-5x5-N2-v0", num_envs or 1
    options = {"num_envs": num_envs, "max_episode_steps": 5, "categorical_action_encoding": True}
    data = run(dk.make_env(name, device=accelerator, seed=0, **options))
    plain.assert_replays([gymnasium.make(name, max_episode_steps=5) for _ in range(count)], data, 0, categorical=True)
    check_env_specs(dk.make_env(name, device=accelerator, **options))


@pytest.mark.parametrize("num_envs", [None, 2])
def test_render_draws_what_gymnasium_draws(accelerator, num_envs):
    pytest.importorskip("pygame")
    env = dk.make_env("CartPole-v1", device=accelerator, seed=0, num_envs=num_envs, render_mode="rgb_array")
    reference = gymnasium.make("CartPole-v1", render_mode="rgb_array")
    env.reset()
    reference.reset(seed=0)
    np.testing.assert_array_equal(env.render()[0] if num_envs else env.render(), reference.render())
    assert env.render_mode == "rgb_array"


def test_an_unknown_id_says_how_to_name_its_package():
    with pytest.raises(dk.DeviceKitError, match="'package:Nowhere-v0'"):
        dk.make_env("Nowhere-v0", device="cpu")
