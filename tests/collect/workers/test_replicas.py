"""A worker's lasting replica: what follows the learner, and what goes on by itself."""

import argparse
import contextlib
import pickle
import sys
import threading
import warnings

import numpy as np
import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl import envs
from torchrl.modules import AdditiveGaussianModule, ProbabilisticActor, RandomPolicy, TanhDelta

import torchrl_devicekit as dk
from tests.collect import parts
from tests.collect.stateful import NETWORKS, STATES, Extra, column, linear, pendulum
from torchrl_devicekit.collect.workers.host_pickle import HostPickle


def on_cpu(**options):
    return lambda: pendulum("cpu", **options)


@pytest.mark.parametrize("state", sorted(STATES.keys() - {"optimiser"}))
def test_state_goes_on_as_without_workers(pooled, state):
    alone = dk.make_collector(pendulum("cpu"), STATES[state]().on("cpu"), frames_per_batch=10)
    found = torch.cat(
        [batch[0] for batch, _ in zip(pooled(on_cpu(), STATES[state]().on("cpu")), range(3), strict=False)]
    )
    torch.testing.assert_close(found["extra"], column(iter(alone), "extra"))


@pytest.mark.parametrize("network", NETWORKS)
def test_these_networks_follow_a_learner_on_the_device(mps, pooled, network):
    policy = TensorDictModule(NETWORKS[network](), ["observation"], ["action"]).to("mps")
    for batch, _ in zip(pooled(on_cpu(), policy), range(3), strict=False):
        with torch.no_grad():
            torch.testing.assert_close(batch["action"], policy.module(batch["observation"].to("mps")).cpu())
            for parameter in policy.parameters():
                parameter.mul_(0.5)


def test_a_function_in_a_tensordict_module_follows_a_network_on_the_device(mps, in_processes):
    network = torch.nn.Linear(3, 1).to("mps")
    collector = in_processes(pendulum, wrap(lambda observation: network(observation).tanh()))
    for _ in range(2):
        batch = collector.next()
        with torch.no_grad():
            torch.testing.assert_close(batch["action"], network(batch["observation"]).tanh())
            network.weight.neg_()


def test_an_annealed_buffer_a_setting_and_a_hook_arrive(pooled):
    noise, extra = AdditiveGaussianModule(pendulum("cpu").action_spec, 1.0, 0.0, 1), STATES["frozen parameter"]()
    policy = TensorDictSequential(extra.on("cpu"), noise)
    batches = iter(pooled(on_cpu(), policy))
    first = next(batches)
    noise.step()
    extra.net.register_forward_hook(lambda module, inputs, output: output * 0)
    second = next(batches)
    assert first["action"].all() and not second["action"].any()
    assert second["extra"].min() == first["extra"].max() + 1
    extra.state.fill_(-50)
    assert next(batches)["extra"].min() == -49
    extra.draw = lambda net, x: 7
    assert (next(batches)["extra"] == 7).all()


@pytest.mark.parametrize("values", [(np.nan, 0.5), (0.5, np.nan), ([np.nan, 1.0], [2.0, 1.0])])
def test_a_buffer_arrives_when_it_changes_from_or_to_nan(pooled, values):
    extra = Extra(None, lambda net, x: net.shift.nan_to_num(-1).sum())
    extra.register_buffer("shift", torch.tensor(values[0]))
    collector = pooled(on_cpu(), extra.on("cpu"))
    collector.next()
    extra.shift.copy_(torch.tensor(values[1]))
    assert (collector.next()["extra"] == extra.shift.nan_to_num(-1).sum()).all()


def test_a_worker_keeps_its_own_value_of_a_buffer_that_stays_nan_in_the_learner(pooled):
    extra = Extra(None, lambda net, x: net.calls.nan_to_num_().add_(1).clone())
    extra.register_buffer("calls", torch.tensor(np.nan))
    collector = pooled(on_cpu(), extra.on("cpu"))
    extra.calls.fill_(np.nan)
    assert column(iter(collector), "extra").flatten().tolist() == list(range(1, 31))


