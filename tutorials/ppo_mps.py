"""PPO on a Gymnasium env, unchanged on Apple MPS, CUDA and the CPU. The env stays on the host."""

import argparse
import math
import os
import sys
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, Literal

import gymnasium
import torch
from gymnasium.spaces import Box, Discrete, flatten_space
from gymnasium.wrappers import TransformAction
from matplotlib.figure import Figure
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl.checkpoint import GlobalRNGState, StopOnSignal
from torchrl.envs import RewardSum
from torchrl.modules import MLP, IndependentNormal, ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE
from tqdm import tqdm

import torchrl_devicekit as dk

ENV = "InvertedDoublePendulum-v5"
FORMAT: dict[str, Any] = {"kind": "ppo_mps", "version": 3}


@dataclass
class Options:
    device: str = "auto"
    total_frames: int = 50_000
    seed: int = 0
    out: Path = Path("runs/ppo")
    workers: int = 0
    backend: Literal["local", "ray"] = "local"
    resume: Path | None = None
    env: str = ENV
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


def build_env(options: Options, seed: int) -> dk.DeviceEnv:
    """Observations are normalised on the host at full precision, and arrive on the device as float32."""
    task = gymnasium.make(options.env)
    if len(task.observation_space.shape or ()) != 1 or not isinstance(space := task.action_space, (Box, Discrete)):
        raise dk.DeviceKitError(f"{options.env} has other spaces; expected a vector, and Box or Discrete actions.")
    if isinstance(space, Box):  # The policy gives a vector.
        task = TransformAction(task, lambda x: x.reshape(space.shape).clip(space.low, space.high), flatten_space(space))
    settings: dict[str, Any] = {"normalize_obs": True, "categorical_action_encoding": True, "seed": seed}
    return dk.make_env(task, device=options.device, transforms=[RewardSum()], **settings)


def build_networks(env: dk.DeviceEnv, hidden: tuple[int, ...]) -> tuple[nn.Module, nn.Module]:
    """The policy and the critic, on the env's device."""
    inputs, (space,) = env.observation_spec["observation"].shape[-1], env.get_attr("action_space")
    mlp = partial(MLP, inputs, num_cells=hidden, activation_class=nn.Tanh, device=env.device)
    if isinstance(space, Discrete):
        head, keys, distribution, settings = mlp(int(space.n)), ["logits"], torch.distributions.Categorical, {}
    else:
        head, keys = nn.Sequential(mlp(2 * space.shape[0]), NormalParamExtractor()), ["loc", "scale"]
        bounds = env.action_spec.space.low, env.action_spec.space.high  # As numbers, they cost a GPU no wait.
        low, high = (each.max().item() if each.min() == each.max() else each for each in bounds)
        distribution = TanhNormal if space.is_bounded() else IndependentNormal
        settings = {"low": low, "high": high} if space.is_bounded() else {}
    body = TensorDictModule(head, in_keys=["observation"], out_keys=keys)
    actor = partial(ProbabilisticActor, distribution_class=distribution, distribution_kwargs=settings)
    return actor(body, keys, spec=env.action_spec, return_log_prob=True), ValueOperator(mlp(1), ["observation"])


