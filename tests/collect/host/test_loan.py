import argparse
import pickle

import pytest
import torch
from tensordict.nn import TensorDictModule
from torch import nn

import torchrl_devicekit as dk
from tests.collect import parts
from tests.collect.parts import assert_same, short_env
from torchrl_devicekit.collect.workers.host_pickle import HostPickle


class Stateful(nn.Module):
    """Keeps state in each way that people do."""

    def __init__(self, device):
        super().__init__()
        self.device, self.name = device, str(device)
        self.net, self.norm = parts.mlp().to(device), nn.BatchNorm1d(3, device=device)
        self.register_buffer("in_place", torch.zeros((), device=device))
        self.register_buffer("replaced", torch.zeros((), device=device))
        self.plain, self.calls = torch.zeros((), device=device), 0

    def forward(self, observation):
        self.in_place += 1
        self.replaced = self.replaced + 2
        self.plain = self.plain + torch.ones((), device=self.device) + torch.ones((), device=self.name)
        self.calls += 1
        return self.net(self.norm(observation) * (self.in_place + self.replaced + self.plain + self.calls).cos())


def test_what_acting_changes_reaches_the_policy(accelerator):
    def run(act_on):
        torch.manual_seed(0)
        policy = TensorDictModule(Stateful(accelerator), ["observation"], ["action"])
        collector = dk.make_collector(
            short_env(num_envs=3), policy, frames_per_batch=30, total_frames=60, act_on=act_on
        )
        return policy.module, list(collector)[-1]

    (on_host, host_batch), (on_device, device_batch) = run("cpu"), run("device")
    assert on_host.calls == on_device.calls >= 20
    torch.testing.assert_close(on_host.plain, on_device.plain)
    torch.testing.assert_close(on_host.state_dict(), on_device.state_dict())
    assert_same(host_batch, device_batch)


def test_a_function_over_a_device_module_acts_on_the_host(accelerator):
    net = parts.mlp().to(accelerator)

    def policy(tensordict):
        return tensordict.set("action", net(tensordict["observation"]))

    assert dk.make_collector(short_env(), policy, frames_per_batch=10).act_on == "device"
    for batch in dk.make_collector(short_env(), policy, frames_per_batch=10, total_frames=20, act_on="cpu"):
        with torch.no_grad():
            torch.testing.assert_close(batch["action"], net(batch["observation"]))
            net[0].weight.neg_()


@pytest.mark.filterwarnings("ignore:Lazy modules")
def test_lazy_layers_get_one_set_of_weights(accelerator):
    net = nn.Sequential(nn.LazyLinear(2, device=accelerator), nn.Tanh())
    policy = TensorDictModule(net, ["observation"], ["action"])
    for batch in dk.make_collector(short_env(), policy, frames_per_batch=10, total_frames=20, act_on="cpu"):
        torch.testing.assert_close(batch["action"], net(batch["observation"]))


def test_a_host_pickle_carries_nothing_of_the_device(accelerator):
    module = Stateful(accelerator)
    module.tied = module.net[0].weight
    opened = pickle.loads(pickle.dumps(HostPickle(module))).open()
    assert (opened.device, opened.name, opened.plain.device) == (torch.device("cpu"), "cpu", torch.device("cpu"))
    assert opened.tied is opened.net[0].weight
    torch.testing.assert_close(opened.state_dict(), {name: value.cpu() for name, value in module.state_dict().items()})


def test_names_that_only_look_like_devices_are_left_alone():
    options = argparse.Namespace(cuda=True, device="cuda:0")

    def describe():
        return options.cuda, options.device, torch.backends.mps.__name__, torch.cuda.__name__

    assert HostPickle(describe).open()() == (True, "cpu", "torch.backends.mps", "torch.cuda")