@pytest.mark.parametrize("place", ["policy", "transform"])
def test_hooks_keep_their_order(pooled, place):
    class Rewarding(envs.Transform):
        def __init__(self):
            super().__init__(in_keys=["reward"], out_keys=["reward"])
            self.net = torch.nn.Identity()

        def _apply_transform(self, reward):
            return self.net(reward * 0)

    extra = Extra(torch.nn.Identity(), lambda net, x: net.state(torch.zeros(1)))
    collector = pooled(lambda: pendulum("cpu", transforms=[Rewarding()]), extra.on("cpu"))
    network, key = (extra.state, "extra") if place == "policy" else (collector.env.transform[0].net, ("next", "reward"))
    handles = []
    for digit, prepend, expected in [(1, False, 1), (2, True, 21), (3, False, 213), (4, True, 4213)]:
        handles.append(network.register_forward_hook(lambda m, x, y, d=digit: 10 * y + d, prepend=prepend))
        assert (collector.next()[key] == expected).all()
    handles[0].remove()
    assert (collector.next()[key] == 423).all()


def test_a_host_pickle_carries_nothing_of_the_device(accelerator):
    module = torch.nn.Linear(3, 1, device=accelerator)
    module.tied, module.plain = module.weight, torch.ones(1, device=accelerator)
    module.device, module.name = accelerator, str(accelerator)
    loaded = pickle.loads(pickle.dumps(HostPickle(module))).load()
    assert (loaded.device, loaded.name, loaded.plain.device) == (torch.device("cpu"), "cpu", torch.device("cpu"))
    assert loaded.tied is loaded.weight
    torch.testing.assert_close(loaded.state_dict(), {name: value.cpu() for name, value in module.state_dict().items()})


def test_names_that_only_look_like_devices_are_left_alone():
    options = argparse.Namespace(cuda=True, device="cuda:0")

    def describe():
        return options.cuda, options.device, torch.backends.mps.__name__, torch.cuda.__name__

    assert HostPickle(describe).load()() == (True, "cpu", "torch.backends.mps", "torch.cuda")


def test_only_a_device_s_name_is_rewritten_in_the_replica(mps, pooled):
    settings = {"device": "mps", "mps": 7, "out_keys": [("next", "mps")]}
    extra = Extra(settings, lambda net, x: net.state == {"device": "cpu", "mps": 7, "out_keys": [("next", "mps")]})
    assert pooled(on_cpu(), extra.on("mps")).next()["extra"].all()
    assert settings["device"] == "mps"


NETWORK = torch.nn.Linear(3, 1)


def act(observation):
    """Pickled by its name, so that a worker would import this module's network anew."""
    return NETWORK(observation).tanh()


def wrap(function, key="action"):
    return TensorDictModule(function, ["observation"], [key])


def over(weights):
    return lambda data: data.set("action", (data["observation"] @ torch.as_tensor(weights)).tanh())


def through(module):
    return lambda data: data.set("action", module.NETWORK(data["observation"]).tanh())


#: Each makes a policy from the action spec.
WITHOUT_WEIGHTS = {
    "an imported function": lambda spec: wrap(act),
    "a lambda over a module's network": lambda spec: through(sys.modules[__name__]),
    "with exploration": lambda spec: TensorDictSequential(wrap(act), AdditiveGaussianModule(spec)),
    "with bounds": lambda spec: ProbabilisticActor(
        wrap(act, "param"),
        ["param"],
        spec=spec,
        distribution_class=TanhDelta,
        distribution_kwargs={"low": spec.space.low, "high": spec.space.high},
    ),
}
NEED_NO_WARNING = {
    "none": lambda spec: None,
    "random": RandomPolicy,
    "a module": lambda spec: wrap(NETWORK),
    "a lazy module": lambda spec: wrap(torch.nn.LazyLinear(1)),
    "a lambda over a network": lambda spec: wrap(lambda observation: NETWORK(observation)),
    "a lambda over a tensor": lambda spec: over(torch.ones(3, 1)),
    "a lambda over an array": lambda spec: over(np.ones((3, 1), np.float32)),
}


@pytest.mark.parametrize("name", [*WITHOUT_WEIGHTS, *NEED_NO_WARNING])
def test_a_policy_in_which_no_weights_are_found_gets_a_warning(pooled, name):
    policy = (WITHOUT_WEIGHTS | NEED_NO_WARNING)[name](pendulum("cpu").action_spec)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        pooled(on_cpu(), policy, trust_policy=True).next()
    found = [each for each in caught if "No weights were found" in str(each.message)]
    assert len(found) == (name in WITHOUT_WEIGHTS)


