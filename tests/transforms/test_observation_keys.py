"""Which entries ``normalize_obs=True`` takes, and which of their values it counts."""

from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torchrl import envs

import torchrl_devicekit as dk
from tests import zoo
from tests.runs import general, roll
from tests.transforms.parts import Masked, stock_with_info, two_agents


@pytest.mark.parametrize("dtype", [np.int8, np.float32])
def test_a_mask_in_the_observation_is_not_normalised(accelerator, dtype):
    data = dk.make_env(Masked(dtype), normalize_obs=True).rollout(2)
    assert data["action_mask"].tolist() == [[1, 0], [1, 1]]
    assert data["observation"].tolist() == [[0], [1]]


@pytest.mark.parametrize("options", [{}, {"frame_skip": 2}, {"num_envs": 2}, {"num_envs": 1, "parallel": True}])
def test_the_info_of_a_stock_env_is_not_normalised(options):
    env = dk.make_env(stock_with_info, device="cpu", normalize_obs=True, **options)
    data = env.rollout(3)["next"]
    env.close()
    assert (data["cost"] == 5).all()
    assert data["observation"].abs().max() < 2


def test_the_info_of_our_env_inside_a_stock_batch_is_not_normalised():
    batch = envs.SerialEnv(2, lambda: dk.GymnasiumEnv(Masked(), info_keys=["cost"]))
    assert (dk.make_env(batch, device="cpu", normalize_obs=True).rollout(3)["cost"] == 5).all()


@pytest.mark.parametrize("name, source", [("mask", Masked), ("info", stock_with_info)])
def test_a_state_of_the_first_release_brings_back_its_keys(accelerator, name, source):
    # Release 0.1 saved each after rollout(3) of this env. The file is never to be saved anew.
    state = torch.load(Path(__file__).parents[1] / "data" / "env_state_v1_keys.pt", weights_only=True)[name]
    key, expected = {"mask": ("action_mask", [0, 1]), "info": ("cost", 0)}[name]
    env = dk.make_env(source(), normalize_obs=True)
    raw, present = env.rollout(1)["next", key][0].tolist(), env.state_dict()
    env.load_state_dict(state)
    torch.testing.assert_close(env.state_dict(), state, rtol=0, atol=0)
    assert env.eval().rollout(1)["next", key][0].tolist() == expected != raw
    envs.check_env_specs(env)
    env.load_state_dict(present)
    assert env.rollout(1)["next", key][0].tolist() == raw


@pytest.mark.parametrize("path", [lambda env: env, general], ids=["lean", "general"])
def test_an_absent_agent_s_padding_is_not_counted(accelerator, path):
    log, normalizer = [], dk.NormalizeObservation()
    data = roll(path(dk.make_env(two_agents(log), transforms=[normalizer])), steps=25)
    np.testing.assert_allclose(normalizer.mean()[:, 0], np.nanmean(log, 0))
    np.testing.assert_allclose(normalizer.std()[:, 0], np.nanstd(log, 0))
    last = (log[-1][0] - np.nanmean(log, 0)[0]) / np.nanstd(log, 0)[0]
    assert data["next", "a", "observation"][-1, 0].item() == pytest.approx(last, rel=1e-5)
    assert data["a", "info", "cost"][0].flatten().tolist() == [5, 5]


def test_a_mask_among_one_agent_s_observations_hides_nothing():
    space = spaces.Dict(arm=spaces.Dict(angle=zoo.box(shape=(2,)), mask=zoo.box(np.bool_, 0, 1, (2,))))
    simulator = zoo.Obs(lambda env, _: {"arm": {"angle": [env.t, env.t], "mask": [True, False]}}, space)
    normalizer = dk.NormalizeObservation()
    dk.make_env(simulator, device="cpu", transforms=[normalizer]).rollout(2)
    assert normalizer.mean().tolist() == [1, 1]
