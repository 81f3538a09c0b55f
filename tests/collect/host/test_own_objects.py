"""Acting on the host runs the user's own policy and transforms, as the stock collector does."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import gymnasium
import numpy as np
import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl import envs
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, ReplayBuffer

import torchrl_devicekit as dk
from tests.collect import parts
from tests.collect.stateful import NETWORKS, STATES, Extra, column, false_rows, linear, pendulum
from tests.collect.test_stock_parity import Tally
from torchrl_devicekit.collect.workers import graph

THREADS = pytest.mark.parametrize("threaded", [False, True], ids=["own thread", "another thread"])


def in_thread(threaded, work):
    if not threaded:
        return work()
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def agrees_with_stock(scenario):
    torch.testing.assert_close(scenario(dk.make_collector), scenario(Collector), rtol=1e-4, atol=1e-4)


@THREADS
@pytest.mark.parametrize("state", STATES)
def test_a_policy_keeps_its_state_between_batches_and_on_the_device(mps, state, threaded):
    def scenario(kind):
        env, policy = pendulum(), STATES[state]().on("mps")
        collector = kind(env, policy, frames_per_batch=10)
        assert kind is Collector or collector.act_on == "cpu"
        seen = in_thread(threaded, lambda: column(iter(collector), "extra"))
        with torch.no_grad():
            return seen, policy(env.reset())["extra"].cpu()

    agrees_with_stock(scenario)


@THREADS
def test_a_device_side_transform_keeps_its_state_and_crosses_once(mps, threaded):
    def scenario(kind):
        env = pendulum(max_steps=7).append_transform(tally := Tally("mps"))
        batches = iter(kind(env, linear("mps"), frames_per_batch=30))
        mps.reset_counts()
        seen = in_thread(threaded, lambda: column(batches, "tally"))
        assert kind is Collector or mps.counts.waits <= 20
        assert tally.total.device == env.device == env.action_spec.device == mps.device
        return seen, tally.calls, tally.total.cpu()

    agrees_with_stock(scenario)


def test_a_policy_sees_the_live_objects_that_it_refers_to(mps):
    env = pendulum()
    expert = Extra(env.gym_env.unwrapped, lambda net, x: net.state.state[1]).on("mps")
    batch = next(iter(dk.make_collector(env, expert, frames_per_batch=10))).cpu()
    torch.testing.assert_close(batch["extra"][:, 0], batch["observation"][:, 2])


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


@THREADS
@pytest.mark.parametrize("network", NETWORKS)
def test_these_networks_act_on_the_host_with_the_learner_s_weights(mps, network, threaded):
    policy = TensorDictModule(NETWORKS[network](), ["observation"], ["action"]).to("mps")
    batches = iter(dk.make_collector(pendulum(), policy, frames_per_batch=10, act_on="cpu"))
    weights, optimiser = list(policy.parameters()), torch.optim.SGD(policy.parameters(), 0.1)
    for _ in range(2):
        batch = in_thread(threaded, lambda: next(batches))
        action = policy.module(batch["observation"])
        torch.testing.assert_close(batch["action"].cpu(), action.detach().cpu())
        action.mean().backward()
        optimiser.step()
    assert all(before is after for before, after in zip(weights, policy.parameters(), strict=True))


def test_a_key_may_be_named_like_a_device(mps):
    policy = TensorDictSequential(TensorDictModule(nn.Identity(), ["observation"], ["mps"]), linear()).to("mps")
    batch = next(iter(dk.make_collector(pendulum(), policy, frames_per_batch=10, act_on="cpu")))
    assert torch.equal(batch["mps"], batch["observation"])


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


@pytest.mark.parametrize("builder_collects", [False, True])
def test_a_learner_in_another_thread_never_sees_anything_move(mps, builder_collects):
    env, policy, seen = pendulum().append_transform(envs.RewardScaling(0.0, 2.0)), linear("mps"), set()
    asked, answered = threading.Semaphore(0), threading.Semaphore(0)
    collector = dk.make_collector(env, policy, frames_per_batch=10, act_on="cpu")
    policy.module.register_forward_hook(lambda *_: (asked.release(), answered.acquire(timeout=9), None)[-1])

    def learn():
        for _ in range(10):
            assert asked.acquire(timeout=9)
            seen.update(
                [env.device, env.action_spec.device, *(t.device for t in [*policy.parameters(), *env.buffers()])]
            )
            answered.release()

    here, there = (collector.rollout, learn) if builder_collects else (learn, collector.rollout)
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(there)
        here(), other.result()
    assert seen == {mps.device}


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


class Breaks(nn.Module):
    """Uses a tensor that no loan can reach, from its `start`-th call."""

    def __init__(self, start):
        super().__init__()
        self.start, self.calls, self.hidden = start, 0, frozenset([torch.ones(1, device="mps")])

    def forward(self, value):
        result = value * next(iter(self.hidden)) if self.calls >= self.start else value
        self.calls += 1
        return result


@THREADS
@pytest.mark.parametrize("start", [0, 15])
def test_a_policy_that_cannot_act_on_the_host_goes_on_on_the_device(mps, start, threaded):
    def scenario(kind):
        policy = linear("mps")
        policy.module.append(breaks := Breaks(start))
        collector = kind(pendulum(), policy, frames_per_batch=10)
        seen = in_thread(threaded, lambda: column(iter(collector), "observation"))
        assert kind is Collector or (collector.act_on == "device" and "does not work" in collector.act_on_reason)
        return seen, breaks.calls

    agrees_with_stock(scenario)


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
        env, options = pendulum().append_transform(Breaking()), {} if kind is Collector else {"act_on": act_on}
        collector = kind(env, linear("mps"), frames_per_batch=10, **options)
        seen = column(iter(collector), ("next", "reward"))
        if kind is not Collector:
            assert (
                collector.act_on == ("cpu" if act_on == "cpu" else "device") and "Breaking" in collector.act_on_reason
            )
        return seen, env.transform[-1].breaks.calls

    agrees_with_stock(scenario)


@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
@pytest.mark.parametrize("place", ["policy", "host side", "device side"])
def test_after_an_error_the_weights_are_home_and_the_data_is_true(mps, place, error):
    calls = []

    def interrupt(*arguments):
        calls.append(1)
        if len(calls) == 35:
            raise error
        return None if place == "policy" else arguments[0]

    env, policy = pendulum(transforms=[interrupt] if place == "host side" else []), linear("mps")
    if place == "policy":
        policy.module.register_forward_pre_hook(interrupt)
    collector = dk.make_collector(
        env.append_transform(interrupt) if place == "device side" else env, policy, frames_per_batch=20
    )
    first = collector.next()
    with pytest.raises(error):
        collector.next()
    assert {parameter.device for parameter in policy.parameters()} == {env.device} == {mps.device}
    batch = collector.next()
    assert false_rows(batch) == []
    assert batch[parts.IDS].min() > first[parts.IDS].max()


def test_ctrl_c_waits_until_all_is_back(mps, monkeypatch):
    policy, put = linear("mps"), graph.put
    collector = dk.make_collector(pendulum(), policy, frames_per_batch=10)
    monkeypatch.setattr(graph, "put", lambda *arguments: (os.kill(os.getpid(), signal.SIGINT), put(*arguments)))
    with pytest.raises(KeyboardInterrupt):
        collector.next()
    assert {parameter.device for parameter in policy.parameters()} == {collector.env.device} == {mps.device}


@pytest.mark.parametrize("mover", [lambda env: env, lambda env: env.base_env, lambda env: env.cast.parent])
def test_no_false_transition_after_another_has_stepped_the_env(mover):
    env, policy = pendulum("cpu"), linear()
    batches = iter(dk.make_collector(env, policy, frames_per_batch=10))
    first = next(batches)
    mover(env).rollout(5, policy)
    batch = next(batches)
    assert false_rows(batch) == []
    assert batch[parts.IDS].min() > first[parts.IDS].max()


def draws_then_names_its_device(net, x):
    net.state["calls"] += 1
    net.state["total"] += net.state["rng"].normal() + torch.rand(()).item()
    return net.state["calls"] + net.state["total"] + torch.zeros(1, device="mps") * x[0]


def write_through_a_view(net, x):
    if len(net.state) == 1:
        net.state.append(net.state[0][0])
    net.state[1].copy_(x)
    return net.state[0].sum()


def accumulate_gradients(net, x):
    with torch.enable_grad():
        net.net(x).sum().backward()
    return net.net.bias.grad.clone()


ODD = {
    "fails late in its first call": lambda: Extra(
        {"calls": 0, "total": torch.zeros(1, device="mps"), "rng": np.random.default_rng(0)},
        draws_then_names_its_device,
    ),
    "holds a view": lambda: Extra([whole := torch.zeros(2, 3, device="mps"), whole[1]], write_through_a_view),
    "makes a view": lambda: Extra([torch.zeros(2, 3, device="mps")], write_through_a_view),
    "logs on the host": lambda: Extra(
        [], lambda n, x: n.state.append(x.cpu() * 2) or np.sum([t.numpy() for t in n.state])
    ),
    "makes gradients": lambda: Extra(None, accumulate_gradients),
}


@pytest.mark.parametrize("name", ODD)
def test_an_odd_policy_acts_as_under_stock(mps, name):
    def scenario(kind):
        env, policy = pendulum(), ODD[name]().on("mps")
        seen = column(iter(kind(env, policy, frames_per_batch=10)), "extra")
        with torch.no_grad():
            return seen, policy(env.reset())["extra"].cpu()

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
            return (second := self.parent._step(given)).set("reward", self.breaks(second["reward"]))

    (hidden := Hidden()).breaks = Breaks(0)
    collector = dk.make_collector(pendulum().append_transform(hidden), linear("mps"), frames_per_batch=10)
    with pytest.raises(dk.DeviceKitError, match=r"Hidden has stepped the simulator.*act_on='device'"):
        collector.next()
    assert collector.next().shape == (10,) and collector.act_on == "device"


def test_the_host_side_and_the_policy_see_each_other_live(mps):
    def scenario(kind):
        extra = STATES["attribute"]()
        env = pendulum(transforms=[lambda data: data.set("observation", data["observation"] + extra.state)])
        return column(iter(kind(env, extra.on("mps"), frames_per_batch=10)), ("next", "observation"))

    agrees_with_stock(scenario)


def test_an_error_that_only_spells_a_device_is_the_caller_s(mps):
    def draw(net, x):
        net.state += 1
        if net.state == 15:
            raise RuntimeError("timestamps out of order")
        return 0

    with pytest.raises(RuntimeError, match="timestamps"):
        list(dk.make_collector(pendulum(), Extra(0, draw).on("mps"), frames_per_batch=10, total_frames=30))


@pytest.mark.parametrize("stacks", [False, True])
def test_a_stateless_env_goes_on_after_an_evaluation_unless_a_transform_remembers(stacks):
    chain = [envs.UnsqueezeTransform(-1, in_keys=["th"], out_keys=["o"]), envs.CatFrames(2, -1, ["o"])] * stacks
    env = dk.make_env(envs.PendulumEnv(), device="cpu", seed=0, transforms=chain)
    first = next(batches := iter(dk.make_collector(env, None, frames_per_batch=5)))
    env.rollout(7)
    assert torch.equal(next(batches)["th"][0], first["next", "th"][-1]) != stacks
