"""VMAS envs give a plain loop's data, under ``VmasWrapper``'s keys, on the host or on their own device."""

import pytest
import torch
from torchrl.envs import VmasWrapper, check_env_specs

import torchrl_devicekit as dk
from tests.runs import assert_on, assert_same, counting_policy, roll

vmas = pytest.importorskip("vmas")


def navigation(**options):
    return vmas.make_env("navigation", num_envs=3, max_steps=3, n_agents=2, collisions=False, **options)


@pytest.mark.one_device
@pytest.mark.parametrize("options", [{}, {"dict_spaces": True, "terminated_truncated": True}], ids=["lists", "dicts"])
def test_it_gives_a_plain_loop_s_data(accelerator, options):
    env = dk.make_env(navigation(**options), device=accelerator, seed=2)
    data = next(iter(dk.make_collector(env, None, frames_per_batch=21)))
    assert_on(data, accelerator)
    check_env_specs(env)
    raw = navigation(terminated_truncated=True)
    seen = raw.reset(seed=2)
    for step in data.cpu().unbind(1):
        assert torch.equal(step["agents", "observation"], torch.stack(seen, 1))
        seen, rewards, terminated, truncated, _ = raw.step(list(step["agents", "action"].unbind(1)))
        assert torch.equal(step["next", "agents", "observation"], torch.stack(seen, 1))
        assert torch.equal(step["next", "agents", "reward"][..., 0], torch.stack(rewards, 1))
        assert torch.equal(step["next", "done"][:, 0], terminated | truncated)
        if options:
            assert torch.equal(step["next", "terminated"][:, 0], terminated)
            assert torch.equal(step["next", "truncated"][:, 0], truncated)
        seen = raw.reset() if truncated.all() else seen


@pytest.mark.parametrize("categorical", [False, True])
def test_keys_and_shapes_are_the_stock_wrapper_s(categorical):
    theirs = VmasWrapper(navigation(continuous_actions=False), categorical_actions=categorical)
    env = dk.make_env(navigation(continuous_actions=False), device="cpu", categorical_action_encoding=categorical)
    runs = []
    for each in (env, theirs):
        each.set_seed(0)
        runs.append(roll(each, counting_policy(each), steps=4))
    assert_same(*runs)


@pytest.mark.one_device
def test_it_stays_on_its_own_device(accelerator):
    raw = navigation(device=accelerator)
    env = dk.make_env(raw)
    assert_on(env.rollout(2), accelerator)
    assert env.base_env.device == raw.world.agents[0].state.pos.device == accelerator


def test_the_normaliser_leaves_info_alone():
    env = dk.make_env(navigation(), device="cpu", normalize_obs=True)
    assert list(env.transform[0].targets) == [("agents", "observation")]


@pytest.mark.parametrize("options", [{"num_envs": 2}, {"num_envs": 3, "parallel": True}, {"frame_skip": 2}])
def test_its_batch_is_its_own(options):
    with pytest.raises(dk.DeviceKitError, match="steps its 3 envs as one"):
        dk.make_env(navigation, device="cpu", **options)


def test_its_gymnasium_wrapper_is_refused_with_the_fix():
    wrapped = vmas.make_env("balance", num_envs=1, wrapper="gym")
    with pytest.raises(dk.DeviceKitError, match="without wrapper="):
        dk.make_env(wrapped, device="cpu")


def test_a_curriculum_reaches_the_scenario():
    raw = navigation()
    env = dk.make_env(raw, device="cpu")
    env.set_attr("max_steps", 2)
    env.set_attr("final_reward", 7.0)
    assert env.rollout(5).shape == (3, 2)
    assert env.get_attr("final_reward") == (raw.scenario.final_reward,) == (7.0,)


def test_another_env_leaves_its_seed_alone():
    raw = navigation()
    wanted = [torch.stack(seen, 1) for seen in (raw.reset(seed=1), raw.reset())]
    env, other = (dk.make_env(navigation(), device="cpu", seed=seed) for seed in (1, 2))
    for seen in wanted:
        other.reset()
        assert torch.equal(env.reset()["agents", "observation"], seen)
