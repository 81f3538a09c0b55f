"""Each module's fast path gives, from one seed, the batches that the stock collector gets from the module itself."""

import logging

import numpy as np
import pytest
import torch
from gymnasium import Env, spaces
from tensordict.nn import AddStateIndependentNormalScale, NormalParamExtractor
from tensordict.nn import TensorDictModule as Module
from tensordict.nn import TensorDictSequential as Sequence
from torch import nn
from torchrl import modules as m
from torchrl.collectors import Collector
from torchrl.envs import ExplorationType, InitTracker, set_exploration_type

import torchrl_devicekit as dk
from tests.runs import assert_same
from torchrl_devicekit.engine import PolicySteps

OBS, ACTION = ["observation"], ["action"]


class Toy(Env):
    """Short episodes that depend on the actions, with a mask over four choices."""

    observation_space = spaces.Dict(observation=spaces.Box(-9, 9, (3,)), mask=spaces.MultiBinary(4))

    def __init__(self, discrete):
        self.action_space = spaces.Discrete(4) if discrete else spaces.Box(np.float32([-1, 0]), np.float32([3, 0.5]))

    def observe(self, action=0):
        mask = np.int8([1, self.time % 2, self.time % 3 > 0, 1])
        return {"observation": np.float32(self.np_random.normal(size=3) + np.mean(action) / 4), "mask": mask}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.length = 0, self.np_random.integers(3, 7)
        return self.observe(), {}

    def step(self, action):
        self.time += 1
        return self.observe(action), 1.0, self.time == self.length, False, {}


def toy(space, device, num_envs):
    options = {"num_envs": num_envs, "categorical_action_encoding": space == "index", "transforms": [InitTracker()]}
    return dk.make_env(lambda: Toy(space != "box"), device=device, seed=0, **options)


def net(outputs, inputs=3, activation=nn.Tanh):
    return nn.Sequential(nn.Linear(inputs, 8), activation(), nn.Linear(8, outputs))


def normal(env, kind, last=NormalParamExtractor, outputs=4, **options):
    head = {"distribution_class": kind, "distribution_kwargs": options, "return_log_prob": True}
    body = Module(nn.Sequential(net(outputs), last()), OBS, ["loc", "scale"])
    return m.ProbabilisticActor(body, ["loc", "scale"], spec=env.action_spec, safe=kind is m.IndependentNormal, **head)


def bounded(env, **options):
    space = env.action_spec_unbatched.space
    return normal(env, m.TanhNormal, low=space.low, high=space.high, **options)


LEGAL = Module(lambda mask: mask > 0, ["mask"], ["legal"])


def categorical(kind, masked=False):
    keys = {"logits": "logits", "mask": "legal"} if masked else ["logits"]
    head = {"distribution_class": kind, "return_log_prob": True}
    return lambda env: m.ProbabilisticActor(Sequence(Module(net(4), OBS, ["logits"]), LEGAL), keys, **head)


def q_values(env, mask=None):
    actor = m.QValueActor(net(4), spec=env.action_spec_unbatched, action_mask_key=mask)
    explore = m.EGreedyModule(env.action_spec, eps_init=0.7, annealing_num_steps=3, action_mask_key=mask)
    return Sequence(LEGAL, actor, explore)


def squashed(env, *noise):
    space = env.action_spec_unbatched.space
    return Sequence(
        Module(net(2), OBS, ACTION), m.TanhModule(ACTION, low=space.low, high=space.high, clamp=True), *noise
    )


def recurrent(kind, primer=True, **options):
    def make(env):
        memory = kind(input_size=3, hidden_size=5, in_key="observation", out_key="features", **options)
        if primer:
            env.append_transform(memory.make_tensordict_primer())
        return Sequence(memory, Module(net(2, 5), ["features"], ACTION))

    return make


def agents(**options):
    def make(env):
        network = m.MultiAgentMLP(1, 2, 3, num_cells=4, depth=2, **options)
        return Module(nn.Sequential(nn.Unflatten(-1, (3, 1)), network, nn.Flatten(-2), net(2, 6)), OBS, ACTION)

    return make


