"""What the CPU copy cannot serve acts on the device, with the stock collector's data and a reason."""

import threading

import gymnasium
import numpy as np
import pytest
import torch
from torch import nn
from torchrl import envs
from torchrl.collectors import Collector

import torchrl_devicekit as dk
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
from tests.marks import needs_torchscript

DEVICE = "mps"


class Captured:
    """Like a CUDA graph, it is bound to the memory that it was made with."""

    __slots__ = ("source", "target")

    def __init__(self, source, target):
        self.source, self.target = source, target

    def replay(self):
        self.target.copy_(self.source.sum(0, keepdim=True))


def captured():
    def replay(self, x):
        self.source.copy_(x)
        self.graph.replay()
        return self.target.clone()

    source, target = torch.zeros(3, device="mps"), torch.zeros(1, device="mps")
    return Own(replay, source=source, target=target, graph=Captured(source, target))


def hooked():
    network = Own(lambda self, x: self.noise, noise=1.0)
    network.register_forward_pre_hook(lambda *_: setattr(network, "noise", network.noise / 2))
    return network


def counter_beside_a_tensor():
    def count(self, x):
        self.state["calls"] += 1
        return self.state["step"] * self.state["calls"]

    return Own(count, state={"calls": 0, "step": torch.full((1,), 0.01, device="mps")})


def view_of_a_buffer():
    network = Own(lambda self, x: (self.whole.add_(0.01), self.part)[1])
    network.register_buffer("whole", torch.zeros(3, device="mps"))
    network.part = network.whole[1:2]
    return network


def fails_late_in_its_first_call(self, x):
    self.counts["calls"] += 1
    self.total.add_(self.rng.normal() + torch.rand(()).item())
    return self.counts["calls"] + self.total + torch.zeros(1, device=DEVICE) * x[:1]


def makes_a_view(self, x):
    if len(self.state) == 1:
        self.state.append(self.state[0][0])
    self.state[1].copy_(x)
    return self.state[0].sum()


def makes_gradients(self, x):
    with torch.enable_grad():
        self.layer(x).sum().backward()
    return self.layer.bias.grad.clone()


def learns(self, x):
    self.optimizer.zero_grad()
    makes_gradients(self, x)
    return self.optimizer.step() or 0


def learner():
    network = Own(learns)
    network.optimizer = torch.optim.SGD(network.to("mps").parameters(), 0.01, foreach=False)
    return network


def logs(self, x):
    self.log.append(x.to(device="cpu"))
    return float(np.sum([entry.numpy() for entry in self.log]))


#: For each case a network, and what the reason must name.
CASES = {
    "a captured graph": (captured, "Own."),
    "a device generator": (lambda: Own(generator=torch.Generator("mps")), "Own.generator"),
    "a hook changes self": (hooked, "Own.noise"),
    "a counter": (
        lambda: Own(lambda self, x: setattr(self, "calls", self.calls + 1) or self.calls, calls=0),
        "Own.calls",
    ),
    "a counter beside a tensor": (counter_beside_a_tensor, "Own.state"),
    "a view of a buffer": (view_of_a_buffer, "Own.part"),
    "a new view": (lambda: Own(makes_a_view, state=[torch.zeros(2, 3, device="mps")]), "Own.state"),
    "a log on the host": (lambda: Own(logs, log=[]), "Own.log"),
    "gradients": (lambda: Own(makes_gradients), "Linear.weight"),
    "an optimizer": (learner, ""),
    "a device's name": (
        lambda: Own(
            fails_late_in_its_first_call,
            counts={"calls": 0},
            rng=np.random.default_rng(0),
            total=torch.zeros(1, device="mps"),
        ),
        "copy of Own does not work",
    ),
}


