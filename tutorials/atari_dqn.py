"""DQN on an Atari game, from pixels.

Gymnasium's wrappers shrink and stack the frames on the host. They cross to the device and fill the replay buffer as
bytes, a quarter of the size of floats, and only the network's first layer turns them into floats. Successive stacks
overlap, so the buffer keeps each frame once, and builds the stacks again when it is sampled.
"""

from __future__ import annotations

import argparse
import sys
from collections import deque
from dataclasses import dataclass
from pathlib import Path

import ale_py
import gymnasium
import torch
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation
from tensordict import TensorDictBase
from tensordict.nn import TensorDictSequential
from torch import nn
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.envs import EnvBase, RewardClipping, RewardSum, Transform
from torchrl.modules import MLP, ConvNet, EGreedyModule, QValueActor
from torchrl.objectives import DQNLoss, HardUpdate
from tqdm import tqdm

import torchrl_devicekit as dk
from torchrl_devicekit import checkpoint

gymnasium.register_envs(ale_py)

STORED = ["observation", "action", *(("next", key) for key in ("observation", "reward", "done", "terminated"))]


@dataclass
class Options:
    device: str = "auto"
    game: str = "Pong"
    total_frames: int = 500_000
    buffer_size: int = 20_000  # An entry takes 8 kB.
    seed: int = 0
    out: Path = Path("runs/atari")

    random_frames: int = 1000
    annealing_frames: int = 100_000
    frames_per_batch: int = 100
    updates_per_batch: int = 25
    target_interval: int = 250
    batch_size: int = 32
    lr: float = 1e-4
    gamma: float = 0.99


class ToFloat(nn.Module):
    def forward(self, frames: torch.Tensor) -> torch.Tensor:
        return frames / 255


