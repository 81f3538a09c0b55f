"""Wherever the policy acts, it has the learner's present weights, and the learner gets its running statistics."""

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.modules import MultiAgentMLP

import torchrl_devicekit as dk
from tests.collect.stateful import pendulum
from tests.collect.test_resume import assert_identical, through_a_file


class Counting(nn.Module):
    """Gives the number of its calls as its action."""

    def __init__(self, way="in place"):
        super().__init__()
        self.way, self.unused = way, nn.Linear(1, 1)
        self.register_buffer("count", None if way == "made late" else torch.zeros(1), way != "not persistent")

    def forward(self, observation):
        if self.way == "in place":
            return self.count.add_(1).clone()
        self.count = (observation.new_zeros(1) if self.count is None else self.count) + 1
        return self.count.clone()


def actor(network):
    return TensorDictModule(network, ["observation"], ["action"])


@pytest.mark.parametrize("option", ["device", "policy_device"])
@pytest.mark.parametrize(("home", "place"), [("mps", "cpu"), ("cpu", "mps")])
def test_a_multi_agent_network_is_followed_saved_and_loaded(mps, option, home, place):
    network = MultiAgentMLP(3, 1, 2, centralized=False, share_params=True, device=home, depth=1, num_cells=8)
    collector = dk.make_collector(pendulum(num_envs=2), actor(network), frames_per_batch=20, **{option: place})
    assert collector.next()["action"].all()
    state = through_a_file(collector.state_dict())
    for parameter in network.parameters():
        nn.init.zeros_(parameter)
    assert not collector.next()["action"].any()
    collector.load_state_dict(state)
    assert collector.next()["action"].all()


@pytest.mark.parametrize(("home", "place"), [("mps", "cpu"), ("cpu", "mps")])
def test_statistics_come_back_from_a_copy_on_another_device(mps, home, place):
    collector = dk.make_collector(pendulum(), actor(network := Counting().to(home)), frames_per_batch=10, device=place)
    network.count.zero_()
    collector.next()
    assert collector.next()["action"][-1] == network.count.item() == 20


@pytest.mark.parametrize("held", ["as a module", "in a closure"])
@pytest.mark.parametrize("way", ["in place", "rebound", "made late", "not persistent"])
def test_statistics_come_back_from_the_first_worker_and_go_no_further(mps, pooled, way, held):
    network = Counting(way).to("mps")
    policy = actor(network if held == "as a module" else lambda observation: network(observation))
    collector = pooled(lambda: pendulum("cpu"), policy, workers=2)
    network.count = torch.zeros(1, device="mps") if way != "made late" else None
    for batches in (1, 2):
        assert collector.next()["action"][:, -1, 0].tolist() == [10 * batches] * 2
        assert network.count.item() == 10 * batches and network.count.device == mps.device
    for _ in range(2):  # The second time, the learner's value is the one that it last sent.
        network.count.zero_()
        assert collector.next()["action"][:, -1, 0].tolist() == [10, 10]


class Summing(nn.Module):
    """Keeps its own env's memory, in a buffer or in an attribute."""

    def __init__(self, as_buffer):
        super().__init__()
        self.unused = nn.Linear(1, 1)
        self.register_buffer("total", torch.zeros(1), False) if as_buffer else setattr(self, "total", torch.zeros(1))

    def forward(self, observation):
        self.total = self.total + observation[:1]
        return self.total.clone()


@pytest.mark.parametrize("as_buffer", [True, False])
def test_each_worker_keeps_and_resumes_its_own_memory(pooled, as_buffer):
    def build():
        collector = pooled(lambda: pendulum("cpu"), actor(network := Summing(as_buffer)), workers=2, resumable=True)
        network.total = torch.zeros(1)
        return collector

    first, second = build(), build()
    data = torch.cat([first.next() for _ in range(3)], -1)
    torch.testing.assert_close(data["action"], data["observation"][..., :1].cumsum(1))
    second.load_state_dict(through_a_file(first.state_dict()))
    for _ in range(2):
        assert_identical(second.next(), first.next())


def test_a_change_that_the_learner_makes_during_a_batch_wins(mps):
    def interfere(data):
        network.count.fill_(-5)
        return data

    network = Counting()
    collector = dk.make_collector(pendulum(transforms=[interfere]), actor(network), frames_per_batch=10, device="mps")
    network.count.zero_()
    assert collector.next()["action"][-1] == 10 and network.count == -5


@pytest.mark.parametrize("sync", [True, False])
def test_a_normalizer_in_the_policy_counts_every_worker_s_frames(pooled, sync):
    normalizer = dk.NormalizeObservation(["observation"], ["normalized"])
    policy = TensorDictSequential(
        TensorDictModule(
            lambda x: normalizer(TensorDict(observation=x))["normalized"], ["observation"], ["normalized"]
        ),
        TensorDictModule(nn.Linear(3, 1), ["normalized"], ["action"]),
    )
    collector = pooled(lambda: pendulum("cpu"), policy, workers=2, sync=sync)
    normalizer.moments.clear()
    seen = torch.cat([collector.next()["observation"].reshape(-1, 3) for _ in range(3)]).double()
    assert normalizer.moments["observation"].count == 60
    torch.testing.assert_close(normalizer.mean(), seen.mean(0))
