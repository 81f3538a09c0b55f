"""PPO on InvertedDoublePendulum, unchanged on Apple MPS, CUDA and the CPU.

MuJoCo simulates on the host in float64, and the networks learn on the accelerator in float32. `make_env` and
`make_collector` stand between the two; the rest is plain TorchRL.
"""

from __future__ import annotations

import argparse
import math
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from matplotlib.figure import Figure
from tensordict import NestedKey, TensorDict, TensorDictBase
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.optim import Adam
from torchrl.envs import EnvBase, ExplorationType, RewardSum, set_exploration_type
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE
from tqdm import tqdm

import torchrl_devicekit as dk
from torchrl_devicekit import checkpoint

ENV = "InvertedDoublePendulum-v5"
CHECKPOINT = "checkpoint.pt"
FORMAT: dict[str, Any] = {"kind": "ppo_mps", "version": 2}

#: Takes a minibatch, and returns the loss's gradient for each parameter.
Gradients = Callable[[TensorDictBase], list[torch.Tensor]]


@dataclass
class Options:
    device: str = "auto"
    total_frames: int = 50_000
    seed: int = 0
    out: Path = Path("runs/ppo")
    workers: int = 0
    backend: Literal["local", "ray"] = "local"
    resume: Path | None = None

    hidden: tuple[int, ...] = (256, 256, 256)
    lr: float = 3e-4
    frames_per_batch: int = 1000
    sub_batch_size: int = 64
    epochs: int = 10
    clip_epsilon: float = 0.2
    gamma: float = 0.99
    reward_scale: float = 0.01  # Unscaled, values grow to 900, which the critic cannot reach in a short run.
    lmbda: float = 0.95
    entropy_coeff: float = 0.0
    max_grad_norm: float = 1.0
    eval_episodes: int = 10
    compile: bool = False
    trace: bool = False


def build_env(device: str, seed: int) -> EnvBase:
    # Observations are normalised on the host at full precision, and arrive on the device as float32.
    return dk.make_env(ENV, device=device, normalize_obs=True, transforms=[RewardSum()], seed=seed)


def build_networks(env: EnvBase, hidden: tuple[int, ...]) -> tuple[nn.Module, nn.Module]:
    """The policy and the critic, on the env's device."""
    inputs, actions = env.observation_spec["observation"].shape[-1], env.action_spec.shape[-1]
    mlp = partial(MLP, in_features=inputs, num_cells=hidden, activation_class=nn.Tanh, device=env.device)
    bounds = env.action_spec.space
    head = nn.Sequential(mlp(out_features=2 * actions), NormalParamExtractor())
    policy = ProbabilisticActor(
        TensorDictModule(head, in_keys=["observation"], out_keys=["loc", "scale"]),
        in_keys=["loc", "scale"],
        spec=env.action_spec,
        distribution_class=TanhNormal,
        distribution_kwargs={"low": bounds.low.item(), "high": bounds.high.item()},  # A trace needs them as floats.
        return_log_prob=True,
    )
    return policy, ValueOperator(mlp(out_features=1), in_keys=["observation"])