class StoreFramesOnce(Transform):
    """A replay buffer's transform that keeps the frames in a ring, and leaves only their numbers in the entries.

    It takes one env's steps in their order. A step's two stacks are five successive frames, of which only the last is
    new.
    """

    def __init__(self, entries: int, device: torch.device) -> None:
        super().__init__()
        # An episode has one frame more than it has steps, so the ring has room to spare.
        self.ring = nn.Buffer(torch.empty(entries + entries // 8 + 8, 84, 84, dtype=torch.uint8, device=device))
        self.count = 0
        self.latest: list[int] = []  # The numbers of the running episode's last frames.
        self.oldest: deque[int] = deque(maxlen=entries)  # The number of each entry's first frame.

    def _inv_call(self, batch: TensorDictBase) -> TensorDictBase:
        """TorchRL calls this on what is written to the buffer."""
        numbers, ends = [], batch["next", "done"].flatten().tolist()
        for before, after, done in zip(batch["observation"], batch["next", "observation"], ends, strict=True):
            stack = self.latest[-4:] or self.keep_stack(before)
            numbers.append([*stack, self.keep(after[-1])])
            self.oldest.append(stack[0])
            self.latest = [] if done else numbers[-1]
        if self.count - self.oldest[0] > len(self.ring):
            raise dk.DeviceKitError("The ring of frames is full: expected episodes of 8 steps or more. Enlarge it.")
        entries = batch.exclude("observation", ("next", "observation"))
        return entries.set("frames", torch.tensor(numbers, device=self.ring.device))

    def keep(self, frame: torch.Tensor) -> int:
        """Put ``frame`` in the ring, and return its number."""
        self.ring[self.count % len(self.ring)] = frame
        self.count += 1
        return self.count - 1

    def keep_stack(self, stack: torch.Tensor) -> list[int]:
        """Put in the ring a stack that follows no stored step. At an episode's start it is one frame four times."""
        return [self.keep(stack[0])] * 4 if (stack == stack[0]).all() else [self.keep(frame) for frame in stack]

    def forward(self, entries: TensorDictBase) -> TensorDictBase:
        """TorchRL calls this on what is read from the buffer."""
        sample = entries.copy()
        frames = self.ring[sample.pop("frames") % len(self.ring)]
        sample["observation"], sample["next", "observation"] = frames[..., :4, :, :], frames[..., 1:, :, :]
        return sample

    def get_extra_state(self) -> tuple[int, list[int]]:
        """What the buffer's ``state_dict()`` holds besides the ring."""
        return self.count, list(self.oldest)

    def set_extra_state(self, state: tuple[int, list[int]]) -> None:
        self.count, self.latest, self.oldest = state[0], [], deque(state[1], self.oldest.maxlen)


def build_buffer(entries: int, device: torch.device) -> ReplayBuffer:
    return ReplayBuffer(storage=LazyTensorStorage(entries, device=device), transform=StoreFramesOnce(entries, device))


def build_game(name: str) -> gymnasium.Env:
    game = gymnasium.make(f"ALE/{name}-v5", frameskip=1)  # AtariPreprocessing does the skipping.
    return FrameStackObservation(AtariPreprocessing(game), 4)


def build_env(options: Options) -> EnvBase:
    return dk.make_env(
        build_game(options.game),
        device=options.device,
        transforms=[RewardSum(), RewardClipping(-1, 1)],  # In this order, episode_reward is the game's score.
        categorical_action_encoding=True,
        seed=options.seed,
    )


def build_actor(env: EnvBase) -> nn.Module:
    """The network of the DQN paper, for four frames of 84 by 84."""
    features = ConvNet(4, num_cells=[32, 64, 64], kernel_sizes=[8, 4, 3], strides=[4, 2, 1], activation_class=nn.ReLU)
    values = MLP(64 * 7 * 7, env.action_spec.n, num_cells=[512], activation_class=nn.ReLU)
    return QValueActor(nn.Sequential(ToFloat(), features, values), spec=env.action_spec).to(env.device)


def train(env: EnvBase, actor: nn.Module, options: Options) -> ReplayBuffer:
    loss = DQNLoss(actor, action_space=env.action_spec, loss_function="smooth_l1", double_dqn=True)
    loss.make_value_estimator(gamma=options.gamma, device=env.device)
    optimizer = torch.optim.Adam(loss.parameters(), options.lr, fused=env.device.type != "mps")
    # An update records a module of our own only if we say so: ToFloat reads nothing but its input.
    update = dk.Update(loss, optimizer, record=True)
    targets = HardUpdate(loss, value_network_update_interval=options.target_interval)
    buffer = build_buffer(min(options.buffer_size, options.total_frames), env.device)
    greedy = EGreedyModule(env.action_spec, 1.0, 0.02, options.annealing_frames, device=env.device)
    collector = dk.make_collector(
        env,
        TensorDictSequential(actor, greedy),
        frames_per_batch=options.frames_per_batch,
        total_frames=options.total_frames,
        init_random_frames=options.random_frames,
    )
    with tqdm(total=options.total_frames, unit="frame") as progress:
        for batch in collector:
            buffer.extend(batch.select(*STORED))
            greedy.step(batch.numel())
            progress.update(batch.numel())
            for _ in range(options.updates_per_batch if progress.n >= options.random_frames else 0):
                update(buffer.sample(options.batch_size))
                targets.step()
            for score in batch["next", "episode_reward"][batch["next", "done"]].tolist():
                progress.write(f"frames {progress.n:7d}  score {score:.0f}")
    collector.shutdown()
    return buffer


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default=Options.device)
    parser.add_argument("--game", default=Options.game, help="as in ALE/Pong-v5")
    parser.add_argument("--total-frames", type=int, default=Options.total_frames, help="actions, of 4 game frames each")
    parser.add_argument("--buffer-size", type=int, default=Options.buffer_size)
    parser.add_argument("--seed", type=int, default=Options.seed)
    parser.add_argument("--out", type=Path, default=Options.out, metavar="DIR", help="for the network's weights")
    options = Options(**vars(parser.parse_args(argv)))
    if min(options.total_frames, options.buffer_size) < options.frames_per_batch:
        parser.error(f"expected --total-frames and --buffer-size of at least {options.frames_per_batch}")

    torch.manual_seed(options.seed)
    try:
        env = build_env(options)
    except (dk.DeviceKitError, gymnasium.error.Error) as error:
        sys.exit(f"error: {error}")
    actor = build_actor(env)
    frames = train(env, actor, options).sample(1)["observation"]
    print(f"the buffer holds {frames.dtype} on {frames.device}")
    checkpoint.save(options.out / "checkpoint.pt", {"actor": actor.state_dict()}, kind="atari_dqn", version=1)
    print(f"saved {options.out / 'checkpoint.pt'}")


if __name__ == "__main__":
    main()