def operator(kind):
    def make(env):
        common, actor = Module(net(3), OBS, ["hidden"]), bounded(env)
        value = m.ValueOperator(net(1), ["hidden"])
        return kind(actor, m.ValueOperator(net(1), OBS)) if kind is m.ActorCriticWrapper else kind(common, actor, value)

    return make


def pixels(env):
    picture = nn.Sequential(nn.Linear(3, 36), nn.Unflatten(-1, (1, 6, 6)))
    convolutions = m.ConvNet(1, num_cells=[2, 2], kernel_sizes=3)
    return Module(nn.Sequential(picture, convolutions, m.MLP(8, 2, num_cells=[4])), OBS, ACTION)


def activations(env):
    kinds = nn.ReLU, nn.LeakyReLU, nn.ELU, nn.SiLU, nn.Sigmoid, nn.GELU, lambda: nn.ReLU(inplace=True)
    return Module(nn.Sequential(*(net(3, activation=kind) for kind in kinds), net(2)), OBS, ACTION)


POLICIES = {
    "tanh normal": ("box", bounded),
    "tanh normal, plain bounds": ("box", lambda env: normal(env, m.TanhNormal)),
    "tanh normal, tanh_loc": ("box", lambda env: bounded(env, tanh_loc=True, upscale=0.5)),
    "independent normal, safe": ("box", lambda env: normal(env, m.IndependentNormal)),
    "fixed scale": ("box", lambda env: bounded(env, last=lambda: AddStateIndependentNormalScale(2), outputs=2)),
    "categorical": ("index", categorical(torch.distributions.Categorical)),
    "one-hot": ("one-hot", categorical(m.OneHotCategorical)),
    "masked": ("index", categorical(m.MaskedCategorical, masked=True)),
    "masked one-hot": ("one-hot", categorical(m.MaskedOneHotCategorical, masked=True)),
    "greedy index": ("index", q_values),
    "greedy one-hot": ("one-hot", q_values),
    "greedy masked": ("one-hot", lambda env: q_values(env, "legal")),
    "gaussian": ("box", lambda env: squashed(env, m.AdditiveGaussianModule(env.action_spec, annealing_num_steps=3))),
    "correlated": (
        "box",
        lambda env: squashed(
            env, m.OrnsteinUhlenbeckProcessModule(env.action_spec, sigma_min=0.1, n_steps_annealing=3)
        ),
    ),
    "safe module": ("box", lambda env: m.SafeModule(net(2), OBS, ACTION, spec=env.action_spec, safe=True)),
    "lstm": ("box", recurrent(m.LSTMModule)),
    "lstm, two layers": ("box", recurrent(m.LSTMModule, num_layers=2, bias=False)),
    "gru": ("box", recurrent(m.GRUModule)),
    "gru, two layers": ("box", recurrent(m.GRUModule, num_layers=2, python_based=True)),
    "mlp": (
        "box",
        lambda env: Sequence(
            Module(m.MLP(6, (1, 2), num_cells=[4, 4]), OBS + OBS, ["wide"]), Module(nn.Flatten(-2), ["wide"], ACTION)
        ),
    ),
    "convolutions": ("box", pixels),
    "activations": ("box", activations),
    "agents": ("box", agents(centralized=False, share_params=False)),
    "agents, shared": ("box", agents(centralized=False, share_params=True)),
    "agents, centralized": ("box", agents(centralized=True, share_params=False)),
    "agents, both": ("box", agents(centralized=True, share_params=True)),
    "actor-value": ("box", operator(m.ActorValueOperator)),
    "actor-critic wrapper": ("box", operator(m.ActorCriticWrapper)),
    "policy operator": ("box", lambda env: operator(m.ActorValueOperator)(env).get_policy_operator()),
    "random box": ("box", lambda env: m.RandomPolicy(env.full_action_spec)),
    "random index": ("index", lambda env: m.RandomPolicy(env.full_action_spec)),
    "random one-hot": ("one-hot", lambda env: m.RandomPolicy(env.full_action_spec)),
}


def build(name, device, num_envs):
    space, make = POLICIES[name]
    torch.manual_seed(0)
    env = toy(space, device, num_envs)
    policy = make(env)
    return env, policy.to(device) if isinstance(policy, nn.Module) else policy