@pytest.mark.parametrize("learner_draws", [False, True])
@pytest.mark.parametrize("state", ["numpy generator", "torch generator"])
def test_noise_differs_between_workers_and_between_batches(pooled, state, learner_draws):
    extra, seen = STATES[state](), []
    for batch, _ in zip(pooled(on_cpu(), extra.on("cpu"), workers=3), range(3), strict=False):
        seen.append(batch["extra"])
        if learner_draws:
            extra(torch.zeros(3))
    assert len(torch.cat(seen).unique()) == 90


def test_a_generator_that_a_class_of_the_script_reads_goes_on(pooled):
    script = {"__name__": "__main__", "rng": np.random.default_rng(0), "Extra": Extra}
    exec("class Noisy(Extra):\n def forward(self, x): return self.net(x), x[:1] * 0 + rng.normal()", script)
    assert len(column(iter(pooled(on_cpu(), script["Noisy"](None, None).on("cpu"))), "extra").unique()) == 30


class Locked(envs.Transform):
    def __init__(self):
        super().__init__(in_keys=["reward"], out_keys=["reward"])
        self.lock, self.gain = threading.Lock(), 1.0

    def _apply_transform(self, reward):
        return reward * self.gain


def test_a_change_to_the_learner_s_env_arrives_or_is_an_error_that_names_it(pooled):
    def start():
        collector = pooled(
            lambda: pendulum("cpu", max_steps=10, transforms=[Locked()]), None, track_policy_version=True
        )
        collector.next()
        return collector, collector.env.transform[0], collector.env.transform[1]

    collector, locked, counter = start()
    counter.max_steps, locked.gain = 4, 0.0
    collector.update_policy_weights_()
    batch = collector.next()
    assert batch["next", "step_count"].max() == 4 and not batch["next", "reward"].any()
    assert (batch["next", "policy_version"] == 1).all()
    locked.lock = threading.Lock()
    with pytest.raises(dk.DeviceKitError, match="Locked has a new 'lock'"):
        collector.next()
    collector = start()[0]
    collector.env.append_transform(envs.RewardSum())
    with pytest.raises(dk.DeviceKitError, match="RewardSum has been added"):
        collector.next()


@pytest.mark.parametrize("stacks", [False, True])
def test_evaluating_on_the_learner_s_env_falsifies_nothing(pooled, stacks):
    frames = [envs.CatFrames(2, -1, ["observation"], ["frames"])] * stacks
    collector = pooled(lambda: pendulum("cpu", transforms=[t.clone() for t in frames]), linear())
    first = collector.next()
    collector.env.rollout(3)
    batch = collector.next()
    assert (batch[parts.IDS] == first[parts.IDS]).all() != stacks
    if stacks:
        torch.testing.assert_close(batch["next", "frames"][..., :3], batch["observation"])


@pytest.mark.parametrize("options", [{}, {"max_frames_per_traj": 5}])
def test_attributes_reach_every_worker_s_envs_in_the_order_of_the_rows(pooled, options):
    collector = pooled(on_cpu(num_envs=2), None, workers=2, **options)
    collector.env.set_attr("max_speed", speeds := [0.01, 0.02, 0.03, 0.04])
    assert collector.env.get_attr("max_speed") == tuple(speeds)
    fastest = collector.next()["next", "observation"][..., 2].abs().amax(-1)
    torch.testing.assert_close(fastest.flatten(), torch.tensor(speeds))
    with pytest.raises(dk.DeviceKitError, match="has no attribute 'max_sped'"):
        collector.env.call("max_sped")
    assert collector.next().shape == (2, 2, 5)


def test_all_this_holds_in_real_processes(mps):
    extra = STATES["numpy generator"]()
    script = getattr(torch.jit, "script", lambda module: module)  # Torch 2.16 has no TorchScript.
    extra.net = torch.nn.Sequential(NETWORKS["weight_norm"](), script(torch.nn.Linear(1, 1)))
    make = lambda: pendulum(max_steps=10, normalize_obs=True)  # noqa: E731
    with contextlib.closing(dk.make_collector(make, extra.on("mps"), frames_per_batch=20, workers=2)) as collector:
        first = collector.next()
        collector.env.transform[1].max_steps = 4
        collector.env.set_attr("g", [1.0, 2.0])
        assert collector.env.get_attr("g") == (1.0, 2.0)
        second = collector.next()
    assert len(torch.cat([first["extra"], second["extra"]]).cpu().unique()) == 40
    assert second["next", "step_count"].max() == 4
    torch.testing.assert_close(second["action"], extra.net(second["observation"]).tanh())
