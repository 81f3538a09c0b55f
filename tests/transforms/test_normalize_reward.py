"""Reward scaling, against Stable-Baselines3."""

import copy
import itertools
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
import torchrl.envs as stock
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from tensordict import TensorDict
from torchrl.data import Unbounded

import torchrl_devicekit as dk
from tests.runs import general, roll
from tests.transforms.parts import Pays, two_agents

PATHS = pytest.mark.parametrize("path", [lambda env: env, general], ids=["lean", "general"])


def peer(lengths, steps, scale=1.0, **options):
    """Stable-Baselines3's rewards, by env and step, and its wrapper."""
    env = VecNormalize(DummyVecEnv([partial(Pays, length, scale) for length in lengths]), norm_obs=False, **options)
    env.reset()
    return np.array([env.step(np.zeros(len(lengths), int))[1] for _ in range(steps)]).T, env


def ours(lengths, *transforms, scale=1.0, **options):
    cycle, num_envs = itertools.cycle(lengths), len(lengths) if len(lengths) > 1 else None
    return dk.make_env(lambda: Pays(next(cycle), scale), num_envs=num_envs, transforms=transforms, **options)


def rewards(env, steps):
    return roll(env, steps=steps)["next", "reward"].cpu().reshape(-1, steps)


def variance_of(returns):
    statistics = RunningMeanStd()
    statistics.update(np.array(returns))
    return statistics.var


@pytest.mark.pairwise
@PATHS
@pytest.mark.parametrize("lengths", [[7], [3, 8, 50]])
@pytest.mark.parametrize("scale", [1, 1e-3, -1e4])
def test_rewards_are_those_of_stable_baselines(accelerator, path, lengths, scale):
    env = path(ours(lengths, dk.NormalizeReward(gamma=0.9), scale=scale))
    np.testing.assert_allclose(rewards(env, 20), peer(lengths, 20, scale, gamma=0.9)[0], rtol=1e-5)
    stock.check_env_specs(env)


@pytest.mark.parametrize("act_on", ["cpu", "device"])
def test_on_the_device_side_it_is_lean_and_gives_the_same_through_a_collector(accelerator, act_on):
    env = ours([3, 8]).append_transform(dk.NormalizeReward())
    assert env.lean is not None
    batches = dk.make_collector(env, None, frames_per_batch=20, total_frames=40, act_on=act_on)
    found = torch.cat([batch["next", "reward"].cpu() for batch in batches], 1)
    np.testing.assert_allclose(found[..., 0], peer([3, 8], 20)[0], rtol=1e-5)


@pytest.mark.one_device
def test_workers_share_one_set_of_statistics_and_keep_their_own_returns(accelerator):
    observations, normalizer = dk.NormalizeObservation(), dk.NormalizeReward(gamma=0.9)

    def make():
        return dk.make_env(partial(Pays, 7, 1e-3), transforms=[observations.clone(), normalizer.clone()])

    collector = dk.make_collector(make, None, frames_per_batch=10, workers=2)
    try:
        batches = iter(collector)
        for _ in range(3):
            next(batches)
        expected = peer([7, 7], 15, 1e-3, gamma=0.9)[1]
        assert collector.env.state_dict()["NormalizeReward.0.reward.count"].item() == pytest.approx(30.0001, abs=1e-9)
        assert normalizer.std().item() ** 2 == pytest.approx(expected.ret_rms.var, rel=1e-9)
        assert observations.mean().item() == pytest.approx(100 + np.mean([*range(8), *range(8), 0, 1]))
        collector.env.eval()
        frozen = next(batches)["next", "reward"].cpu()[..., 0]
        raw = peer([7, 7], 20, 1e-3, norm_reward=False)[0][:, 15:]
        np.testing.assert_allclose(frozen, expected.normalize_reward(raw), rtol=1e-5)
    finally:
        collector.shutdown()


def test_its_options_are_those_of_stable_baselines():
    expected, _ = peer([7], 20, gamma=0.5, clip_reward=1.5, epsilon=0.1)
    env = ours([7], dk.NormalizeReward(0.5, 1.5, 0.1), device="cpu")
    np.testing.assert_allclose(rewards(env, 20), expected, rtol=1e-5)


@PATHS
def test_a_time_limit_after_it_ends_the_return(path):
    simulator = gymnasium.wrappers.TimeLimit(Pays(50), 4)
    limited = dk.make_env(simulator, device="cpu", transforms=[dk.NormalizeReward()])
    counted = path(ours([50], dk.NormalizeReward(), device="cpu", max_steps=4))
    assert torch.equal(rewards(counted, 12), rewards(limited, 12))


