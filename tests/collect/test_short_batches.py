"""Short batches keep their policy steps, and still follow every change that is made between two of them."""

import pytest
import torch
from tensordict.nn import NormalParamExtractor
from torch import nn
from torchrl.collectors import Collector
from torchrl.envs import ExplorationType

import torchrl_devicekit as dk
from tests.collect import parts
from tests.collect.parts import short_env
from torchrl_devicekit.engine import policy as policy_steps


def layers(collector):
    return collector.policy[0].module[0]


def assign_weights(collector):
    state = {key: -value for key, value in collector.policy.state_dict().items()}
    collector.policy.load_state_dict(state, assign=True)


def narrow_bounds(collector):
    collector.policy[1].distribution_kwargs["high"].mul_(0.5)


def new_options(collector):
    collector.policy[1].distribution_kwargs["tanh_loc"] = True
    collector.policy[1].distribution_kwargs["upscale"] = 0.1


def new_network(collector):
    collector.policy[0].module = nn.Sequential(parts.mlp(outputs=4), NormalParamExtractor()).to(collector.env.device)


CHANGES = {
    "weights in place": lambda c: layers(c)[0].weight.data.neg_(),
    "new memory": lambda c: setattr(layers(c)[0].weight, "data", -layers(c)[0].weight.data),
    "new parameters": assign_weights,
    "a new layer": lambda c: layers(c).__setitem__(1, nn.ReLU()),
    "one more layer": lambda c: layers(c).append(nn.Sigmoid()),
    "a hook": lambda c: layers(c)[0].register_forward_hook(lambda module, inputs, output: -output),
    "a new forward": lambda c: setattr(layers(c)[1], "forward", torch.sin),
    "a new module": new_network,
    "bounds": narrow_bounds,
    "options": new_options,
    "the exploration type": lambda c: setattr(c, "exploration_type", ExplorationType.DETERMINISTIC),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("device", ["cpu", "mps"])
def test_a_change_between_batches_counts_as_in_stock(mps, device, change):
    def run(kind, change):
        torch.manual_seed(0)
        env = short_env(device)
        collector = kind(env, parts.stochastic(env), frames_per_batch=1)
        collector.next(), collector.next()
        change(collector)
        return collector.next()["action"].cpu()

    want = run(Collector, CHANGES[change])
    torch.testing.assert_close(run(dk.make_collector, CHANGES[change]), want)
    assert not torch.allclose(run(dk.make_collector, id), want)


@pytest.mark.parametrize("device", ["cpu", "mps"])
def test_training_and_annealing_build_nothing_anew(mps, monkeypatch, device):
    env = short_env(device)
    policy = parts.gaussian_noise(env)
    collector, optimizer = (
        dk.make_collector(env, policy, frames_per_batch=1),
        torch.optim.SGD(policy.parameters()),
    )
    collector.next(), collector.next()
    built, build = [], policy_steps.build_steps
    monkeypatch.setattr(policy_steps, "build_steps", lambda *arguments: built.append(1) or build(*arguments))
    for _ in range(10):
        policy[0].module(collector.next()["observation"]).sum().backward()
        optimizer.step(), policy[1].step()
    assert built == []
    policy[0].module.append(nn.Tanh())
    collector.next()
    assert built


@pytest.mark.parametrize("count", [None, 2])
def test_batches_of_one_step_are_the_steps_of_a_long_one_and_share_no_memory(count):
    def collect(steps):
        torch.manual_seed(0)
        env = dk.make_env("Pendulum-v1", num_envs=count, device="cpu", seed=0)
        envs = count or 1
        return list(dk.make_collector(env, None, frames_per_batch=steps * envs, total_frames=3 * envs))

    short, (long,) = collect(1), collect(3)
    assert (torch.cat(short, -1) == long).all() and short[0].names == long.names
    short[0]["next", "observation"].zero_()
    assert torch.equal(short[1]["observation"][..., 0, :], long["observation"][..., 1, :])
