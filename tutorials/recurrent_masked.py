"""A recurrent policy with action masks, which collects in a thread while the main thread learns.

torch's default device belongs to one thread, so memories and masks that rely on it end up on the wrong device in
another. Here both come from the env's specs, and are on its device in any thread.

Two threads that use MPS at once can crash the process. The collector holds its ``device_lock`` while it uses the
device, and so does the learner for as long as a batch is coming. The thread's steps on the host need no lock.
"""

from __future__ import annotations

import argparse
import copy
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np
import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.envs import ActionMask, EnvBase, InitTracker
from torchrl.modules import GRUModule, MaskedCategorical, set_recurrent_mode

import torchrl_devicekit as dk

DOORS, EPISODE_STEPS = 4, 5


@dataclass
class Options:
    device: str = "auto"
    total_frames: int = 6400
    seed: int = 0

    num_envs: int = 16
    frames_per_batch: int = 320
    epochs: int = 3
    lr: float = 1e-2


class Doors(gymnasium.Env):
    """The right door is shown only at the start, and pays 1 at every step. One wrong door is locked each time."""

    observation_space = gymnasium.spaces.Box(0, 1, (DOORS,), np.float64)
    action_space = gymnasium.spaces.Discrete(DOORS)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.right = self.np_random.integers(DOORS)
        return np.eye(DOORS)[self.right], self.lock()

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        if action == self.locked:
            raise ValueError(f"Door {action} is locked.")
        return np.zeros(DOORS), float(action == self.right), False, False, self.lock()

    def lock(self) -> dict[str, Any]:
        self.locked = (self.right + self.np_random.integers(1, DOORS)) % DOORS
        return {"action_mask": np.arange(DOORS) != self.locked}


def choose(logits: torch.Tensor, mask: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    # Not a ProbabilisticActor, which asks the exploration type: that is one setting for all threads.
    distribution = MaskedCategorical(logits, mask=mask)
    action = distribution.sample()
    return action, distribution.log_prob(action)


def build(options: Options) -> tuple[EnvBase, TensorDictSequential]:
    """The env, and a network that gives logits."""
    env = dk.make_env(
        Doors,
        device=options.device,
        num_envs=options.num_envs,
        max_steps=EPISODE_STEPS,
        info_keys=["action_mask"],
        categorical_action_encoding=True,
        seed=options.seed,
    )
    memory = GRUModule(input_size=DOORS, hidden_size=32, in_key="observation", out_key="features")
    # Appended transforms run on the device. The primer puts the memory in the specs, and clears it at each reset.
    env.append_transform(ActionMask()).append_transform(InitTracker()).append_transform(memory.make_tensordict_primer())
    network = TensorDictSequential(memory, TensorDictModule(nn.Linear(32, DOORS), ["features"], ["logits"]))
    return env, network.to(env.device)


def update(network: nn.Module, optimizer: Any, batch: TensorDictBase) -> None:
    """One step of PPO's clipped objective, which allows for the batch having been collected one update ago."""
    reward = batch["next", "reward"].squeeze(-1)
    advantage = reward - reward.mean()
    with set_recurrent_mode(True):
        logits = network(batch.clone(recurse=False))["logits"]
    log_prob = MaskedCategorical(logits, mask=batch["action_mask"]).log_prob(batch["action"])
    ratio = (log_prob - batch["log_prob"]).exp()
    (-torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()).backward()
    optimizer.step()
    optimizer.zero_grad()


def main(argv: list[str] | None = None) -> None:
    if not (os.environ.get("OMP_NUM_THREADS") or os.environ.get("MKL_NUM_THREADS")):
        torch.set_num_threads(1)  # Small networks gain little from more, and lose much when a core is busy.
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default=Options.device)
    parser.add_argument("--total-frames", type=int, default=Options.total_frames)
    parser.add_argument("--seed", type=int, default=Options.seed)
    options = Options(**vars(parser.parse_args(argv)))

    torch.manual_seed(options.seed)
    env, network = build(options)
    optimizer = torch.optim.Adam(network.parameters(), options.lr)
    # The thread acts with weights of its own, which change only between its batches.
    acting = copy.deepcopy(network)
    policy = TensorDictSequential(acting, TensorDictModule(choose, ["logits", "action_mask"], ["action", "log_prob"]))
    collector = dk.make_collector(env, policy, frames_per_batch=options.frames_per_batch)

    frames, batches = 0, iter(collector)
    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(batches.__next__)
        while True:
            batch = coming.result()
            frames += batch.numel()
            mean_return = batch["next", "reward"].mean().item() * EPISODE_STEPS
            print(f"frames {frames:5d}  return {mean_return:.2f}  memory on {batch['recurrent_state'].device}")
            if frames >= options.total_frames:
                break
            acting.load_state_dict(network.state_dict())
            coming = thread.submit(batches.__next__)
            for _ in range(options.epochs):
                with collector.device_lock:
                    update(network, optimizer, batch)
    collector.shutdown()
    print(f"last return, of at most {EPISODE_STEPS}: {mean_return:.2f}")


if __name__ == "__main__":
    main()