@pytest.mark.parametrize("act_on", ["auto", "cpu"])
@pytest.mark.parametrize("case", CASES)
def test_such_a_policy_acts_on_the_device(mps, recwarn, case, act_on):
    build, reason = CASES[case]

    def scenario(kind):
        env, policy, options = pendulum(), actor(build()), {} if kind is Collector else {"act_on": act_on}
        collector = kind(env, policy, frames_per_batch=10, **options)
        seen = column(iter(collector), "action", 2)
        assert_acts_on(collector, "device", reason)
        with torch.no_grad():
            return seen, policy(env.reset())["action"].cpu()

    agrees_with_stock(scenario)
    assert sum("act_on='cpu', but the policy" in str(warning.message) for warning in recwarn) == (act_on == "cpu")


@needs_torchscript
def test_a_scripted_module_is_known_before_any_call(mps):
    network = Own()
    network.unused = NETWORKS["scripted"]()
    assert_acts_on(
        dk.make_collector(pendulum(), actor(network), frames_per_batch=10), "device", "Own.unused is scripted"
    )


def test_an_unknown_kind_counts_only_under_auto(mps):
    policy = actor(Own(lock=threading.Lock()))
    assert_acts_on(dk.make_collector(pendulum(), policy, frames_per_batch=10), "device", "Own.lock holds a lock")
    assert_acts_on(dk.make_collector(pendulum(), policy, frames_per_batch=10, act_on="cpu"), "cpu")


@pytest.mark.filterwarnings("ignore:act_on='cpu', but")
def test_a_function_over_a_network_on_the_device(mps):
    def scenario(kind):
        network, options = linear("mps").module, {} if kind is Collector else {"act_on": "cpu"}

        def policy(given):
            return given.set("action", network(given["observation"]))

        collector = kind(pendulum(), policy, frames_per_batch=10, trust_policy=True, **options)
        return column(iter(collector), "action", 2)

    agrees_with_stock(scenario)


@pytest.mark.filterwarnings("ignore:Lazy modules")
def test_lazy_layers_make_their_weights_on_the_device(mps):
    network = nn.Sequential(nn.LazyLinear(1, device="mps"), nn.Tanh())
    collector = dk.make_collector(pendulum(), actor(network), frames_per_batch=10, total_frames=20)
    for batch in collector:
        torch.testing.assert_close(batch["action"], network(batch["observation"]))
    assert_acts_on(collector, "cpu", "4 parameters")


def test_tensors_that_are_first_kept_later_go_to_the_device_when_the_batch_ends(mps):
    def remember(self, x):
        self.counts["calls"] += 1
        if self.counts["calls"] > 15:
            self.last = x
            self.history.append(x)
        return sum(self.history, self.last * 0).sum() / 100

    def scenario(kind):
        network = Own(remember, counts={"calls": 0}, history=[], last=torch.zeros(3, device="mps"))
        collector = kind(pendulum(), actor(network), frames_per_batch=10)
        seen = column(iter(collector), "action")
        assert_acts_on(collector, "device", "Own.")
        assert {tensor.device for tensor in [network.last, *network.history]} == {mps.device}
        return seen

    agrees_with_stock(scenario)


class Breaks(nn.Module):
    """Names its device, from its `start`-th call."""

    def __init__(self, start):
        super().__init__()
        self.start, self.counts = start, {"calls": 0}

    def forward(self, value):
        result = value * torch.ones(1, device=DEVICE) if self.counts["calls"] >= self.start else value
        self.counts["calls"] += 1
        return result


@pytest.mark.parametrize("start", [0, 15])
def test_a_policy_that_cannot_act_on_the_host_goes_on_on_the_device(mps, start):
    def scenario(kind):
        policy = linear("mps")
        policy.module.append(breaks := Breaks(start))
        collector = kind(pendulum(max_steps=7), policy, frames_per_batch=10)
        seen = column(iter(collector), "observation")
        assert kind is Collector or (collector.act_on == "device" and "does not work" in collector.act_on_reason)
        return seen, breaks.counts

    agrees_with_stock(scenario)