def batches(kind, name, device, num_envs, **options):
    env, policy = build(name, device, num_envs)
    collector = kind(env, policy, frames_per_batch=8 * (num_envs or 1), total_frames=24 * (num_envs or 1), **options)
    torch.manual_seed(1)
    found = []
    for batch in collector:
        found.append(batch.clone())
        for module in policy.modules() if isinstance(policy, nn.Module) else ():
            if hasattr(module, "annealing_num_steps"):
                module.step()
    return torch.cat(found, -1)


@pytest.mark.parametrize(
    ("num_envs", "exploration"),
    [(None, ExplorationType.RANDOM), (3, ExplorationType.RANDOM), (3, ExplorationType.DETERMINISTIC)],
)
@pytest.mark.parametrize("name", POLICIES)
def test_the_batches_are_stock_s(name, num_envs, exploration):
    env, policy = build(name, "cpu", num_envs)
    with torch.no_grad(), set_exploration_type(exploration):
        assert PolicySteps(policy, env.stepper.placement, env.stepper).fallbacks == []
    found, expected = (
        batches(k, name, "cpu", num_envs, exploration_type=exploration) for k in (dk.make_collector, Collector)
    )
    assert_same(found, expected, 1e-4)


@pytest.mark.parametrize("name", POLICIES)
def test_the_device_changes_nothing(mps, name):
    expected = batches(dk.make_collector, name, "cpu", 2)
    for act_on in ("cpu", "device"):
        assert_same(batches(dk.make_collector, name, "mps", 2, act_on=act_on), expected, 1e-4)


@pytest.mark.parametrize("exploration", [ExplorationType.MODE, ExplorationType.MEAN])
@pytest.mark.parametrize("name", ["independent normal, safe", "gaussian", "greedy index"])
def test_the_other_exploration_types(name, exploration):
    assert_same(
        *(batches(k, name, "cpu", None, exploration_type=exploration) for k in (dk.make_collector, Collector)), 1e-4
    )


@pytest.mark.parametrize("name", ["tanh normal", "one-hot", "gaussian", "greedy one-hot"])
def test_without_an_exploration_type_each_module_has_its_default(name):
    def roll(wrap):
        env, policy = build(name, "cpu", None)
        with torch.no_grad():
            return env.rollout(8, wrap(policy), break_when_any_done=False)

    assert_same(roll(lambda policy: policy), roll(lambda policy: lambda tensordict: policy(tensordict)), 1e-4)


@pytest.mark.parametrize("gain", [1, 30, 1000])
def test_the_first_ratio_is_one_also_where_tanh_saturates(gain):
    env, policy = build("tanh normal", "cpu", 2)
    with torch.no_grad():
        policy[0].module[0][2].weight[:2] *= gain
    batch = next(iter(dk.make_collector(env, policy, frames_per_batch=200)))
    expected = policy[-1].get_dist(batch).log_prob(batch["action"])
    assert gain == 1 or (batch["loc"].abs() > 8).any()
    torch.testing.assert_close(batch["action_log_prob"], expected, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("name", ["tanh normal", "categorical"])
def test_a_nan_from_the_network_is_an_error(name):
    env, policy = build(name, "cpu", None)
    collector = dk.make_collector(env, policy, frames_per_batch=8)
    next(policy.parameters()).data.fill_(torch.nan)
    with pytest.raises((RuntimeError, dk.DeviceKitError), match="nan"):
        next(iter(collector))


@pytest.mark.parametrize("name", ["tanh normal", "greedy one-hot", "gaussian", "lstm"])
def test_on_the_device_a_step_waits_for_its_action_alone(mps, name):
    collected = iter(dk.make_collector(*build(name, "mps", None), frames_per_batch=50, act_on="device"))
    next(collected), mps.reset_counts()
    next(collected)
    assert 50 <= mps.counts.waits <= 52


def test_an_unknown_module_is_logged_and_slows_no_other(caplog):
    class Halve(Module):
        pass

    env, policy = build("tanh normal", "cpu", None)
    with caplog.at_level(logging.INFO, "torchrl_devicekit"):
        dk.make_collector(env, Sequence(policy, Halve(lambda x: x / 2, ACTION, ACTION)), frames_per_batch=8)
    assert [message for message in caplog.messages if "[adapter]" in message] == ["Halve [adapter]"]
