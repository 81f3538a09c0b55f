"""Copies and waits, counted exactly by the simulator."""

import pytest
import torch
from tensordict.nn import TensorDictModule
from torchrl.envs import CatFrames, TrajCounter

import torchrl_devicekit as dk
from tests.collect import parts
from tests.runs import mixed


def pendulum(**kwargs):
    env = dk.make_env("Pendulum-v1", normalize_obs=True, seed=0, **{"max_steps": 1000, **kwargs})
    return env, TensorDictModule(parts.mlp(3, 1, 64), ["observation"], ["action"]).to(env.device)


def counted(simulation, work):
    simulation.reset_counts()
    with torch.no_grad():
        work()
    counts = simulation.counts
    return torch.tensor([counts.uploads, counts.downloads, counts.waits, counts.syncs])


def for_more_steps(simulation, env, policy, steps):
    """What 'steps' more steps cost: uploads, downloads, waits and syncs."""
    env.rollout(2, policy)
    short = counted(simulation, lambda: env.rollout(steps, policy, break_when_any_done=False))
    return (counted(simulation, lambda: env.rollout(2 * steps, policy, break_when_any_done=False)) - short).tolist()


@pytest.mark.parametrize("num_envs", [None, 4])
@pytest.mark.parametrize("general", [False, True], ids=["lean", "general"])
def test_a_step_uploads_once_a_dtype_and_waits_for_the_action_alone(simulation, num_envs, general):
    env, policy = pendulum(num_envs=num_envs, transforms=[TrajCounter()] * general)
    assert (env.lean is None) == general
    assert for_more_steps(simulation, env, lambda tensordict: policy(tensordict), 20) == [3 * 20, 20, 20, 0]


@pytest.mark.parametrize("num_envs", [None, 4])
def test_a_plain_module_is_sent_only_what_it_reads(simulation, num_envs):
    assert for_more_steps(simulation, *pendulum(num_envs=num_envs), 20) == [20, 20, 20, 0]


@pytest.mark.parametrize("num_envs", [None, 4])
def test_a_reset_costs_at_most_as_many_uploads_again(simulation, num_envs):
    uploads, *others = for_more_steps(simulation, *pendulum(num_envs=num_envs, max_steps=5), 20)
    assert uploads <= 3 * (20 + 4)
    assert others == [20, 20, 0]


def test_a_device_side_transform_adds_no_crossing(simulation):
    env, policy = pendulum()
    assert for_more_steps(simulation, mixed(env), policy, 20) == [3 * 20, 20, 20, 0]


def test_partial_resets_read_nothing_back(simulation):
    env = parts.short_env(num_envs=4, max_steps=100)
    policy = parts.deterministic(env)
    env.reset()  # The specs cross at first use.
    uploads, *others = counted(simulation, lambda: env.rollout(30, policy, break_when_any_done=False)).tolist()
    assert uploads <= 3 * 30 + 3
    assert others == [30, 30, 0]


def test_step_and_maybe_reset_downloads_only_the_action(simulation):
    env, policy = pendulum()
    given = env.step_and_maybe_reset(policy(env.reset()))[1]
    assert counted(simulation, lambda: env.step_and_maybe_reset(policy(given))).tolist() == [3, 1, 1, 0]


def test_images_cross_as_bytes(simulation):
    env = parts.short_env(name="int8_action_3200")
    env.reset()  # The specs cross at first use.
    simulation.reset_counts()
    assert env.reset()["observation"].dtype == torch.uint8
    assert 40 * 40 * 3 <= simulation.counts.bytes_up < 40 * 40 * 3 + 16


@pytest.mark.parametrize("policy", [parts.deterministic, parts.stochastic, parts.gaussian_noise, parts.gru])
@pytest.mark.parametrize("frames", [20, 400])
def test_a_batch_crosses_once_whatever_its_length(simulation, policy, frames):
    env = parts.short_env(num_envs=2, normalize_obs=True, max_steps=6)
    batches = iter(dk.make_collector(env, policy(env), frames_per_batch=frames, act_on="cpu"))
    uploads, downloads, _, syncs = counted(simulation, lambda: next(batches)).tolist()
    assert uploads + downloads <= 25
    assert syncs == 0
    uploads, downloads, waits, syncs = counted(simulation, lambda: next(batches)).tolist()
    assert (uploads, syncs) == (3, 0)
    assert downloads == waits <= 2  # The weights, and the integer buffers of an exploration module.


def test_stock_device_side_transforms_do_not_make_a_batch_cross_more_often(simulation):
    env, policy = pendulum()
    env.append_transform(CatFrames(2, dim=-1, in_keys=["observation"], out_keys=["frames"]))
    batches = iter(dk.make_collector(env, policy, frames_per_batch=100))
    next(batches)
    assert counted(simulation, lambda: next(batches)).tolist() == [3 + 1, 1, 1, 0]
