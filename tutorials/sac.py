"""SAC on HalfCheetah, unchanged on Apple MPS, CUDA and the CPU: the recipe for off-policy work.

The statistics of the observations keep changing while old steps stay in the replay buffer. So the buffer holds raw
observations, and each sample is normalised by the statistics of that moment. The sizes are Stable-Baselines3's.
"""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeGuard

import gymnasium
import numpy as np
import torch
from matplotlib.figure import Figure
from tensordict import NestedKey, TensorDict, TensorDictBase
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.envs import EnvBase, ExplorationType, RewardSum, set_exploration_type
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import SACLoss, SoftUpdate
from tqdm import tqdm

import torchrl_devicekit as dk
from torchrl_devicekit import checkpoint

CHECKPOINT = "checkpoint.pt"
FORMAT: dict[str, Any] = {"kind": "sac", "version": 1}
#: The buffer holds only what the loss needs.
STORED = ["observation", "action", *(("next", key) for key in ("observation", "reward", "done", "terminated"))]

#: Takes a minibatch, and returns the loss's gradient for each parameter.
Gradients = Callable[[TensorDictBase], list[torch.Tensor]]


@dataclass
class Options:
    device: str = "auto"
    total_frames: int = 100_000
    seed: int = 0
    out: Path = Path("runs/sac")
    resume: Path | None = None
    env: str = "HalfCheetah-v5"
    checkpoint_every: int = 5000
    trace: bool = False

    hidden: tuple[int, ...] = (256, 256)
    lr: float = 3e-4
    buffer_size: int = 1_000_000
    random_frames: int = 100
    batch_size: int = 256
    gamma: float = 0.99
    tau: float = 0.005
    eval_episodes: int = 10


def build_env(options: Options, normalizer: dk.NormalizeObservation, seed: int) -> EnvBase:
    """An env whose actions run from -1 to 1, the range that SAC's target entropy is meant for."""
    task = gymnasium.make(options.env)
    observations, actions = task.observation_space, task.action_space
    if not (is_vector(observations) and is_vector(actions) and actions.is_bounded() and actions.low.dtype.kind == "f"):
        raise dk.DeviceKitError(
            f"{options.env} has the observations {observations} and the actions {actions}, expected two vectors, "
            "the actions floats with bounds. Name another env with --env."
        )
    ones = np.ones_like(actions.low)
    task = gymnasium.wrappers.RescaleAction(task, -ones, ones)
    return dk.make_env(task, device=options.device, transforms=[normalizer, RewardSum()], seed=seed)


def is_vector(space: gymnasium.Space) -> TypeGuard[gymnasium.spaces.Box]:
    return isinstance(space, gymnasium.spaces.Box) and len(space.shape) == 1


def build_loss(env: EnvBase, options: Options) -> tuple[nn.Module, SACLoss]:
    """The policy, and the loss, which holds the two critics, their targets and the temperature."""
    inputs, actions = env.observation_spec["normalized"].shape[-1], env.action_spec.shape[-1]
    relu = {"activation_class": nn.ReLU, "activation_kwargs": {"inplace": True}}
    mlp = partial(MLP, num_cells=options.hidden, device=env.device, **relu)
    head = nn.Sequential(mlp(inputs, 2 * actions), NormalParamExtractor())
    policy = ProbabilisticActor(
        TensorDictModule(head, in_keys=["normalized"], out_keys=["loc", "scale"]),
        in_keys=["loc", "scale"],
        spec=env.action_spec,
        distribution_class=TanhNormal,
    )
    critic = ValueOperator(mlp(inputs + actions, 1), in_keys=["normalized", "action"])  # The loss makes two of it.
    # vmap runs both critics in one kernel, which pays on an accelerator. A CPU is faster with one after the other.
    loss = SACLoss(policy, critic, loss_function="l2", deactivate_vmap=env.device.type == "cpu")
    loss.make_value_estimator(gamma=options.gamma, device=env.device)
    return policy, loss