@pytest.mark.filterwarnings("ignore:act_on='cpu', but")
@pytest.mark.parametrize("act_on", ["auto", "cpu"])
@pytest.mark.parametrize("start", [0, 15])
def test_so_does_a_transform(mps, start, act_on):
    class Breaking(envs.Transform):
        def __init__(self):
            super().__init__(in_keys=["reward"], out_keys=["reward"])
            self.breaks = Breaks(start)

        def _apply_transform(self, value):
            return self.breaks(value)

    def scenario(kind):
        env, options = (
            pendulum(max_steps=7).append_transform(Breaking()),
            {} if kind is Collector else {"act_on": act_on},
        )
        collector = kind(env, linear("mps"), frames_per_batch=10, **options)
        seen = column(iter(collector), ("next", "reward"))
        if kind is not Collector:
            assert (
                collector.act_on == ("cpu" if act_on == "cpu" else "device") and "Breaking" in collector.act_on_reason
            )
        return seen, env.transform[-1].breaks.counts

    agrees_with_stock(scenario)


class HalveInPlace(envs.Transform):
    def _step(self, given, outputs):
        return outputs.set("reward", outputs["reward"].mul_(0.5) + torch.zeros(1, device="mps"))


class Repeat(envs.Transform):
    def _step(self, given, outputs):
        second = self.parent._step(given)
        return second.set("reward", second["reward"] + outputs["reward"] + torch.zeros(1, device="mps"))


@pytest.mark.parametrize("transform", [HalveInPlace, Repeat])
def test_nothing_of_a_transform_s_failed_first_call_remains(mps, transform):
    agrees_with_stock(
        lambda kind: column(
            iter(kind(pendulum().append_transform(transform()), linear("mps"), frames_per_batch=10)), ("next", "reward")
        )
    )


def test_a_step_that_cannot_be_undone_is_an_error(mps):
    class Hidden(envs.Transform):
        def _step(self, given, outputs):
            return (second := self.parent.base_env._step(given.cpu())).set("reward", self.breaks(second["reward"]))

    (hidden := Hidden()).breaks = Breaks(0)
    collector = dk.make_collector(pendulum().append_transform(hidden), linear("mps"), frames_per_batch=10)
    with pytest.raises(dk.DeviceKitError, match=r"Hidden has stepped the base env.*act_on='device'"):
        collector.next()
    assert collector.act_on == "device"


def test_a_first_call_is_undone_in_a_long_log_too(mps):
    def scenario(kind):
        network = Own(lambda self, x: self.log.append(1.0) or torch.zeros(1, device=DEVICE), log=[0.0] * 2000)
        assert_acts_on(collector := kind(pendulum(), actor(network), frames_per_batch=10), "device")
        collector.next()
        return len(network.log)

    agrees_with_stock(scenario)


@pytest.mark.parametrize("way", ["in place", "rebound"])
def test_a_policy_to_which_the_env_hands_a_mask_at_each_step_acts_on_the_device(mps, way):
    def scenario(kind):
        network = Own(lambda self, x: self.mask.float(), mask=torch.zeros(1, dtype=torch.bool, device="mps"))

        class HandsMask(gymnasium.Wrapper):
            def step(self, action):
                network.mask = network.mask.logical_not_() if way == "in place" else ~network.mask
                return self.env.step(action)

        env = dk.make_env(HandsMask(gymnasium.make("Pendulum-v1")), seed=0)
        seen = column(iter(collector := kind(env, actor(network), frames_per_batch=10)), "action", 2)
        assert_acts_on(collector, "device", "Own.mask is changed in the original")
        return seen

    agrees_with_stock(scenario)


def test_the_host_side_and_the_policy_see_each_other_live(mps):
    def scenario(kind):
        extra = STATES["attribute"]()
        env = pendulum(transforms=[lambda data: data.set("observation", data["observation"] + extra.state)])
        return column(iter(kind(env, extra.on("mps"), frames_per_batch=10)), ("next", "observation"))

    agrees_with_stock(scenario)


@pytest.mark.parametrize("message", ["timestamps out of order", "joystick device disconnected"])
def test_the_policy_s_own_error_is_raised(mps, message):
    def fail_once(self, x):
        self.calls.append(None)
        if len(self.calls) == 15:
            raise RuntimeError(message)
        return 0

    with pytest.raises(RuntimeError, match=message):
        list(dk.make_collector(pendulum(), actor(Own(fail_once, calls=[])), frames_per_batch=10, total_frames=30))
