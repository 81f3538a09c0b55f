"""TD3 and DQN by the SAC tutorial's recipe, with Stable-Baselines3's default sizes and rates."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.envs import EnvBase
from torchrl.modules import MLP, AdditiveGaussianModule, EGreedyModule, QValueActor, ValueOperator
from torchrl.objectives import DQNLoss, HardUpdate, SoftUpdate, TD3Loss

import torchrl_devicekit as dk
from tutorials.sac import STORED

TD3_ENV, DQN_ENV = "HalfCheetah-v5", "CartPole-v1"
RANDOM_FRAMES, NOISE, EPSILON = 100, 0.1, 0.05


class OneTerm(nn.Module):
    """One of the methods of a loss, so that the others are not computed."""

    def __init__(self, loss: nn.Module, method: str) -> None:
        super().__init__()
        self.loss, self.method = loss, method

    def forward(self, sample: TensorDictBase) -> TensorDictBase:
        return TensorDict(loss=getattr(self.loss, self.method)(sample)[0])


def td3(device: str, frames: int) -> None:
    """An update of the critics a frame, and of the actor and the targets every other frame."""
    env, normalize = _build_env(TD3_ENV, device)
    inputs, actions = env.observation_spec["normalized"].shape[-1], env.action_spec.shape[-1]
    relu = {"activation_class": nn.ReLU, "activation_kwargs": {"inplace": True}}
    mlp = partial(MLP, num_cells=[400, 300], device=env.device, **relu)
    actor = TensorDictModule(nn.Sequential(mlp(inputs, actions), nn.Tanh()), ["normalized"], ["action"])
    critic = ValueOperator(mlp(inputs + actions, 1), ["normalized", "action"])
    on_cpu = env.device.type == "cpu"
    loss = TD3Loss(actor, critic, action_spec=env.action_spec, loss_function="l2", deactivate_vmap=on_cpu)
    loss.to(env.device).make_value_estimator(gamma=0.99, device=env.device)
    targets, adam = SoftUpdate(loss, tau=0.005), partial(torch.optim.Adam, lr=1e-3, fused=env.device.type != "mps")
    critics = loss.qvalue_network_params.values(True, True)
    update_critics = dk.Update(OneTerm(loss, "value_loss"), adam(critics), record=True)
    update_actor = dk.Update(OneTerm(loss, "actor_loss"), adam(actor.parameters()), record=True)
    noise = AdditiveGaussianModule(env.action_spec, NOISE, NOISE, safe=True, device=env.device)
    for count, sample in enumerate(_sample(env, TensorDictSequential(actor, noise), frames, 1, 256), 1):
        update_critics(normalize(sample))
        if count % 2 == 0:
            update_actor(sample)
            targets.step()


def dqn(device: str, frames: int) -> None:
    """An update every four frames."""
    env, normalize = _build_env(DQN_ENV, device)
    inputs = env.observation_spec["normalized"].shape[-1]
    network = MLP(inputs, env.action_spec.n, num_cells=[64, 64], activation_class=nn.ReLU, device=env.device)
    actor = QValueActor(network, in_keys=["normalized"], spec=env.action_spec)
    loss = DQNLoss(actor, action_space=env.action_spec, loss_function="smooth_l1")
    loss.make_value_estimator(gamma=0.99, device=env.device)
    targets = HardUpdate(loss, value_network_update_interval=2500)
    optimizer = torch.optim.Adam(actor.parameters(), 1e-4, fused=env.device.type != "mps")
    update = dk.Update(loss, optimizer, max_grad_norm=10)
    policy = TensorDictSequential(actor, EGreedyModule(env.action_spec, EPSILON, EPSILON, device=env.device))
    for sample in _sample(env, policy, frames, 4, 32):
        update(normalize(sample))
        targets.step()


def _build_env(name: str, device: str) -> tuple[EnvBase, dk.NormalizeObservation]:
    """The env, and the frozen clone that normalises samples."""
    normalizer = dk.NormalizeObservation(["observation"], ["normalized"], clip=10)
    env = dk.make_env(name, device=device, transforms=[normalizer], categorical_action_encoding=True, seed=0)
    return env, normalizer.clone().eval()


def _sample(env: EnvBase, policy: nn.Module, frames: int, every: int, size: int) -> Iterator[TensorDictBase]:
    """Collect ``frames``. After the random ones, yield a sample each time that ``every`` more are in the buffer."""
    storage = LazyTensorStorage(1_000_000, device=env.device, compilable=True)
    buffer = ReplayBuffer(storage=storage, batch_size=size, compilable=True)
    collector = dk.make_collector(
        env, policy, frames_per_batch=every, total_frames=frames, init_random_frames=RANDOM_FRAMES
    )
    for count, batch in enumerate(collector, 1):
        buffer.extend(batch.select(*STORED))
        if count * every > RANDOM_FRAMES:
            yield buffer.sample()
    collector.shutdown()