class Buffer(ReplayBuffer):
    """A replay buffer that saves only the rows in use. The stock one saves its whole storage."""

    def __init__(self, size: int, device: torch.device) -> None:
        # With compilable=True a buffer does without the shared counters that other processes would need.
        super().__init__(storage=LazyTensorStorage(size, device=device, compilable=True), compilable=True)

    def state_dict(self) -> dict[str, Any]:
        rows = self[:].clone().to_dict() if len(self) else {}  # A slice that is not cloned is saved with its base.
        return {"rows": rows, "writer": self.writer.state_dict(), "sampler": self.sampler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.empty()
        if state["rows"]:
            self.extend(TensorDict.from_dict(state["rows"], auto_batch_size=True, batch_dims=1).to(self.storage.device))
        self.writer.load_state_dict(state["writer"])
        self.sampler.load_state_dict(state["sampler"])


def train(options: Options) -> float:
    """Train, save the checkpoint and the learning curve, and return the evaluation's result."""
    saved = checkpoint.load(options.resume, **FORMAT) if options.resume else {}
    if (task := saved.get("task", options.env)) != options.env:
        raise dk.DeviceKitError(f"{options.resume} is a run on {task}, expected {options.env}. Pass --env {task}.")
    frames, curve = saved.get("frames", 0), saved.get("curve", [])
    torch.manual_seed(options.seed + frames)

    # The networks read "normalized", and "observation" stays raw. A clone shares the statistics of its original, and
    # a frozen one does not add to them.
    normalizer = dk.NormalizeObservation(["observation"], ["normalized"], clip=10)
    env = build_env(options, normalizer, options.seed + frames)
    normalize = normalizer.clone().eval()
    print(f"device: {env.device}")

    policy, loss = build_loss(env, options)
    parameters = list(loss.parameters())
    optimizer = torch.optim.Adam(parameters, options.lr, fused=True)
    targets = SoftUpdate(loss, tau=options.tau)
    gradients: Gradients = partial(compute_gradients, loss, parameters)
    if options.trace:
        gradients = trace(gradients)
    buffer = Buffer(options.buffer_size, env.device)
    collector = dk.make_collector(
        env, policy, frames_per_batch=1, init_random_frames=options.random_frames, resumable=True
    )

    parts = {"policy": policy, "loss": loss, "optimizer": optimizer, "buffer": buffer, "collector": collector}
    parts["generators"] = Generators(env.device)  # Last, since loading another part may draw random numbers.
    try:
        if options.resume:
            restore(parts, saved, options.resume)
            print(f"resumed at frame {frames}")
        set_aside(options.out / CHECKPOINT, unless=options.resume)
        save(parts, frames, curve, options)
        steps = iter(collector)
        with tqdm(total=max(options.total_frames, frames), initial=frames, unit="frame") as progress:
            while frames < options.total_frames:
                step = next(steps)
                buffer.extend(step.select(*STORED))
                frames += 1
                if step["next", "done"].item():
                    curve.append((frames, step["next", "episode_reward"].item()))
                    progress.set_postfix_str(f"return {curve[-1][1]:.0f}", refresh=False)
                if frames > options.random_frames:
                    sample = normalize(buffer.sample(options.batch_size))
                    for parameter, gradient in zip(parameters, gradients(sample), strict=True):
                        parameter.grad = gradient
                    optimizer.step()
                    targets.step()
                progress.update()
                if frames % options.checkpoint_every == 0 or frames == options.total_frames:
                    save(parts, frames, curve, options)
    finally:
        collector.shutdown()
    plot(curve, options)
    return evaluate(policy, normalizer, options)


def compute_gradients(loss: nn.Module, parameters: list[nn.Parameter], sample: TensorDictBase) -> list[torch.Tensor]:
    """The gradients of SAC's three losses. Each reaches only its own parameters, so one pass serves all."""
    terms = loss(sample)
    gradients = torch.autograd.grad(terms["loss_actor"] + terms["loss_qvalue"] + terms["loss_alpha"], parameters)
    return [gradient.contiguous() for gradient in gradients]  # Fused Adam needs the parameters' own layout.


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


def evaluate(policy: nn.Module, normalizer: dk.NormalizeObservation, options: Options) -> float:
    """The mean return of episodes without exploration, of at most 1,000 steps each."""
    env = build_env(options, normalizer.clone().eval(), options.seed + 1_000_000)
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
    progress = {"task": options.env, "frames": frames, "curve": curve}
    checkpoint.save(options.out / CHECKPOINT, {**states, **progress}, **FORMAT)


def restore(parts: dict[str, Any], saved: dict[str, Any], path: Path) -> None:
    # The file's tensors are on the host, and each load_state_dict copies them to where its owner is.
    for name, part in parts.items():
        try:
            part.load_state_dict(saved.pop(name))
        except (KeyError, RuntimeError, ValueError) as error:
            raise dk.DeviceKitError(f"The {name} of the checkpoint {path} does not fit this script: {error}") from error


def set_aside(path: Path, unless: Path | None) -> None:
    """Keep another run's checkpoint under a numbered name."""
    if path.exists() and not (unless and path.samefile(unless)):
        names = (path.with_name(f"{path.name}.{number}") for number in range(1, sys.maxsize))
        print(f"the checkpoint that was there is now {path.rename(next(n for n in names if not n.exists()))}")


def plot(curve: list[tuple[int, float]], options: Options) -> None:
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot([frames for frames, _ in curve], [value for _, value in curve], marker=".")
    axes.set(title=f"SAC on {options.env}", xlabel="frames", ylabel="return of a training episode")
    figure.savefig(options.out / "learning_curve.png", dpi=120)


def parse(argv: list[str] | None) -> Options:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default=Options.device, help="auto (the default), mps, cuda or cpu")
    parser.add_argument("--total-frames", type=int, default=Options.total_frames, help="with those of a resumed run")
    parser.add_argument("--seed", type=int, default=Options.seed)
    parser.add_argument("--out", type=Path, default=Options.out, metavar="DIR", help="for the checkpoint and the curve")
    parser.add_argument("--resume", nargs="?", const=True, type=Path, metavar="PATH", help="default: the one in --out")
    parser.add_argument("--env", default=Options.env, help="a Gymnasium env with continuous actions")
    parser.add_argument("--checkpoint-every", type=int, default=Options.checkpoint_every, metavar="FRAMES")
    parser.add_argument("--trace", action="store_true", help="run the update as a recorded graph, which is faster")
    arguments = parser.parse_args(argv)
    for flag, value in (("--total-frames", arguments.total_frames), ("--checkpoint-every", arguments.checkpoint_every)):
        if value < 1:
            parser.error(f"{flag} is {value}, expected at least 1")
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
    except (dk.DeviceKitError, gymnasium.error.Error) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
