"""What acts on the CPU gives the stock collector's data, and leaves the user's program alone."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import gymnasium
import numpy as np
import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl import envs, modules
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, ReplayBuffer

import torchrl_devicekit as dk
from tests.collect import parts
from tests.collect.stateful import (
    NETWORKS,
    STATES,
    Own,
    actor,
    agrees_with_stock,
    assert_acts_on,
    column,
    linear,
    pendulum,
)
from tests.collect.test_stock_parity import Tally
from torchrl_devicekit.collect.host.cpu_copy import CpuCopy

DEVICE = "mps"
data = None


def test_a_global_and_a_string_are_never_rewritten(mps):
    network = Own(
        lambda self, x: self.seen.update([DEVICE, self.config["run"]]) or 0, config={"run": "mps"}, seen=set()
    )
    collector = dk.make_collector(pendulum(), actor(network), frames_per_batch=10)
    collector.next()
    assert network.seen == {"mps"} and collector.act_on == "cpu"


def test_an_unrelated_global_does_not_decide_where_the_policy_acts(mps, monkeypatch):
    monkeypatch.setitem(globals(), "data", torch.zeros(2_000_000, device="mps"))
    policy = linear("mps")
    policy.module.register_forward_hook(lambda module, inputs, output: output.data)
    assert dk.make_collector(pendulum(), policy, frames_per_batch=10).act_on == "cpu"


def test_no_thread_sees_anything_move(mps):
    env, policy, seen = pendulum().append_transform(envs.RewardScaling(0.0, 2.0)), linear("mps"), set()

    def look():
        seen.update([env.device, env.action_spec.device, *(t.device for t in [*policy.parameters(), *env.buffers()])])

    with ThreadPoolExecutor(1) as pool:
        policy.module.register_forward_hook(lambda *_: pool.submit(look).result())
        (collector := dk.make_collector(env, policy, frames_per_batch=10)).next()
    assert seen == {mps.device} and collector.act_on == "cpu"


@dataclasses.dataclass(slots=True)
class Settings:
    device: torch.device
    shift: torch.Tensor


def test_the_usual_class_of_one_s_own_acts_on_the_cpu(mps):
    def sample(self, x):
        self.counts["calls"] += 1
        self.steps += 1
        self.total = self.total + x[0]
        mean = x[:1].to(self.device).to(self.settings.device) * self.total + self.settings.shift + self.pair[0].bias
        return torch.distributions.Normal(mean / self.steps, self.log_std.exp()).sample() + self.rng.normal()

    def scenario(kind):
        settings = Settings(mps.device, torch.ones(1, device="mps"))
        attributes = {"space": gymnasium.spaces.Box(-1, 1, (1,)), "device": mps.device, "settings": settings}
        network = Own(sample, counts={"calls": 0}, rng=np.random.default_rng(0), **attributes)
        network.log_std, network.pair = nn.Parameter(torch.zeros(1)), (network.layer, None)
        network.register_buffer("steps", torch.zeros(()))
        network.register_buffer("total", torch.zeros(()))
        collector = kind(pendulum(), actor(network), frames_per_batch=50)
        collector.next(), mps.reset_counts()
        batch = collector.next()
        assert_acts_on(collector, "cpu")
        assert kind is Collector or mps.counts.waits <= 6
        assert network.total.device == network.steps.device == mps.device
        return batch["action"].cpu(), network.counts, network.steps.cpu(), network.total.cpu()

    agrees_with_stock(scenario)


@pytest.mark.parametrize("state", ["numpy generator", "torch generator", "dict", "deque", "frozen parameter"])
def test_a_policy_keeps_its_state_between_batches_and_on_the_device(mps, state):
    def scenario(kind):
        env, policy = pendulum(), STATES[state]().on("mps")
        collector = kind(env, policy, frames_per_batch=10)
        seen = column(iter(collector), "extra")
        assert_acts_on(collector, "cpu")
        with torch.no_grad():
            return seen, policy(env.reset())["extra"].cpu()

    agrees_with_stock(scenario)


def test_a_device_side_transform_keeps_its_state_and_crosses_once(mps):
    def scenario(kind):
        env = pendulum().append_transform(tally := Tally("mps"))
        batches = iter(kind(env, linear("mps"), frames_per_batch=30))
        mps.reset_counts()
        seen = column(batches, "tally")
        assert kind is Collector or mps.counts.waits <= 20
        assert tally.total.device == env.device == env.action_spec.device == mps.device
        return seen, tally.counts, tally.total.cpu()

    agrees_with_stock(scenario)


@pytest.mark.parametrize("change", ["attribute", "module", "class", "parameter", "data", "hook", "container", "mode"])
def test_a_change_between_batches_reaches_the_copy(mps, change):
    def scenario(kind):
        network = Own(lambda self, x: self.gain * self.training + sum(self.terms), gain=1.0, terms=[])
        collector = kind(pendulum(), actor(network), frames_per_batch=10)
        collector.next()
        new = torch.full((1,), 0.25, device="mps")
        {
            "attribute": lambda: setattr(network, "gain", new),
            "module": lambda: setattr(network, "layer", nn.Sequential(network.layer, nn.Tanh())),
            "class": lambda: nn.utils.parametrize.register_parametrization(network.layer, "weight", nn.Tanh()),
            "parameter": lambda: setattr(network.layer, "bias", nn.Parameter(new)),
            "data": lambda: network.layer.weight.data.neg_(),
            "hook": lambda: network.layer.register_forward_hook(lambda module, inputs, output: -output),
            "container": lambda: network.terms.append(new),
            "mode": network.eval,
        }[change]()
        seen = collector.next()["action"].cpu()
        assert_acts_on(collector, "cpu")
        return seen

    agrees_with_stock(scenario)


@pytest.mark.parametrize("options", [{}, {"replay_buffer": ReplayBuffer(storage=LazyTensorStorage(99))}])
def test_a_hook_fires_on_its_own_object_as_often_as_under_stock(mps, options):
    class Log(list):
        def hook(self, module, inputs, output):
            self.append(output.cpu())

    def scenario(kind):
        policy, log = linear("mps"), Log()
        policy.module.register_forward_hook(log.hook)
        list(kind(pendulum(), policy, frames_per_batch=10, total_frames=20, **options))
        return torch.stack(log)

    agrees_with_stock(scenario)


@pytest.mark.parametrize("network", sorted(NETWORKS.keys() - {"scripted"}))
def test_these_networks_act_on_the_cpu_with_the_learner_s_weights(mps, network):
    policy = actor(NETWORKS[network]())
    collector = dk.make_collector(pendulum(), policy, frames_per_batch=10)
    optimizer = torch.optim.SGD(policy.parameters(), 0.1)
    for _ in range(2):
        batch = collector.next()
        action = policy.module(batch["observation"])
        torch.testing.assert_close(batch["action"].cpu(), action.detach().cpu())
        action.mean().backward()
        optimizer.step()
    assert_acts_on(collector, "cpu")


@pytest.mark.parametrize("share", [False, True])
def test_a_multi_agent_actor_acts_on_the_cpu(mps, share):
    def scenario(kind):
        torch.manual_seed(0)
        agents = modules.MultiAgentMLP(1, 1, 3, centralized=False, share_params=share, num_cells=[4], device="mps")
        policy = TensorDictSequential(
            TensorDictModule(nn.Unflatten(-1, (3, 1)), ["observation"], ["views"]),
            TensorDictModule(agents, ["views"], ["votes"]),
            TensorDictModule(lambda votes: votes.mean(-2), ["votes"], ["loc"]),
        )
        policy = modules.ProbabilisticActor(policy, {"param": "loc"}, distribution_class=modules.Delta)
        seen = column(iter(collector := kind(pendulum(), policy, frames_per_batch=10)), "action", 2)
        assert_acts_on(collector, "cpu")
        return seen

    agrees_with_stock(scenario)


def test_a_policy_that_follows_a_gradient_of_its_input_acts_on_the_cpu(mps):
    def climb(self, x):
        with torch.enable_grad():
            given = x.clone().requires_grad_()
            return torch.autograd.grad(self.layer(given).square().sum(), given)[0][:1]

    def scenario(kind):
        seen = column(iter(collector := kind(pendulum(), actor(Own(climb)), frames_per_batch=10)), "action", 2)
        assert_acts_on(collector, "cpu")
        return seen

    agrees_with_stock(scenario)


def test_a_long_log_is_not_read_for_each_batch(mps):
    class Log(list):
        reads = 0

        def __iter__(self):
            self.reads += 1
            return super().__iter__()

    network = Own(lambda self, x: self.log.append((x[0].item(), "step")) or 0, log=Log())
    collector = dk.make_collector(pendulum(), actor(network), frames_per_batch=10)
    network.log.extend([(0.0, "earlier")] * 2000)
    collector.next()
    reads, batch = network.log.reads, collector.next()
    assert network.log.reads == reads and collector.act_on == "cpu"
    assert [value for value, _ in network.log[-10:]] == batch["observation"][:, 0].tolist()


def test_weights_that_are_parts_of_one_vector_act_on_the_cpu(mps):
    policy = linear("mps")
    nn.utils.vector_to_parameters(torch.arange(4.0, device="mps") / 9, policy.parameters())
    batch = (collector := dk.make_collector(pendulum(), policy, frames_per_batch=10)).next()
    torch.testing.assert_close(batch["action"].cpu(), policy.module(batch["observation"]).detach().cpu())
    assert_acts_on(collector, "cpu")


@pytest.mark.parametrize("side", ["host", "device"])
def test_a_changed_setting_takes_effect(mps, side):
    counter, scaling = envs.StepCounter(10), envs.RewardScaling(0.0, 1.0)
    env = (
        pendulum(transforms=[counter, scaling])
        if side == "host"
        else pendulum().append_transform(envs.Compose(counter, scaling))
    )
    batches = iter(dk.make_collector(env, linear("mps"), frames_per_batch=20))
    next(batches)
    counter.max_steps, scaling.scale.data = 4, torch.zeros_like(scaling.scale)
    batch = next(batches)
    assert batch["next", "step_count"].max() == 4 and not batch["next", "reward"].any()
    counter.update_done = False
    assert not next(batches)["next", "done"].any()


def test_a_transform_that_steps_its_parent_runs_on_the_host(mps):
    def scenario(kind):
        env = pendulum().append_transform(envs.RewardScaling(1.0, 2.0)).append_transform(envs.FrameSkipTransform(2))
        batches = iter(kind(env, linear("mps"), frames_per_batch=20))
        next(batches), mps.reset_counts()
        seen = column(batches, ("next", "reward"))
        assert kind is Collector or mps.counts.waits <= 15
        return seen, env.rollout(2, linear("mps"))["next", "reward"].cpu()

    agrees_with_stock(scenario)


@pytest.mark.parametrize("place", ["wrapper", "function"])
def test_a_host_side_that_uses_the_policy_on_the_device_finds_it_there(mps, place):
    class Rival(gymnasium.RewardWrapper):
        def reward(self, reward):
            return reward + self.network(torch.ones(3, device="mps")).item()

    def scenario(kind):
        network = (policy := linear("mps")).module
        if place == "wrapper":
            env = dk.make_env(Rival(gymnasium.make("Pendulum-v1")), seed=0)
            env.gym_env.network = network
        else:
            env = pendulum(
                transforms=[
                    lambda data: data.set(
                        "observation", data["observation"] + network(torch.ones(3, device="mps")).cpu()
                    )
                ]
            )
        return column(iter(kind(env, policy, frames_per_batch=10)), ("next", "reward"))

    agrees_with_stock(scenario)


class OwnMask(envs.ActionMask):
    pass


@pytest.mark.parametrize("kind", [envs.ActionMask, OwnMask])
@pytest.mark.parametrize("side", ["host", "device"])
@pytest.mark.parametrize("options", [{}, {"max_frames_per_traj": 3}])
def test_exploration_obeys_the_mask_on_the_env_s_spec(mps, kind, side, options):
    env = parts.short_env(name="info_action_mask", info_keys=["action_mask"], transforms=[kind()] * (side == "host"))
    env = env.append_transform(kind()) if side == "device" else env
    greedy = modules.QValueActor(nn.Linear(3, 4), spec=env.action_spec)
    policy = TensorDictSequential(greedy, modules.EGreedyModule(env.action_spec, 1.0, 1.0)).to("mps")
    collector = dk.make_collector(env, policy, frames_per_batch=30, total_frames=60, **options)
    assert all(batch["action_mask"][batch["action"].bool()].all() for batch in collector)
    assert_acts_on(collector, "cpu")
    assert env.action_spec.mask.device == mps.device


@pytest.mark.parametrize("side", ["host", "device"])
def test_so_does_a_policy_that_lives_on_the_cpu(mps, side):
    mask = envs.ActionMask()
    env = parts.short_env(name="info_action_mask", info_keys=["action_mask"], transforms=[mask] * (side == "host"))
    env = env.append_transform(mask) if side == "device" else env
    greedy = modules.QValueActor(nn.Linear(3, 4), spec=env.action_spec)
    policy = TensorDictSequential(greedy, modules.EGreedyModule(env.action_spec, 1.0, 1.0)).to("cpu")
    collector = dk.make_collector(env, policy, frames_per_batch=30, total_frames=60)
    assert all(batch["action_mask"][batch["action"].bool()].all() for batch in collector)
    assert_acts_on(collector, "cpu", "masks")


@pytest.mark.parametrize("fill", ["set", "tensors", "short lists", "tuple"])
def test_a_growing_container_is_not_read_for_each_batch(mps, fill, monkeypatch):
    network = Own(lambda self, x: self.seen.add(x[0].item()) or 0, seen=set(), log=[])
    collector = dk.make_collector(pendulum(), actor(network), frames_per_batch=10)
    collector.next()
    if fill == "set":
        network.seen.update((float(index), 0.0) for index in range(5000))
    else:
        logs = {"tensors": lambda: [torch.ones(1, device="mps") for _ in range(200)], "tuple": lambda: (0.5,) * 5000}
        network.log = logs.get(fill, lambda: [[0.5] * 100 for _ in range(50)])()
    collector.next()
    read, convert = [], CpuCopy._convert
    monkeypatch.setattr(CpuCopy, "_convert", lambda *arguments: read.append(1) or convert(*arguments))
    batch = collector.next()
    assert len(read) < 100 and batch["observation"][-1, 0].item() in network.seen
    assert collector.act_on == "cpu" if fill == "set" else "Own.log holds too many" in collector.act_on_reason
