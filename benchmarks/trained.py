"""The policies that people train, each as TorchRL modules, in closed form, and in Stable-Baselines3."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from stable_baselines3 import DQN, PPO, TD3
from stable_baselines3.common.noise import NormalActionNoise
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import nn
from torchrl import modules
from torchrl.envs import EnvBase, InitTracker

CHEETAH, POLE = "HalfCheetah-v5", "CartPole-v1"
EPSILON, SIGMA = 0.1, 0.1

#: From an observation and whether it starts an episode, to all that is stored of the policy's.
ByHand = Callable[[torch.Tensor, bool], dict[str, torch.Tensor]]


@dataclass
class Trained:
    """``modules`` may add to the env what the policy needs. ``by_hand`` calls the same networks as ``modules`` did."""

    env: str
    modules: Callable[[EnvBase], Any]
    by_hand: Callable[[Any], ByHand]
    #: From an env and the frames of a batch, to a model that collects in the nearest way.
    stable_baselines: Callable[[Any, int], Any] | None


def network(inputs: int, outputs: int, *last: nn.Module) -> nn.Sequential:
    """Two hidden layers of 64, with the same weights at each call."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs), *last)


def one_layer(env: EnvBase) -> TensorDictModule:
    """A deterministic policy with one hidden layer of 64."""
    torch.manual_seed(0)
    inputs, outputs = env.observation_spec["observation"].shape[-1], env.action_spec.shape[-1]
    return _reading(nn.Sequential(nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, outputs), nn.Tanh()), "action")


def _one_layer_by_hand(policy: Any) -> ByHand:
    return lambda observation, first: {"action": policy.module(observation)}


def _reading(net: nn.Module, *out_keys: str) -> TensorDictModule:
    return TensorDictModule(net, ["observation"], list(out_keys))


def _tanh_normal(env: EnvBase) -> Any:
    body = _reading(network(17, 12, NormalParamExtractor()), "loc", "scale")
    return modules.ProbabilisticActor(
        body, ["loc", "scale"], distribution_class=modules.TanhNormal, return_log_prob=True
    )


def _tanh_normal_by_hand(policy: Any) -> ByHand:
    net = policy[0].module

    def act(observation: torch.Tensor, first: bool) -> dict[str, torch.Tensor]:
        loc, scale = net(observation)
        noise = torch.randn_like(loc)
        action = torch.tanh(loc + scale * noise)
        log_prob = -(0.5 * noise**2 + torch.log(scale * (1 - action**2) * math.sqrt(2 * math.pi))).sum()
        return {"action": action, "loc": loc, "scale": scale, "action_log_prob": log_prob}

    return act


def _categorical(env: EnvBase) -> Any:
    body = _reading(network(4, 2), "logits")
    return modules.ProbabilisticActor(
        body, ["logits"], distribution_class=modules.OneHotCategorical, return_log_prob=True
    )


def _categorical_by_hand(policy: Any) -> ByHand:
    net, choices = policy[0].module, torch.eye(2, dtype=torch.int64, device=_device(policy))

    def act(observation: torch.Tensor, first: bool) -> dict[str, torch.Tensor]:
        logits = net(observation)
        log_probs = logits.log_softmax(-1)
        index = int(torch.multinomial(log_probs.exp(), 1))
        return {"action": choices[index], "logits": logits, "action_log_prob": log_probs[index]}

    return act


def _greedy(env: EnvBase) -> Any:
    explore = modules.EGreedyModule(env.action_spec, eps_init=EPSILON, eps_end=EPSILON)
    return TensorDictSequential(modules.QValueActor(network(4, 2), spec=env.action_spec), explore)


def _greedy_by_hand(policy: Any) -> ByHand:
    net, choices = policy[0][0].module, torch.eye(2, dtype=torch.int64, device=_device(policy))

    def act(observation: torch.Tensor, first: bool) -> dict[str, torch.Tensor]:
        values = net(observation)
        best, explores, drawn = int(values.argmax()), torch.rand(()) < EPSILON, torch.randint(2, ())
        action = choices[int(drawn) if explores else best]
        return {"action": action, "action_value": values, "chosen_action_value": values[best, None]}

    return act


def _noisy(env: EnvBase) -> Any:
    noise = modules.AdditiveGaussianModule(env.action_spec, sigma_init=SIGMA, sigma_end=SIGMA)
    return TensorDictSequential(_reading(network(17, 6), "action"), modules.TanhModule(["action"]), noise)


def _noisy_by_hand(policy: Any) -> ByHand:
    net = policy[0].module

    def act(observation: torch.Tensor, first: bool) -> dict[str, torch.Tensor]:
        action = torch.tanh(net(observation))
        return {"action": (action + SIGMA * torch.randn_like(action)).clamp(-1, 1)}

    return act


def _lstm(env: EnvBase) -> Any:
    head = network(64, 6, nn.Tanh())[2:]
    memory = modules.LSTMModule(input_size=17, hidden_size=64, in_key="observation", out_key="features")
    env.append_transform(InitTracker()).append_transform(memory.make_tensordict_primer())
    return TensorDictSequential(memory, TensorDictModule(head, ["features"], ["action"]))


def _lstm_by_hand(policy: Any) -> ByHand:
    lstm, head = policy[0].lstm, policy[1].module
    state = zeros = (torch.zeros(1, 64, device=_device(policy)),) * 2

    def act(observation: torch.Tensor, first: bool) -> dict[str, torch.Tensor]:
        nonlocal state
        before = zeros if first else state
        features, state = lstm(observation[None], before)
        stored = {"h": before[0], "c": before[1], "next_h": state[0], "next_c": state[1]}
        return {"action": head(features[0]), "features": features[0], **stored}

    return act


def _random_by_hand(policy: None) -> ByHand:
    return lambda observation, first: {"action": torch.empty(6).uniform_(-1, 1)}


def _device(policy: nn.Module) -> torch.device:
    return next(policy.parameters()).device


def _ppo(env: Any, frames: int) -> PPO:
    return PPO("MlpPolicy", env, n_steps=frames, batch_size=frames, device="cpu")


def _off_policy(kind: Any, **options: Any) -> Callable[[Any, int], Any]:
    sizes = {"policy_kwargs": {"net_arch": [64, 64]}, "device": "cpu", "learning_starts": 0}
    return lambda env, frames: kind("MlpPolicy", env, buffer_size=frames, train_freq=frames, **{**sizes, **options})


ONE_LAYER = Trained(CHEETAH, one_layer, _one_layer_by_hand, None)
TRAINED = {
    "TanhNormal": Trained(CHEETAH, _tanh_normal, _tanh_normal_by_hand, _ppo),
    "one-hot categorical": Trained(POLE, _categorical, _categorical_by_hand, _ppo),
    "Q-values, ε-greedy": Trained(POLE, _greedy, _greedy_by_hand, _off_policy(DQN)),
    "tanh, Gaussian noise": Trained(
        CHEETAH,
        _noisy,
        _noisy_by_hand,
        _off_policy(TD3, action_noise=NormalActionNoise(np.zeros(6), np.full(6, SIGMA))),
    ),
    "LSTM": Trained(CHEETAH, _lstm, _lstm_by_hand, None),
    "random": Trained(CHEETAH, lambda env: None, _random_by_hand, _off_policy(TD3, learning_starts=10**9)),
}
