"""Envs, policies and comparisons that the collector tests share."""

import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.envs import InitTracker
from torchrl.modules import (
    AdditiveGaussianModule,
    EGreedyModule,
    GRUModule,
    LSTMModule,
    OrnsteinUhlenbeckProcessModule,
    ProbabilisticActor,
    QValueActor,
    TanhNormal,
)

import torchrl_devicekit as dk
from tests import zoo

IDS = ("collector", "traj_ids")


def short_env(device="auto", name="f64_obs", **kwargs):
    """Episodes of 4 to 8 steps, with three observations and two actions."""
    return dk.make_env(zoo.ZOO[name], device=device, **{"seed": 0, **kwargs})


def mlp(inputs=3, outputs=2, width=8):
    return nn.Sequential(nn.Linear(inputs, width), nn.Tanh(), nn.Linear(width, outputs), nn.Tanh())


def deterministic(env):
    return TensorDictModule(mlp(), ["observation"], ["action"]).to(env.device)


def stochastic(env):
    net = TensorDictModule(nn.Sequential(mlp(outputs=4), NormalParamExtractor()), ["observation"], ["loc", "scale"])
    space = env.action_spec_unbatched.space
    return ProbabilisticActor(
        net.to(env.device),
        in_keys=["loc", "scale"],
        spec=env.action_spec,
        distribution_class=TanhNormal,
        distribution_kwargs={"low": space.low, "high": space.high},
        return_log_prob=True,
    )


def gaussian_noise(env):
    noise = AdditiveGaussianModule(env.action_spec, sigma_init=0.5, safe=True, device=env.device)
    return TensorDictSequential(deterministic(env), noise)


def correlated_noise(env):
    env.append_transform(InitTracker())
    return TensorDictSequential(deterministic(env), OrnsteinUhlenbeckProcessModule(env.action_spec, device=env.device))


def _recurrent(env, kind):
    memory = kind(input_size=3, hidden_size=4, in_key="observation", out_key="features")
    env.append_transform(InitTracker()).append_transform(memory.make_tensordict_primer())
    return TensorDictSequential(memory, TensorDictModule(mlp(4), ["features"], ["action"])).to(env.device)


def gru(env):
    return _recurrent(env, GRUModule)


def lstm(env):
    return _recurrent(env, LSTMModule)


def epsilon_greedy(env):
    """For four actions. It explores through the env's own spec, whose mask ActionMask keeps up to date."""
    actor = QValueActor(nn.Linear(3, 4), spec=env.action_spec, action_mask_key="action_mask")
    explore = EGreedyModule(env.action_spec, eps_init=0.5, action_mask_key="action_mask")
    return TensorDictSequential(actor, explore).to(env.device)


def assert_same(ours, theirs):
    """Equal keys, shapes and dtypes. Floats may differ as a host's kernels do from a device's."""
    assert ours.shape == theirs.shape
    assert set(ours.keys(True, True)) == set(theirs.keys(True, True))
    for key in theirs.keys(True, True):
        torch.testing.assert_close(ours[key].cpu(), theirs[key].cpu(), msg=lambda text, key=key: f"{key}: {text}")


def assert_on(batch, device):
    assert batch.device == torch.device(device)
    assert {tensor.device for tensor in batch.values(True, True)} == {torch.device(device)}
