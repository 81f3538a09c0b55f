"""TD3 on an env whose actions are int8 or float16.

TD3 adds Gaussian noise to actions and clamps them, which needs floats. `make_env` shows the action space as float32,
and rounds each action to the env's dtype on its way back. The replay buffer keeps the policy's own floats.
"""

from __future__ import annotations

import argparse
import os
from dataclasses import dataclass
from functools import partial
from typing import Any

import gymnasium
import numpy as np
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.envs import EnvBase
from torchrl.modules import MLP, AdditiveGaussianModule, TanhModule, ValueOperator
from torchrl.objectives import SoftUpdate, TD3Loss

import torchrl_devicekit as dk


@dataclass
class Options:
    device: str = "auto"
    dtype: str = "int8"
    total_frames: int = 1500
    seed: int = 0

    random_frames: int = 500
    frames_per_batch: int = 100
    updates_per_batch: int = 40
    batch_size: int = 128
    lr: float = 3e-3
    gamma: float = 0.5


class Reach(gymnasium.Env):
    """Push a point to the origin with two thrusters that take -3 to 3. It refuses an action outside its space."""

    def __init__(self, dtype: str) -> None:
        self.observation_space = gymnasium.spaces.Box(-2, 2, (2,), np.float64)
        self.action_space = gymnasium.spaces.Box(-3, 3, (2,), np.dtype(dtype).type)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.position = self.np_random.uniform(-1, 1, 2)
        return self.position, {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        if action not in self.action_space:
            raise ValueError(f"{action!r} is not in {self.action_space}")
        self.position = np.clip(self.position + action / 10, -2, 2)
        return self.position, -float(np.linalg.norm(self.position)), False, False, {}


class Features(nn.Module):
    """Flat floats from any observation. Images stay bytes in the buffer, and become floats here, on the device."""

    def __init__(self, dims: int) -> None:
        super().__init__()
        self.dims = dims

    def forward(self, observation: torch.Tensor) -> torch.Tensor:
        flat = observation.flatten(-self.dims)
        return flat / 255 if flat.dtype == torch.uint8 else flat


def build_networks(env: EnvBase) -> tuple[nn.Module, nn.Module]:
    """The actor and the critic, on the env's device."""
    shape, actions = env.observation_spec["observation"].shape, env.action_spec.shape[-1]
    mlp = partial(MLP, num_cells=[64, 64], activation_class=nn.ReLU)
    features = TensorDictModule(Features(len(shape)), ["observation"], ["features"])
    actor = TensorDictSequential(
        features,
        TensorDictModule(mlp(shape.numel(), actions), ["features"], ["action"]),
        TanhModule(["action"], spec=env.action_spec),
        selected_out_keys=["action"],
    )
    value = ValueOperator(mlp(shape.numel() + actions, 1), ["features", "action"])
    return actor.to(env.device), TensorDictSequential(features, value).to(env.device)


def train(env: EnvBase, actor: nn.Module, critic: nn.Module, options: Options) -> None:
    loss = TD3Loss(actor, critic, action_spec=env.action_spec)
    loss.make_value_estimator(gamma=options.gamma, device=env.device)
    optimizer = torch.optim.Adam(loss.parameters(), options.lr, fused=env.device.type != "mps")
    # An update records a module of our own only if we say so: Features reads nothing that changes.
    update_critic = dk.Update(loss, optimizer, terms=["loss_qvalue"], record=True)
    update_both = dk.Update(loss, optimizer, record=True)
    targets = SoftUpdate(loss, tau=0.05)
    buffer = ReplayBuffer(storage=LazyTensorStorage(options.total_frames + options.frames_per_batch, device=env.device))
    collector = dk.make_collector(
        env,
        TensorDictSequential(actor, AdditiveGaussianModule(env.action_spec, safe=True, device=env.device)),
        frames_per_batch=options.frames_per_batch,
        total_frames=options.total_frames,
        init_random_frames=options.random_frames,
    )
    for batch in collector:
        buffer.extend(batch)
        for step in range(options.updates_per_batch):
            # The actor learns half as often, and not before the critic has something to teach.
            update = update_both if step % 2 == 0 and len(buffer) >= options.random_frames else update_critic
            update(buffer.sample(options.batch_size))
            targets.step()
        print(f"frames {len(buffer):5d}  reward a step {batch['next', 'reward'].mean().item():.2f}")
    collector.shutdown()


@torch.no_grad()
def evaluate(actor: nn.Module, options: Options) -> float:
    """The mean return of ten episodes, the same ten each time."""
    env = dk.make_env(lambda: Reach(options.dtype), device=options.device, num_envs=10, max_steps=20, seed=10**6)
    return env.rollout(20, actor)["next", "reward"].sum(1).mean().item()


def main(argv: list[str] | None = None) -> None:
    if not (os.environ.get("OMP_NUM_THREADS") or os.environ.get("MKL_NUM_THREADS")):
        torch.set_num_threads(1)  # Small networks gain little from more, and lose much when a core is busy.
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default=Options.device)
    parser.add_argument("--dtype", choices=["int8", "float16"], default=Options.dtype)
    parser.add_argument("--total-frames", type=int, default=Options.total_frames)
    parser.add_argument("--seed", type=int, default=Options.seed)
    options = Options(**vars(parser.parse_args(argv)))

    torch.manual_seed(options.seed)
    env = dk.make_env(Reach(options.dtype), device=options.device, max_steps=20, seed=options.seed)
    print(f"the env takes {options.dtype}; the policy gives {env.action_spec.dtype} on {env.device}")
    actor, critic = build_networks(env)
    before = evaluate(actor, options)
    train(env, actor, critic, options)
    print(f"untrained return: {before:.1f}")
    print(f"eval return: {evaluate(actor, options):.1f}")


if __name__ == "__main__":
    main()
