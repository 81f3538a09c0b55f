"""A safety budget: a stateful transform of your own, on the device.

The env returns CPU tensors, for its cost and its final observation too. `info_keys` carries them across with the rest
of each step, so the transform sees one device and never calls `.to()`.
"""

from __future__ import annotations

import argparse
from typing import Any

import gymnasium
import numpy as np
import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule
from torchrl.data import Composite, Unbounded
from torchrl.envs import Transform

import torchrl_devicekit as dk

EPISODE_STEPS = 20


class Road(gymnasium.Env):
    """Distance is the reward, and each step's speed above 0.5 is a cost."""

    observation_space = gymnasium.spaces.Box(0, np.inf, (1,), np.float64)
    action_space = gymnasium.spaces.Box(0, 1, (1,), np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[torch.Tensor, dict[str, Any]]:
        super().reset(seed=seed)
        self.steps, self.position = 0, torch.zeros(1, dtype=torch.float64)
        return self.position, {}

    def step(self, action: np.ndarray) -> tuple[torch.Tensor, torch.Tensor, bool, bool, dict[str, Any]]:
        speed = torch.from_numpy(action).double()
        self.steps += 1
        self.position += speed
        info = {"cost": (speed - 0.5).clamp(min=0)}
        if self.steps == EPISODE_STEPS:
            info["final_observation"] = self.position
        return self.position, speed, self.steps == EPISODE_STEPS, False, info


class SafetyBudget(Transform):
    """Shows the policy what is left of each episode's budget, and pays no reward once that is overdrawn."""

    def __init__(self, limit: float) -> None:
        super().__init__()
        # Buffers move to the device with the transform, and are part of env.state_dict().
        self.register_buffer("limit", torch.tensor(limit))
        self.register_buffer("total_cost", torch.tensor(0.0))

    def _reset(self, tensordict: TensorDictBase | None, tensordict_reset: TensorDictBase) -> TensorDictBase:
        # TorchRL takes this for the envs that start anew; the others keep their budget.
        return tensordict_reset.set("budget", self.limit.expand(*tensordict_reset.shape, 1).clone())

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        budget = tensordict["budget"] - next_tensordict["cost"]
        self.total_cost.add_(next_tensordict["cost"].sum())
        return next_tensordict.update({"budget": budget, "reward": next_tensordict["reward"] * (budget >= 0)})

    def transform_observation_spec(self, spec: Composite) -> Composite:
        return spec.set("budget", Unbounded((*spec.shape, 1), device=spec.device))


def reckless(budget: torch.Tensor) -> torch.Tensor:
    return 0.6 + 0.4 * torch.rand_like(budget)


def careful(budget: torch.Tensor) -> torch.Tensor:
    return torch.minimum(reckless(budget), 0.5 + 0.9 * budget)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--limit", type=float, default=2.0, help="the cost that an episode may have")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(argv)

    torch.manual_seed(options.seed)
    for driver in (reckless, careful):
        # Each value is what its key holds when the info lacks it, and gives the key's shape.
        info_keys = {"cost": np.zeros(1), "final_observation": np.zeros(1)}
        env = dk.make_env(Road, device=options.device, num_envs=4, info_keys=info_keys, seed=options.seed)
        env.append_transform(SafetyBudget(options.limit))
        policy = TensorDictModule(driver, in_keys=["budget"], out_keys=["action"])
        collector = dk.make_collector(env, policy, frames_per_batch=4 * 3 * EPISODE_STEPS)
        steps = next(iter(collector))["next"]
        ends = steps[steps["done"].squeeze(-1)]
        print(
            f"{driver.__name__}: distance {ends['final_observation'].mean().item():.1f}, "
            f"return {steps['reward'].sum().item() / len(ends):.1f}, "
            f"cost {steps['cost'].sum().item() / len(ends):.2f}, "
            f"over budget {(ends['budget'] < 0).sum().item()} of {len(ends)} episodes, on {steps.device}"
        )
        collector.shutdown()


if __name__ == "__main__":
    main()
