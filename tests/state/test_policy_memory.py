"""What a policy remembers outside its state dict is saved, and its settings and weights are not."""

from dataclasses import make_dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.modules import MultiAgentMLP

import torchrl_devicekit as dk
from tests.collect.stateful import MEMORIES, Own, Remembering
from tests.state.test_replay import through_a_file
from torchrl_devicekit.state.policy_memory import load_policy_memory, save_policy_memory
from torchrl_devicekit.state.snapshot import restore_on_error


@pytest.mark.parametrize("kind", MEMORIES)
@pytest.mark.parametrize(("saved_on", "loaded_on"), [("cpu", "mps"), ("mps", "cpu")])
def test_a_fresh_policy_on_another_device_goes_on_alike_and_can_go_back(mps, kind, saved_on, loaded_on):
    first, second, x = Remembering(kind).to(saved_on), Remembering(kind).to(loaded_on), torch.ones(3)
    second.load_state_dict(first.state_dict())
    empty = save_policy_memory(first)
    first(x.to(saved_on))
    load_policy_memory(second, through_a_file(save_policy_memory(first)))
    torch.testing.assert_close(second(x.to(loaded_on)).cpu(), first(x.to(saved_on)).cpu())
    load_policy_memory(second, empty)
    assert second.memory is None


class Noise:
    """Exploration noise that goes on from step to step, in an object that is no module."""

    def __init__(self):
        self.random, self.torch_random = np.random.default_rng(0), torch.Generator().manual_seed(0)
        self.memory = TensorDict(last=torch.zeros(1))

    def act(self, observation):
        draw = self.random.normal() + torch.randn(1, generator=self.torch_random)
        self.memory = TensorDict(last=0.9 * self.memory["last"] + 0.1 * draw)
        return self.memory["last"]

    def __call__(self, tensordict):
        return tensordict.set("action", self.act(tensordict["observation"]))


class NoisyModule(nn.Module):
    def __init__(self):
        super().__init__()
        Noise.__init__(self)

    forward = Noise.act


POLICIES = {
    "object": Noise,
    "method": lambda: TensorDictModule(Noise().act, ["observation"], ["action"]),
    "module": lambda: TensorDictModule(NoisyModule(), ["observation"], ["action"]),
}


@pytest.mark.parametrize(("kind", "workers"), [*((kind, 0) for kind in POLICIES), ("module", 1)])
def test_generators_and_tensordicts_resume_in_any_kind_of_policy(kind, workers):
    def build():
        make = lambda: dk.make_env("Pendulum-v1", device="cpu", seed=0)  # noqa: E731
        return dk.make_collector(make, POLICIES[kind](), frames_per_batch=5, resumable=True, workers=workers)

    first, second = build(), build()
    first.next()
    second.load_state_dict(through_a_file(first.state_dict()))
    assert torch.equal(second.next()["action"], first.next()["action"])
    first.shutdown(), second.shutdown()


def test_settings_weights_and_shared_tensors_are_left_alone():
    class Recurrent(nn.GRU):
        pass

    def build(**settings):
        policy = Own(bounds=bounds, spec=dk.make_env("Pendulum-v1", device="cpu").action_spec, **settings)
        policy.parts = nn.ModuleList([Recurrent(3, 2), MultiAgentMLP(3, 1, 2, centralized=False, share_params=True)])
        return policy

    bounds = torch.ones(2)
    saved, policy = save_policy_memory(build(gain=1.0, clip=None)), build(gain=2.0, clip=0.5)
    load_policy_memory(policy, saved)
    assert saved.keys() == {"bounds", "clip"}
    assert (policy.gain, policy.clip) == (2.0, 0.5) and policy.bounds is bounds


@pytest.mark.parametrize(("error", "raised"), [(KeyError, dk.DeviceKitError), (KeyboardInterrupt, KeyboardInterrupt)])
def test_a_failed_load_leaves_the_weights_the_memory_and_the_env_as_they_were(error, raised):
    def read():
        return [policy.state_dict(), policy.memory, env.state_dict()]

    policy, other = Remembering("tensor"), Remembering("tensor")
    env = dk.make_env("Pendulum-v1", device="cpu", normalize_obs=True)
    env.reset(), policy(torch.ones(3))
    before = through_a_file(read())
    with pytest.raises(raised), restore_on_error(env, policy, None):
        policy.load_state_dict(other.state_dict()), policy(torch.ones(3)), env.rollout(3)
        raise error
    torch.testing.assert_close(read(), before, rtol=0, atol=0)


@pytest.mark.parametrize("holder", [dict, SimpleNamespace, make_dataclass("Memory", ["hidden", "steps"])])
def test_memory_beside_plain_values_comes_back(holder):
    def build(value):
        (loop := []).append(loop)
        return Own(None, memory=holder(hidden=torch.full((2,), value), steps=1), loop=loop)

    load_policy_memory(fresh := build(0.0), through_a_file(save_policy_memory(build(3.0))))
    assert (fresh.memory["hidden"] if holder is dict else fresh.memory.hidden).tolist() == [3, 3]