def train(options: Options) -> float:
    """Train, save the checkpoint and the learning curve, and return the evaluation's result."""
    saved = dk.checkpoint.load(options.resume, **FORMAT) if options.resume else {}
    if saved and (task := saved.get("task", ENV)) != options.env:
        raise dk.DeviceKitError(f"{options.resume} is a run on {task}, expected {options.env}. Pass --env {task}.")
    frames, curve = saved.get("frames", 0), saved.get("curve", [])
    scale = saved.get("reward_scale", 1.0) if saved else options.reward_scale  # A critic keeps what it has learnt.
    torch.manual_seed(seed := options.seed + frames)  # If a resumed run starts new episodes, they repeat no old ones.

    env = build_env(options, seed)
    print(f"device: {(device := env.device)}")
    policy, critic = build_networks(env, options.hidden)
    advantage = GAE(gamma=options.gamma, lmbda=options.lmbda, value_network=critic, average_gae=True, device=device)
    loss = ClipPPOLoss(
        policy,
        critic,
        clip_epsilon=options.clip_epsilon,
        entropy_bonus=options.entropy_coeff > 0,
        entropy_coeff=options.entropy_coeff,
        functional=False,  # PPO has no target networks, so the loss need not swap parameters in and out.
        log_explained_variance=False,
    ).to(device)
    fused = device.type != "mps" or "virtual" not in torch.backends.mps.get_name().lower()  # A virtual Mac has none.
    optimizer = torch.optim.Adam([*policy.parameters(), *critic.parameters()], options.lr, fused=fused)
    update = dk.Update(loss, optimizer, max_grad_norm=options.max_grad_norm)
    source = partial(build_env, options, seed) if options.workers else env  # Each worker builds an env of its own.
    where: dict[str, Any] = {"workers": options.workers, "backend": options.backend}
    collector = dk.make_collector(source, policy, frames_per_batch=options.frames_per_batch, resumable=True, **where)

    parts = {"policy": policy, "critic": critic, "optimizer": optimizer, "env": collector.env}
    running = {"collector": collector, "generators": GlobalRNGState()}
    path, run = options.out / "checkpoint.pt", {"task": options.env, "reward_scale": scale, "workers": options.workers}
    stop = StopOnSignal()
    try:
        if options.resume:  # Another number of workers starts new episodes, and so does a file of version 1.
            same = saved.get("workers") == options.workers
            dk.checkpoint.load(options.resume, into=parts | running if same else parts, **FORMAT)
            optimizer.param_groups[0]["fused"] = fused and optimizer.param_groups[0]["fused"]
            print(f"resumed at frame {frames}")
        if path.exists() and not (options.resume and path.samefile(options.resume)):
            free = next(name for number in count(1) if not (name := Path(f"{path}.{number}")).exists())
            print(f"the checkpoint that was there is now {path.rename(free)}")
        batches = iter(collector)
        with stop, tqdm(total=options.total_frames, initial=frames, unit="frame") as progress:
            while True:
                collector.env.get_attr("action_space")  # Raises if workers have died, so the last checkpoint stays.
                dk.checkpoint.save(path, parts | running | run | {"frames": frames, "curve": curve}, **FORMAT)
                if frames >= options.total_frames or stop.requested:
                    break
                batch = next(batches)
                batch["next", "reward"] = batch["next", "reward"] * scale
                with torch.no_grad():
                    steps = advantage(batch).reshape(-1)
                steps = steps.select("observation", "action", "action_log_prob", "advantage", "value_target")
                decay = math.cos(math.pi / 2 * frames / options.total_frames) ** 2  # Or a late update may undo the run.
                optimizer.param_groups[0]["lr"] = options.lr * decay
                for _ in range(options.epochs):
                    for minibatch in steps[torch.randperm(len(steps), device=device)].split(options.sub_batch_size):
                        update(minibatch)
                frames += len(steps)
                if len(returns := batch["next", "episode_reward"][batch["next", "done"]]):
                    curve.append((frames, returns.mean().item()))
                    progress.set_postfix_str(f"return {curve[-1][1]:.0f}", refresh=False)
                progress.update(len(steps))
    except dk.DeviceKitError:
        if not (stop.requested and options.workers):  # A SIGTERM to a whole job ends its workers too.
            raise
    finally:
        collector.shutdown()
        env.close()
    if stop.requested:
        print(f"stopped at frame {dk.checkpoint.load(path, **FORMAT)['frames']}; go on with --resume")
    figure = Figure(layout="constrained")
    axes = figure.add_subplot(title=f"PPO on {options.env}", xlabel="frames", ylabel="return")
    axes.plot(*zip(*curve, strict=True), marker=".")
    figure.savefig(options.out / "learning_curve.png")
    env = build_env(options, seed)
    settings = {"statistics": parts["env"], "max_steps": env.get_attr("spec")[0].max_episode_steps or 1000}
    episodes = dk.evaluate(env, policy, options.eval_episodes, options.seed + 1_000_000, **settings)
    env.close()
    return episodes["return"].mean().item()


def parse(argv: list[str] | None) -> Options:
    parser = argparse.ArgumentParser(description=__doc__, argument_default=argparse.SUPPRESS)
    parser.add_argument("--env", help="a Gymnasium env with vector observations, and Box or Discrete actions")
    parser.add_argument("--device", help="auto (the default), mps, cuda or cpu")
    parser.add_argument("--total-frames", type=int, help="with those of a resumed run")
    parser.add_argument("--seed", type=int)
    parser.add_argument("--out", type=Path, metavar="DIR", help="for the checkpoint and the curve")
    parser.add_argument("--workers", type=int, help="processes that collect; 0 for none")
    parser.add_argument("--backend", choices=["local", "ray"], help="what runs the workers")
    parser.add_argument("--resume", nargs="?", const=True, type=Path, metavar="PATH", help="default: the one in --out")
    options = Options(**vars(parser.parse_args(argv)))
    if options.total_frames < 1 or options.out.is_file():
        parser.error("expected --total-frames of at least 1, and a folder for --out")
    if options.resume is True:
        options.resume = options.out if (options.out / "checkpoint.pt").exists() else None
        if not options.resume:
            print(f"{options.out} has no checkpoint, so the run starts at frame 0", file=sys.stderr)
    if options.resume and options.resume.is_dir():
        options.resume /= "checkpoint.pt"
    return options


def main(argv: list[str] | None = None) -> None:
    if not (os.environ.get("OMP_NUM_THREADS") or os.environ.get("MKL_NUM_THREADS")):
        torch.set_num_threads(1)  # Small networks gain little from more, and lose much when a core is busy.
    try:
        print(f"eval return: {train(parse(argv)):.1f}")
    except (dk.DeviceKitError, gymnasium.error.Error) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
