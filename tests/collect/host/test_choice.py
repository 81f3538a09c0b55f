import logging

import pytest
import torch
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.collectors import BaseCollector, Collector
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.envs import Transform
from torchrl.modules import Actor

import torchrl_devicekit as dk
from tests.collect import parts
from tests.collect.parts import assert_on, short_env


class NamesItsDevice(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.net, self.letters = parts.mlp(), list(kind)

    def forward(self, observation):
        return self.net(observation.to("".join(self.letters)))


def wrapped(net, device):
    return TensorDictModule(net, ["observation"], ["action"]).to(device)


@pytest.mark.parametrize(
    ("width", "num_envs", "steps", "expected"),
    [(64, None, 100, "cpu"), (200_000, None, 100, "device"), (100_000, 32, 100, "device"), (64, None, 2, "device")],
)
def test_auto_goes_by_size_and_logs_it(accelerator, caplog, width, num_envs, steps, expected):
    policy = wrapped(parts.mlp(width=width), accelerator)
    with caplog.at_level(logging.INFO, "torchrl_devicekit"):
        collector = dk.make_collector(short_env(num_envs=num_envs), policy, frames_per_batch=steps * (num_envs or 1))
    assert isinstance(collector, BaseCollector)
    assert collector.act_on == expected
    assert f"acts on {'cpu' if expected == 'cpu' else accelerator} ({6 * width + 2:,} parameters" in caplog.text


class Convolutions(nn.Module):
    """600 weights, which take 576 multiplications for each pixel of an image made from the observation."""

    def __init__(self, side):
        super().__init__()
        self.side, self.layer, self.seen = side, nn.Conv2d(8, 8, 3, padding=1), []

    def forward(self, observation):
        self.seen.append(observation.device.type)
        return self.layer(observation[0].expand(8, self.side, self.side)).mean((1, 2))[:2].tanh()


@pytest.mark.parametrize("has_spec", [False, True], ids=["called by the constructor", "first called in a batch"])
@pytest.mark.parametrize(
    ("side", "asked", "expected"), [(16, "auto", "cpu"), (160, "auto", "device"), (160, "cpu", "cpu")]
)
def test_auto_goes_by_a_step_s_work_and_counting_it_calls_nothing_twice(mps, has_spec, side, asked, expected):
    def run(kind, **options):
        torch.manual_seed(0)
        env, network = short_env(), Convolutions(side)
        policy = Actor(network, spec=env.action_spec) if has_spec else wrapped(network, "cpu")
        collector = kind(env, policy.to("mps"), frames_per_batch=8, **options)
        return collector, collector.next(), network.seen

    (_, want, stock_calls), (collector, got, calls) = run(Collector), run(dk.make_collector, act_on=asked)
    parts.assert_same(got, want)
    assert calls == ["cpu"] + ["cpu" if expected == "cpu" else "mps"] * (len(stock_calls) - 1)
    assert collector.act_on == expected
    assert ("14,745,600 multiplications" in collector.act_on_reason) == (expected == "device")


@pytest.mark.parametrize("act_on", ["cpu", "device"])
def test_the_policy_acts_where_it_was_told_to(accelerator, act_on):
    policy, seen = wrapped(parts.mlp(), accelerator), []
    policy.module.register_forward_hook(lambda module, inputs, output: seen.append(output.device.type))
    collector = dk.make_collector(short_env(), policy, frames_per_batch=10, act_on=act_on)
    seen.clear()
    assert_on(next(iter(collector)), accelerator)
    assert seen == ["cpu" if act_on == "cpu" else accelerator.type] * 10
    assert {parameter.device for parameter in policy.parameters()} == {accelerator}


def test_a_policy_that_names_its_device_stays_there(accelerator):
    policy = wrapped(NamesItsDevice(accelerator.type), accelerator)
    collector = dk.make_collector(short_env(), policy, frames_per_batch=10)
    assert collector.act_on == "device"
    assert_on(next(iter(collector)), accelerator)
    with pytest.warns(UserWarning, match=r"CPU copy of NamesItsDevice does not work.*act_on='device'"):
        assert dk.make_collector(short_env(), policy, frames_per_batch=10, act_on="cpu").act_on == "device"


@pytest.mark.parametrize(("size", "expected"), [(10, "cpu"), (2_000_000, "device")])
def test_auto_judges_a_device_side_transform_by_its_size(accelerator, size, expected):
    env = short_env().append_transform(transform := Transform())
    transform.register_buffer("table", torch.zeros(size, device=accelerator))
    collector = dk.make_collector(env, parts.deterministic(env), frames_per_batch=10)
    assert collector.act_on == expected
    assert f"{size + 50:,} parameters" in collector.act_on_reason
    assert_on(next(iter(collector)), accelerator)


@pytest.mark.parametrize("options", [{}, {"act_on": "cpu"}, {"policy_device": "cpu"}])
def test_a_policy_that_lives_on_the_cpu_acts_there(accelerator, options):
    policy = wrapped(parts.mlp(), "cpu")
    batch = next(iter(dk.make_collector(short_env(), policy, frames_per_batch=10, **options)))
    assert_on(batch, accelerator)
    torch.testing.assert_close(batch["action"].cpu(), policy.module(batch["observation"].cpu()))


@pytest.mark.parametrize("option", ["policy_device", "device"])
def test_no_copy_of_the_policy_goes_stale(accelerator, option):
    policy = wrapped(parts.mlp(), accelerator)
    for batch in dk.make_collector(short_env(), policy, frames_per_batch=10, total_frames=30, **{option: "cpu"}):
        with torch.no_grad():
            expected = policy.module(batch["observation"].to(accelerator))
            torch.testing.assert_close(batch["action"].cpu(), expected.cpu())
            policy.module[0].weight.neg_()


def test_an_option_that_the_loop_lacks_goes_to_the_stock_collector(accelerator):
    env, buffer = short_env(), ReplayBuffer(storage=LazyTensorStorage(50))
    options = {"frames_per_batch": 5, "total_frames": 10, "replay_buffer": buffer, "extend_buffer": False}
    with pytest.warns(UserWarning, match="Only the stock Collector has extend_buffer"):
        collector = dk.make_collector(env, parts.deterministic(env), act_on="cpu", **options)
    assert type(collector) is Collector
    list(collector)
    assert len(buffer) == 10


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"act_on": "gpu"}, "act_on is 'gpu', expected one of 'auto', 'cpu', 'device'"),
        ({"backend": "dask"}, "backend is 'dask'"),
        ({"frames_per_batch": 0}, "frames_per_batch is 0"),
        ({"workers": -1}, "workers is -1"),
        ({"init_random_frame": 5}, "init_random_frame, which Collector does not take"),
        ({"address": "auto"}, "address is for Ray"),
        ({"storing_device": "xpu"}, "not available"),
        ({"act_on": "device", "policy_device": "cpu"}, "contradicts"),
        ({"workers": 2, "act_on": "device"}, "Workers stay on the host"),
        ({"workers": 2, "compile_policy": True}, "workers has no compile_policy"),
        ({"workers": 2, "env": short_env("cpu")}, "Pass a function"),
        ({"env": "Pendulum-v1"}, "through make_env"),
    ],
)
def test_bad_arguments_get_a_clear_error(arguments, message):
    with pytest.raises(dk.DeviceKitError, match=message):
        dk.make_collector(**{"env": lambda: short_env("cpu"), "policy": None, "frames_per_batch": 8, **arguments})


def test_a_cpu_policy_cannot_act_on_the_device(accelerator):
    with pytest.raises(dk.DeviceKitError, match=r"policy\.to\(env\.device\)"):
        dk.make_collector(short_env(), wrapped(parts.mlp(), "cpu"), frames_per_batch=8, act_on="device")
