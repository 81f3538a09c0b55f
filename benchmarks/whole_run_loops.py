"""TD3 and DQN by the SAC tutorial's recipe, with Stable-Baselines3's default sizes and rates, on the CPU.

Each is a generator that collects a batch, learns, and yields the number of frames so far.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from functools import partial

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.envs import EnvBase
from torchrl.modules import MLP, AdditiveGaussianModule, EGreedyModule, QValueActor, ValueOperator
from torchrl.objectives import DQNLoss, HardUpdate, SoftUpdate, TD3Loss

import torchrl_devicekit as dk
from tutorials import sac

TD3_ENV, DQN_ENV = "HalfCheetah-v5", "CartPole-v1"
RANDOM_FRAMES, NOISE, EPSILON = 100, 0.1, 0.05


def td3(traced: bool) -> Iterator[int]:
    """An update of the critics a frame, and of the actor and the targets every other frame."""
    env, normalize = _build_env(TD3_ENV)
    inputs, actions = env.observation_spec["normalized"].shape[-1], env.action_spec.shape[-1]
    mlp = partial(MLP, num_cells=[400, 300], activation_class=nn.ReLU, activation_kwargs={"inplace": True})
    actor = TensorDictModule(nn.Sequential(mlp(inputs, actions), nn.Tanh()), ["normalized"], ["action"])
    critic = ValueOperator(mlp(inputs + actions, 1), ["normalized", "action"])
    loss = TD3Loss(actor, critic, action_spec=env.action_spec, loss_function="l2", deactivate_vmap=True)
    loss.make_value_estimator(gamma=0.99)
    targets = SoftUpdate(loss, tau=0.005)
    critic_parameters = list(loss.qvalue_network_params.values(True, True))
    update_critics = _build_update(lambda sample: loss.value_loss(sample)[0], critic_parameters, 1e-3, traced)
    update_actor = _build_update(lambda sample: loss.actor_loss(sample)[0], list(actor.parameters()), 1e-3, traced)
    policy = TensorDictSequential(actor, AdditiveGaussianModule(env.action_spec, NOISE, NOISE, safe=True))
    for frames, buffer in _collect(env, policy, 1):
        if frames > RANDOM_FRAMES:
            sample = normalize(buffer.sample(256))
            update_critics(sample)
            if frames % 2 == 0:
                update_actor(sample)
                targets.step()
        yield frames


def dqn(traced: bool) -> Iterator[int]:
    """An update every four frames."""
    env, normalize = _build_env(DQN_ENV)
    inputs = env.observation_spec["normalized"].shape[-1]
    network = MLP(inputs, env.action_spec.n, num_cells=[64, 64], activation_class=nn.ReLU)
    actor = QValueActor(network, in_keys=["normalized"], spec=env.action_spec)
    loss = DQNLoss(actor, action_space=env.action_spec, loss_function="smooth_l1")
    loss.make_value_estimator(gamma=0.99)
    targets = HardUpdate(loss, value_network_update_interval=2500)
    update = _build_update(lambda sample: loss(sample)["loss"], list(actor.parameters()), 1e-4, traced, max_norm=10)
    policy = TensorDictSequential(actor, EGreedyModule(env.action_spec, EPSILON, EPSILON))
    for frames, buffer in _collect(env, policy, 4):
        if frames > RANDOM_FRAMES:
            update(normalize(buffer.sample(32)))
            targets.step()
        yield frames


def _build_env(name: str) -> tuple[EnvBase, dk.NormalizeObservation]:
    """The env, and the frozen clone that normalises samples."""
    normalizer = dk.NormalizeObservation(["observation"], ["normalized"], clip=10)
    env = dk.make_env(name, device="cpu", transforms=[normalizer], categorical_action_encoding=True, seed=0)
    return env, normalizer.clone().eval()


def _collect(env: EnvBase, policy: nn.Module, frames_per_batch: int) -> Iterator[tuple[int, sac.Buffer]]:
    buffer = sac.Buffer(1_000_000, env.device)
    collector = dk.make_collector(env, policy, frames_per_batch=frames_per_batch, init_random_frames=RANDOM_FRAMES)
    try:
        for frames, batch in zip(itertools.count(frames_per_batch, frames_per_batch), collector):
            buffer.extend(batch.select(*sac.STORED))
            yield frames, buffer
    finally:
        collector.shutdown()


def _build_update(
    loss: Callable[[TensorDictBase], torch.Tensor],
    parameters: list[nn.Parameter],
    lr: float,
    traced: bool,
    max_norm: float | None = None,
) -> Callable[[TensorDictBase], None]:
    """A function that takes one step of Adam on a sample."""

    def compute_gradients(sample: TensorDictBase) -> list[torch.Tensor]:
        return [gradient.contiguous() for gradient in torch.autograd.grad(loss(sample), parameters)]

    gradients = sac.trace(compute_gradients) if traced else compute_gradients
    optimizer = torch.optim.Adam(parameters, lr, fused=True)

    def update(sample: TensorDictBase) -> None:
        for parameter, gradient in zip(parameters, gradients(sample), strict=True):
            parameter.grad = gradient
        if max_norm is not None:
            nn.utils.clip_grad_norm_(parameters, max_norm)
        optimizer.step()

    return update
