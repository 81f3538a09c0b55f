"""Code that runs at a reset may change the policy, and the change counts at once."""

import gymnasium
import pytest
import torch
from tensordict.nn import AddStateIndependentNormalScale, TensorDictModule, TensorDictSequential
from torch import nn
from torchrl import envs, modules
from torchrl.collectors import Collector

import torchrl_devicekit as dk
from tests.collect.stateful import (
    AtReset,
    Own,
    actor,
    agrees_with_stock,
    assert_acts_on,
    column,
    linear,
    pendulum,
)


class ChangesAtReset(gymnasium.Wrapper):
    def reset(self, **options):
        self.change()
        return self.env.reset(**options)


def env_with(change, place, device):
    if place == "host side":
        return pendulum(device, transforms=[AtReset(change)], max_steps=4)
    if place == "device side":
        return pendulum(device, max_steps=4).append_transform(AtReset(change))
    (wrapper := ChangesAtReset(gymnasium.make("Pendulum-v1"))).change = change
    return dk.make_env(wrapper, device=device, seed=0, max_steps=4)


CHANGES = {
    "vector": lambda network, value: nn.utils.vector_to_parameters(value.repeat(5), network.parameters()),
    "in place": lambda network, value: network[0].bias.detach().add_(value),
    "through data": lambda network, value: network[0].bias.data.add_(value),
    "a scale through data": lambda network, value: network[1].state_independent_scale.data.add_(value),
    "a new parameter": lambda network, value: setattr(network[0], "bias", nn.Parameter(value)),
    "a new layer": lambda network, value: network.__setitem__(0, nn.Linear(3, 1).to(value.device)),
}


@pytest.mark.parametrize("device", ["cpu", "mps"])
@pytest.mark.parametrize(
    ("change", "place"),
    [(change, "host side") for change in CHANGES]
    + [("vector", "device side"), ("through data", "device side"), ("vector", "wrapper"), ("in place", "wrapper")],
)
def test_weights_that_are_set_for_each_episode(mps, device, change, place):
    def scenario(kind):
        torch.manual_seed(0)
        network, episodes = nn.Sequential(nn.Linear(3, 1), AddStateIndependentNormalScale(1)).to(device), []

        def at_reset():
            episodes.append(None)
            CHANGES[change](network, torch.tensor([len(episodes) / 10], device=device))

        policy = TensorDictModule(network, ["observation"], ["action", "scale"])
        collector = kind(env_with(at_reset, place, device), policy, frames_per_batch=12)
        batch = torch.cat([collector.next().cpu().clone() for _ in range(2)])
        assert_acts_on(collector, "cpu")
        return batch["action"], batch["scale"]

    agrees_with_stock(scenario)


def test_a_rollout_follows_them_too():
    policy = linear()
    env = env_with(lambda: nn.utils.vector_to_parameters(torch.rand(4), policy.parameters()), "host side", "cpu")
    with torch.no_grad():
        last = env.rollout(7, policy, break_when_any_done=False)[-1]
        torch.testing.assert_close(last["action"], policy.module(last["observation"]))


def test_a_fast_path_follows_bounds_that_are_written_through_data():
    def scenario(kind):
        squash = modules.TanhModule(["action"], low=-torch.ones(1), high=torch.ones(1))
        env = env_with(lambda: squash.action_high.data.mul_(0.5), "host side", "cpu")
        return kind(env, TensorDictSequential(linear(), squash), frames_per_batch=12).next()["action"]

    agrees_with_stock(scenario)


class WithGoal(Own):
    def set_next_goal(self):
        self.goal = self.goal + 0.1


@pytest.mark.parametrize("device", ["cpu", "mps"])
def test_a_device_side_transform_changes_the_policy_that_it_holds(mps, device):
    def scenario(kind):
        network = WithGoal(lambda self, x: self.goal)
        network.register_buffer("goal", torch.zeros(1, device=device))
        env = env_with(network.set_next_goal, "device side", "mps")
        collector = kind(
            env, actor(network, device), frames_per_batch=10, policy_device=device if kind is Collector else None
        )
        seen = column(iter(collector), "action", 2)
        assert_acts_on(collector, "cpu")
        return seen, network.goal.cpu()

    agrees_with_stock(scenario)


FILLS = {
    "in place": lambda self, x: self.memory.add_(0.1),
    "rebound": lambda self, x: setattr(self, "memory", self.memory + 0.1) or self.memory,
}


@pytest.mark.parametrize("fill", FILLS)
@pytest.mark.parametrize("place", ["host side", "wrapper"])
def test_a_buffer_that_the_policy_fills_and_a_reset_clears(mps, place, fill):
    def scenario(kind):
        network = Own(FILLS[fill])
        network.register_buffer("memory", torch.zeros(1, device="mps"))
        collector = kind(env_with(lambda: network.memory.zero_(), place, "mps"), actor(network), frames_per_batch=10)
        seen = column(iter(collector), "action", 2)
        assert_acts_on(collector, "cpu")
        return seen, network.memory.cpu()

    agrees_with_stock(scenario)


def test_state_outlasts_a_reset_hook(mps):
    def scenario(kind):
        norm, env = nn.BatchNorm1d(3), pendulum(num_envs=4, max_steps=3, transforms=[AtReset(lambda: None)])
        env.append_transform(envs.CatFrames(2, -1, ["observation"], ["frames"]))
        collector = kind(env, actor(nn.Sequential(norm, linear().module)), frames_per_batch=40)
        seen = column(iter(collector), ("next", "frames"), 2)
        assert_acts_on(collector, "cpu")
        return seen, norm.running_mean.cpu(), norm.num_batches_tracked.cpu()

    agrees_with_stock(scenario)


def test_a_reset_hook_costs_one_download_an_episode(mps):
    collector = dk.make_collector(env_with(lambda: None, "host side", "mps"), linear("mps"), frames_per_batch=20)
    collector.next(), mps.reset_counts(), collector.next()
    assert (mps.counts.downloads, mps.counts.uploads) == (1 + 20 // 4, 3)
