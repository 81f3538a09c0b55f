"""MAPPO on VMAS's navigation task, unchanged on Apple MPS, CUDA and the CPU.

Each of three agents must reach a goal of its own without hitting the others. They share one policy, which sees one
agent's observation, and one critic, which sees them all. `make_env` takes the raw VMAS env and gives it the keys of
TorchRL's own wrapper, so the networks and the loss are plain TorchRL. VMAS simulates on the host.
"""

from __future__ import annotations

import argparse
import os
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import vmas
from matplotlib.figure import Figure
from tensordict import TensorDictBase
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl.envs import EnvBase, ExplorationType, RewardSum, set_exploration_type
from torchrl.modules import MultiAgentMLP, ProbabilisticActor, TanhNormal
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE
from tqdm import tqdm

import torchrl_devicekit as dk

#: The entries of the group "agents" have a row for each agent.
OBSERVATION, ACTION, LOG_PROB, REWARD, VALUE, RETURN = (
    ("agents", name) for name in ("observation", "action", "action_log_prob", "reward", "state_value", "episode_reward")
)


@dataclass
class Options:
    device: str = "auto"
    total_frames: int = 120_000
    seed: int = 0
    out: Path = Path("runs/mappo")

    agents: int = 3
    num_envs: int = 60
    max_steps: int = 100
    hidden: tuple[int, ...] = (64, 64)
    lr: float = 2e-3
    sub_batch_size: int = 400
    epochs: int = 10
    gamma: float = 0.99
    lmbda: float = 0.9
    max_grad_norm: float = 1.0


def build_env(options: Options, seed: int) -> EnvBase:
    simulator = vmas.make_env(
        "navigation",
        num_envs=options.num_envs,
        n_agents=options.agents,
        max_steps=options.max_steps,
        terminated_truncated=True,  # Otherwise the time limit counts as the task's own end, and is not bootstrapped.
    )
    return dk.make_env(simulator, device=options.device, transforms=[RewardSum([REWARD], [RETURN])], seed=seed)


def build_networks(env: EnvBase, hidden: tuple[int, ...]) -> tuple[nn.Module, nn.Module]:
    """The policy and the critic, on the env's device."""
    agents, inputs = env.observation_spec[OBSERVATION].shape[-2:]
    actions = env.full_action_spec_unbatched[ACTION]
    mlp = partial(MultiAgentMLP, inputs, n_agents=agents, share_params=True, num_cells=hidden, device=env.device)
    head = nn.Sequential(mlp(2 * actions.shape[-1], centralized=False), NormalParamExtractor())
    parameters = [("agents", "loc"), ("agents", "scale")]
    policy = ProbabilisticActor(
        TensorDictModule(head, [OBSERVATION], parameters),
        in_keys=parameters,
        out_keys=[ACTION],
        distribution_class=TanhNormal,
        distribution_kwargs={"low": actions.space.low, "high": actions.space.high},
        return_log_prob=True,
    )
    return policy, TensorDictModule(mlp(1, centralized=True), [OBSERVATION], [VALUE])


def train(env: EnvBase, policy: nn.Module, critic: nn.Module, options: Options) -> list[tuple[int, float]]:
    """Return the learning curve: pairs of frames and an agent's mean return."""
    advantage = GAE(gamma=options.gamma, lmbda=options.lmbda, value_network=critic, device=env.device)
    advantage.set_keys(reward=REWARD, value=VALUE, done=("agents", "done"), terminated=("agents", "terminated"))
    loss = ClipPPOLoss(policy, critic, entropy_bonus=False, functional=False, log_explained_variance=False)
    loss.set_keys(action=ACTION, sample_log_prob=LOG_PROB, value=VALUE)
    optimizer = torch.optim.Adam([*policy.parameters(), *critic.parameters()], options.lr)
    update = dk.Update(loss.to(env.device), optimizer, max_grad_norm=options.max_grad_norm)

    collector = dk.make_collector(env, policy, frames_per_batch=options.num_envs * options.max_steps)
    frames, curve = 0, []
    with tqdm(total=options.total_frames, unit="frame") as progress:
        for batch in collector:
            learn(batch, advantage, update, options)
            frames += batch.numel()
            # A batch is as long as the time limit, so each env has ended an episode in it.
            curve.append((frames, batch["next", RETURN][batch["next", "done"].squeeze(-1)].mean().item()))
            progress.set_postfix_str(f"return {curve[-1][1]:.2f}", refresh=False)
            progress.update(batch.numel())
            if frames >= options.total_frames:
                break
    collector.shutdown()
    return curve


def learn(batch: TensorDictBase, advantage: GAE, update: dk.Update, options: Options) -> None:
    """Several epochs of PPO over one batch, all on the device."""
    for flag in ("done", "terminated"):  # An episode ends for all agents at once, and GAE wants a flag for each.
        batch["next", "agents", flag] = batch["next", flag].unsqueeze(-1).expand_as(batch["next", REWARD])
    with torch.no_grad():
        steps = advantage(batch).select(OBSERVATION, ACTION, LOG_PROB, "advantage", "value_target").reshape(-1)
    for _ in range(options.epochs):
        for indices in torch.randperm(len(steps), device=steps.device).split(options.sub_batch_size):
            update(steps[indices])


@torch.no_grad()
def evaluate(policy: nn.Module, options: Options) -> float:
    """An agent's mean return in the first episode of each env, without exploration."""
    env = build_env(options, options.seed + 1_000_000)
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        steps = env.rollout(options.max_steps, policy, break_when_any_done=False)["next"]
    ended = steps["done"].squeeze(-1)
    return steps[RETURN][ended & (ended.cumsum(-1) == 1)].mean().item()


def plot(curve: list[tuple[int, float]], path: Path) -> None:
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(*zip(*curve, strict=True), marker=".")
    axes.set(title="MAPPO on VMAS navigation", xlabel="frames", ylabel="an agent's mean return in training")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)


def main(argv: list[str] | None = None) -> None:
    if not (os.environ.get("OMP_NUM_THREADS") or os.environ.get("MKL_NUM_THREADS")):
        torch.set_num_threads(1)  # Small networks gain little from more, and lose much when a core is busy.
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default=Options.device, help="auto (the default), mps, cuda or cpu")
    parser.add_argument("--total-frames", type=int, default=Options.total_frames, help="rounded up to whole batches")
    parser.add_argument("--seed", type=int, default=Options.seed)
    parser.add_argument("--out", type=Path, default=Options.out, metavar="DIR", help="for the learning curve")
    options = Options(**vars(parser.parse_args(argv)))
    if options.total_frames < 1 or options.out.is_file():
        parser.error("expected --total-frames of at least 1, and a folder for --out")

    torch.manual_seed(options.seed)
    env = build_env(options, options.seed)
    print(f"device: {env.device}")
    policy, critic = build_networks(env, options.hidden)
    before = evaluate(policy, options)
    plot(train(env, policy, critic, options), options.out / "learning_curve.png")
    print(f"untrained return: {before:.2f}")
    print(f"eval return: {evaluate(policy, options):.2f}")


if __name__ == "__main__":
    main()