def train(options: Options) -> float:
    """Train, save the checkpoint and the learning curve, and return the evaluation's result."""
    saved = checkpoint.load(options.resume, **FORMAT) if options.resume else {}
    frames, curve = saved.get("frames", 0), saved.get("curve", [])
    if saved:  # The critic keeps the scale that it has learnt. Version 1 had none.
        options = replace(options, reward_scale=saved.get("reward_scale", 1.0))
    seed = options.seed + frames  # If a resumed run starts new episodes, they are not the first run's.
    torch.manual_seed(seed)

    env = build_env(options.device, seed)
    print(f"device: {env.device}")
    policy, critic = build_networks(env, options.hidden)
    advantage = GAE(gamma=options.gamma, lmbda=options.lmbda, value_network=critic, average_gae=True, device=env.device)
    loss = ClipPPOLoss(
        policy,
        critic,
        clip_epsilon=options.clip_epsilon,
        entropy_bonus=options.entropy_coeff > 0,  # TanhNormal's entropy has no closed form, and must be sampled.
        entropy_coeff=options.entropy_coeff,
        functional=False,  # PPO has no target networks, so the loss need not swap parameters in and out.
        log_explained_variance=False,
    ).to(env.device)
    if options.compile:
        loss.compile()
    # A checkpoint holds the optimiser's state by position, so this order is part of its format.
    parameters = [*policy.parameters(), *critic.parameters()]
    optimizer = Adam(parameters, options.lr, fused=True)
    gradients: Gradients = partial(compute_gradients, loss, parameters, options.max_grad_norm)
    if options.trace:
        gradients = trace(gradients)

    # Each worker builds the host side of an env of its own, so with workers the collector takes the function.
    source = partial(build_env, options.device, seed) if options.workers else env
    collector = dk.make_collector(
        source,
        policy,
        frames_per_batch=options.frames_per_batch,
        workers=options.workers,
        backend=options.backend,
        resumable=True,
    )
    # The env's state is the normaliser's statistics, over all workers.
    parts = {"policy": policy, "critic": critic, "optimizer": optimizer, "env": collector.env}
    # The collector's state holds the running episodes. Version 1 of the checkpoint lacks these two parts.
    all_parts = {**parts, "collector": collector, "generators": Generators(env.device)}
    try:
        if options.resume:
            if saved.get("workers", options.workers) != options.workers:
                saved["collector"].pop("episodes", None)  # Other workers cannot take them over, and start new ones.
            restore(parts if saved["format_version"] == 1 else all_parts, saved, options.resume)
            print(f"resumed at frame {frames}")
        set_aside(options.out / CHECKPOINT, unless=options.resume)
        save(all_parts, frames, curve, options)
        batches = iter(collector)
        with tqdm(total=max(options.total_frames, frames), initial=frames, unit="frame") as progress:
            while frames < options.total_frames:
                batch = next(batches)
                # A cosine decay: at a constant rate, one late update can undo the whole run.
                optimizer.param_groups[0]["lr"] = (
                    options.lr * math.cos(math.pi / 2 * frames / options.total_frames) ** 2
                )
                update(batch, advantage, gradients, optimizer, options)
                frames += batch.numel()
                returns = batch["next", "episode_reward"][batch["next", "done"]]
                if len(returns):
                    curve.append((frames, returns.mean().item()))
                    progress.set_postfix_str(f"return {curve[-1][1]:.0f}", refresh=False)
                progress.update(batch.numel())
                save(all_parts, frames, curve, options)
        statistics = collector.env.state_dict()
    finally:
        collector.shutdown()
        env.close()
    plot(curve, options.out / "learning_curve.png")
    return evaluate(policy, statistics, options)


def update(batch: TensorDictBase, advantage: GAE, gradients: Gradients, optimizer: Adam, options: Options) -> None:
    """Several epochs of PPO over one batch, all on the device."""
    batch["next", "reward"] = batch["next", "reward"] * options.reward_scale
    with torch.no_grad():
        steps = advantage(batch).select("observation", "action", "action_log_prob", "advantage", "value_target")
    steps, parameters = steps.reshape(-1), optimizer.param_groups[0]["params"]
    for _ in range(options.epochs):
        for minibatch in steps[torch.randperm(len(steps), device=steps.device)].split(options.sub_batch_size):
            for parameter, gradient in zip(parameters, gradients(minibatch), strict=True):
                parameter.grad = gradient
            optimizer.step()


def compute_gradients(
    loss: nn.Module, parameters: list[nn.Parameter], max_norm: float, minibatch: TensorDictBase
) -> list[torch.Tensor]:
    """The gradients of PPO's loss, clipped as ``clip_grad_norm_`` would clip them."""
    terms = loss(minibatch)
    total = terms["loss_objective"] + terms["loss_critic"] + terms.get("loss_entropy", 0)
    gradients = torch.autograd.grad(total, parameters)
    scale = (max_norm / (nn.utils.get_total_norm(gradients) + 1e-6)).clamp(max=1)
    return [gradient.contiguous() * scale for gradient in gradients]  # Fused Adam needs the parameters' own layout.


def trace(function: Gradients) -> Gradients:
    """Record the operators that ``function`` runs, once for each size of minibatch, and from then on run only those.

    The record reads the parameters and buffers as they are at each call. Python numbers and branches stay as recorded.
    """
    graphs: dict[torch.Size, torch.fx.GraphModule] = {}
    keys: list[NestedKey] = []  # The graphs' inputs, in their order.

    def record(example: TensorDictBase) -> torch.fx.GraphModule:
        def call(*tensors: torch.Tensor) -> list[torch.Tensor]:
            return function(TensorDict(dict(zip(keys, tensors, strict=True)), example.shape))

        keys[:] = keys or example.keys(True, True)
        generators = Generators(example.device)
        before = generators.state_dict()
        graph = make_fx(call)(*map(example.get, keys))
        generators.load_state_dict(before)  # Or a resumed run, which records again, would draw other numbers.
        for node in graph.graph.nodes:
            name = str(node.target).removeprefix("aten.").partition(".")[0]
            if name in ("detach", "alias"):  # They do nothing where no gradient is recorded.
                node.replace_all_uses_with(node.args[0])
            elif name in ("t", "view", "mm", "addmm", "sum", "add", "mul") and isinstance(node.args[0], torch.fx.Node):
                node.op, node.target = "call_method", name  # x.t() costs less to call than torch.ops.aten.t(x).
        graph.graph.eliminate_dead_code()
        graph.recompile()
        return graph

    def run(minibatch: TensorDictBase) -> list[torch.Tensor]:
        if minibatch.shape not in graphs:
            graphs[minibatch.shape] = record(minibatch)
        with torch.no_grad():
            return graphs[minibatch.shape](*map(minibatch.get, keys))

    return run