def test_a_reward_sum_before_it_sees_the_raw_reward(accelerator):
    found, raw = (roll(ours([7], stock.RewardSum(), *more))["next"] for more in ([dk.NormalizeReward()], []))
    assert torch.equal(found["episode_reward"], raw["episode_reward"])
    assert not torch.equal(found["reward"], raw["reward"])


@PATHS
def test_its_statistics_are_saved_and_frozen(accelerator, path):
    training, evaluation = ours([3, 8], dk.NormalizeReward()), path(ours([7], dk.NormalizeReward()))
    roll(training, steps=20)
    evaluation.load_state_dict(training.state_dict())
    expected = peer([3, 8], 20)[1].normalize_reward(peer([7], 9, norm_reward=False)[0])
    np.testing.assert_allclose(rewards(evaluation.eval(), 9), expected, rtol=1e-5)


@PATHS
def test_a_clone_in_another_env_and_a_copy_of_the_env_leave_its_returns_alone(path):
    normalizer = dk.NormalizeReward()
    other = ours([3], normalizer.clone().eval(), device="cpu")
    env = path(ours([50], normalizer, device="cpu"))
    start = env.step_mdp(env.rollout(5)[-1])
    roll(other)
    for going_on in (copy.deepcopy(env), env):
        later = going_on.rollout(5, auto_reset=False, tensordict=start.clone())["next", "reward"]
        np.testing.assert_allclose(later[:, 0], peer([50], 10)[0][0, 5:], rtol=1e-5)


def test_a_frame_skip_after_it_continues_its_returns():
    env = ours([50], dk.NormalizeReward(), stock.FrameSkipTransform(2), device="cpu")
    np.testing.assert_allclose(rewards(env, 5)[0], peer([50], 10)[0].reshape(5, 2).sum(1), rtol=1e-5)


@pytest.mark.parametrize("num_envs", [None, 2])
def test_each_element_of_a_vector_reward_has_its_own_scale(num_envs):
    class Two(stock.Transform):
        def _call(self, data):
            return data.set("reward", data["reward"] * torch.tensor([1, -1e3]))

        def transform_reward_spec(self, spec):
            return spec.set("reward", Unbounded((*spec.shape, 2), dtype=torch.float64))

    lengths = [7, 3][: num_envs or 1]
    found = roll(ours(lengths, Two(), dk.NormalizeReward(), device="cpu"))["next", "reward"].reshape(
        len(lengths), -1, 2
    )
    for column, scale in enumerate([1, -1e3]):
        np.testing.assert_allclose(found[..., column], peer(lengths, found.shape[1], scale)[0], rtol=1e-5)


@PATHS
def test_an_absent_agent_s_padding_is_not_counted(accelerator, path):
    normalizer = dk.NormalizeReward(gamma=1)
    roll(path(dk.make_env(two_agents([]), transforms=[normalizer])), steps=20)
    expected = [variance_of([*range(1, 1 + length)] * 2) for length in (10, 3)]
    np.testing.assert_allclose(normalizer.std()[:, 0] ** 2, expected)


def test_a_reward_sum_after_it_keeps_to_its_spec():
    env = dk.make_env("CartPole-v1", device="cpu", transforms=[dk.NormalizeReward(), stock.RewardSum()], seed=0)
    total = env.rollout(3)["next", "episode_reward"][-1]
    assert total > 10 and env.observation_spec["episode_reward"].is_in(total)


def test_a_nan_passes_through_and_spoils_nothing():
    normalizer = dk.NormalizeReward(gamma=1)
    found = [normalizer._step(TensorDict(), TensorDict(reward=r))["reward"].item() for r in (1.0, np.nan, 2.0, 4.0)]
    assert np.isnan(found[1])
    assert found[-1] == pytest.approx(4 / variance_of([1, 3, 7]) ** 0.5)


def test_on_stored_data_it_scales_and_counts_nothing():
    normalizer, raw = dk.NormalizeReward(), torch.tensor([[1.0], [-900.0]])
    roll(ours([7], normalizer, device="cpu"), steps=20)
    for _ in range(2):
        found = normalizer.clone()(TensorDict({("next", "reward"): raw}, [2]))["next", "reward"]
        np.testing.assert_allclose(found, peer([7], 20)[1].normalize_reward(raw.numpy()), rtol=1e-5)


@pytest.mark.parametrize("options", [{"gamma": 1.5}, {"gamma": "0.9"}, {"epsilon": -1}, {"clip": 0}])
def test_a_bad_option_is_refused(options):
    with pytest.raises(dk.DeviceKitError, match=f"{next(iter(options))} is"):
        dk.NormalizeReward(**options)
