"""Generated chains of transforms, policies and options: our batches against those of stock TorchRL."""

import contextlib
import os
import random

import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl import envs
from torchrl.collectors import Collector
from torchrl.data import Unbounded

import torchrl_devicekit as dk
from tests.collect import parts
from tests.runs import assert_on, assert_same, general
from torchrl_devicekit.testing import is_present, simulate

OBS = ["observation"]
SEEDS = range(int(os.environ.get("DIFFERENTIAL_SEEDS", 24)))


class Shift(envs.Transform):
    """Has a function of one value alone, and a buffer that it changes."""

    def __init__(self):
        super().__init__(in_keys=OBS, out_keys=OBS)
        self.register_buffer("offset", torch.zeros(()))

    def _apply_transform(self, value):
        self.offset += 0.01
        return value + self.offset


class Effort(envs.Transform):
    """Reads the step's inputs, and keeps its state in the data."""

    def _step(self, tensordict, next_tensordict):
        spent = tensordict["action"].abs().sum(-1, keepdim=True).float()
        return next_tensordict.set("effort", tensordict["effort"] + spent)

    def _reset(self, tensordict, tensordict_reset):
        return tensordict_reset.set("effort", self.parent.full_reward_spec["reward"].zero().float())

    def transform_observation_spec(self, spec):
        return spec.set("effort", Unbounded((*spec.shape, 1), device=spec.device))


class Damp(envs.Transform):
    """Has an inverse, and counts in a plain attribute."""

    calls = 0

    def _inv_call(self, tensordict):
        self.calls += 1
        return tensordict.set("action", tensordict["action"] * (self.calls % 3) / 3)


class GentleCounter(envs.StepCounter):
    pass


def halve(tensordict):
    return tensordict.set("observation", tensordict["observation"] / 2)


TRANSFORMS = {
    "Shift": Shift,
    "Effort": Effort,
    "Damp": Damp,
    "function": lambda: halve,
    "ObservationNorm": lambda: envs.ObservationNorm(torch.tensor([0.1, 0.2, 0.3]), torch.full((3,), 2.0), OBS),
    "standard": lambda: envs.ObservationNorm(0.5, 2.0, OBS, ["standard"], standard_normal=True),
    "action scale": lambda: envs.ObservationNorm(0.0, 2.0, [], in_keys_inv=["action"], standard_normal=False),
    "Clip": lambda: envs.ClipTransform(OBS, low=-0.5, high=0.7),
    "RewardScaling": lambda: envs.RewardScaling(0.5, 3.0),
    "RewardClipping": lambda: envs.RewardClipping(-0.2, 0.4),
    "Sign": lambda: envs.SignTransform(["reward"]),
    "RewardSum": envs.RewardSum,
    "CatFrames": lambda: envs.CatFrames(3, -1, OBS, ["frames"]),
    "TimeMaxPool": lambda: envs.TimeMaxPool(OBS, ["pooled"], T=2),
    "TargetReturn": lambda: envs.TargetReturn(10.0),
    "Primer": lambda: envs.TensorDictPrimer(note=Unbounded(2), default_value=1.0, expand_specs=True),
    "TrajCounter": envs.TrajCounter,
    "Normalize": lambda: dk.NormalizeObservation(OBS),
}
COUNTERS = [None, lambda: envs.StepCounter(5), lambda: GentleCounter(4), envs.StepCounter]


def hooked(env):
    policy = parts.deterministic(env)
    policy.register_forward_hook(lambda module, inputs, output: output.set("action", output["action"] / 2))
    return policy


def noisy_layer(env):
    network = nn.Sequential(nn.Linear(3, 4), nn.Dropout(0.3), nn.LayerNorm(4), nn.Linear(4, 2), nn.Tanh())
    return TensorDictSequential(TensorDictModule(network, OBS, ["action"])).to(env.device)


POLICIES = [
    *(parts.deterministic, parts.stochastic, parts.gaussian_noise, parts.correlated_noise, parts.gru, parts.lstm),
    *(hooked, noisy_layer, lambda env: None),
]
OPTIONS = [
    {"init_random_frames": 12},
    {"exploration_type": envs.ExplorationType.DETERMINISTIC},
    {"reset_at_each_iter": True},
    {"set_truncated": True},
    {"track_policy_version": True},
    {"track_traj_ids": False},
    {"storing_device": "cpu"},
    {"use_buffers": False},
]


def batches(kind, seed, device):
    draw = random.Random(seed)
    # TorchRL refuses to scale or clip a reward that has bounds.
    names = sorted(TRANSFORMS.keys() - set(draw.sample(["RewardScaling", "RewardClipping", "Sign"], 2)))
    makers = [TRANSFORMS[name] for name in draw.sample(names, draw.randint(1, 5))]
    options = {name: value for option in draw.sample(OPTIONS, draw.randint(0, 2)) for name, value in option.items()}
    if counter := draw.choice(COUNTERS):
        makers.insert(draw.randint(0, len(makers)), counter)
    elif draw.random() < 0.5:
        options["max_frames_per_traj"] = 3
    split, act_on = draw.randint(0, len(makers)), draw.choice(["auto", "cpu", "device"])
    torch.manual_seed(seed)
    env = parts.short_env(device, num_envs=draw.choice([None, 2]), transforms=[make() for make in makers[:split]])
    for make in makers[split:]:
        env.append_transform(make())
    policy = draw.choice(POLICIES)(env)
    if "init_random_frames" in options:
        options.pop("use_buffers", None)
    given = (general(env), {}) if kind is Collector else (env, {"act_on": act_on})
    collector = kind(given[0], policy, frames_per_batch=12, total_frames=48, **options, **given[1])
    found = []
    for batch in collector:
        found.append(batch.clone())
        for parameter in () if policy is None else policy.parameters():
            parameter.data.mul_(0.9)
        if "track_policy_version" in options:
            collector.increment_version()
    if kind is not Collector:
        # Damp rebinds an attribute, which the CPU copy does not serve. Two envs take too few steps for "auto".
        is_damped = Damp in makers[split:]
        stays = act_on == "device" or (act_on == "auto" and (is_damped or bool(env.batch_size)))
        assert collector.act_on == ("device" if stays and device != "cpu" else "cpu"), collector.act_on_reason
        assert ("Damp.calls" in collector.act_on_reason) <= is_damped
        assert is_damped or "stays there" not in collector.act_on_reason
    return found, options.get("storing_device") or env.device


@pytest.mark.filterwarnings("ignore:act_on='cpu', but")
@pytest.mark.parametrize(("seed", "device"), [(seed, "mps" if seed % 4 else "cpu") for seed in SEEDS])
def test_the_batches_are_stock_s(seed, device):
    with simulate("mps") if device == "mps" and not is_present("mps") else contextlib.nullcontext():
        (found, home), (expected, _) = batches(dk.make_collector, seed, device), batches(Collector, seed, device)
        assert len(found) == 4
        for ours, theirs in zip(found, expected, strict=True):
            assert_on(ours, torch.device(home))
            assert_same(ours, theirs, 1e-4)