def evaluate(policy: nn.Module, statistics: Mapping[str, Any], options: Options) -> float:
    """The mean return of episodes without exploration."""
    env = build_env(options.device, options.seed + 1_000_000)
    env.load_state_dict(statistics)
    env.eval()  # Freezes the normaliser.
    with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC):
        returns = [env.rollout(1000, policy)["next", "reward"].sum().item() for _ in range(options.eval_episodes)]
    env.close()
    return sum(returns) / len(returns)


@dataclass
class Generators:
    """torch's global generators, of the host and of ``device``, as a part of a checkpoint."""

    device: torch.device

    def state_dict(self) -> dict[str, torch.Tensor]:
        state = {"cpu": torch.get_rng_state()}
        if self.device.type != "cpu":
            state[self.device.type] = torch.get_device_module(self.device).get_rng_state(self.device)
        return state

    def load_state_dict(self, state: dict[str, torch.Tensor]) -> None:
        torch.set_rng_state(state["cpu"])
        if self.device.type != "cpu" and self.device.type in state:
            torch.get_device_module(self.device).set_rng_state(state[self.device.type], self.device)


def save(parts: dict[str, Any], frames: int, curve: list[tuple[int, float]], options: Options) -> None:
    states = {name: part.state_dict() for name, part in parts.items()}
    progress = {"frames": frames, "curve": curve, "reward_scale": options.reward_scale, "workers": options.workers}
    checkpoint.save(options.out / CHECKPOINT, {**states, **progress}, **FORMAT)


def restore(parts: dict[str, Any], saved: dict[str, Any], path: Path) -> None:
    # The file's tensors are on the host, and each load_state_dict copies them to where its owner is.
    for name, part in parts.items():
        try:
            part.load_state_dict(saved[name])
        except (KeyError, RuntimeError, ValueError) as error:
            raise dk.DeviceKitError(f"The {name} of the checkpoint {path} does not fit this script: {error}") from error


def set_aside(path: Path, unless: Path | None) -> None:
    """Keep another run's checkpoint under a numbered name."""
    if path.exists() and not (unless and path.samefile(unless)):
        names = (path.with_name(f"{path.name}.{number}") for number in range(1, sys.maxsize))
        print(f"the checkpoint that was there is now {path.rename(next(n for n in names if not n.exists()))}")


def plot(curve: list[tuple[int, float]], path: Path) -> None:
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot([frames for frames, _ in curve], [value for _, value in curve], marker=".")
    axes.set(title=f"PPO on {ENV}", xlabel="frames", ylabel="mean return of training episodes")
    figure.savefig(path, dpi=120)


def parse(argv: list[str] | None) -> Options:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default=Options.device, help="auto (the default), mps, cuda or cpu")
    parser.add_argument("--total-frames", type=int, default=Options.total_frames, help="with those of a resumed run")
    parser.add_argument("--seed", type=int, default=Options.seed)
    parser.add_argument("--out", type=Path, default=Options.out, metavar="DIR", help="for the checkpoint and the curve")
    parser.add_argument("--workers", type=int, default=Options.workers, help="processes that collect; 0 for none")
    parser.add_argument("--backend", choices=["local", "ray"], default=Options.backend, help="what runs the workers")
    parser.add_argument("--resume", nargs="?", const=True, type=Path, metavar="PATH", help="default: the one in --out")
    faster = parser.add_mutually_exclusive_group()
    faster.add_argument("--trace", action="store_true", help="run the update as a recorded graph, which is faster")
    faster.add_argument("--compile", action="store_true", help="torch.compile the loss; pays in long runs")
    arguments = parser.parse_args(argv)
    if arguments.total_frames < 1:
        parser.error(f"--total-frames is {arguments.total_frames}, expected at least 1")
    if arguments.out.is_file():
        parser.error(f"--out {arguments.out} is a file, expected a folder")
    if arguments.resume is True:
        arguments.resume = arguments.out
        if not (arguments.out / CHECKPOINT).exists():  # The run was killed before its first checkpoint.
            print(f"{arguments.out} has no checkpoint, so the run starts at frame 0", file=sys.stderr)
            arguments.resume = None
    if arguments.resume and arguments.resume.is_dir():
        arguments.resume /= CHECKPOINT
    return Options(**vars(arguments))


def main(argv: list[str] | None = None) -> None:
    if not (os.environ.get("OMP_NUM_THREADS") or os.environ.get("MKL_NUM_THREADS")):
        torch.set_num_threads(1)  # Small networks gain little from more, and lose much when a core is busy.
    try:
        print(f"eval return: {train(parse(argv)):.1f}")
    except dk.DeviceKitError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
