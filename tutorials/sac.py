"""SAC on HalfCheetah, unchanged on Apple MPS, CUDA and the CPU: the recipe for off-policy work.

The statistics of the observations keep changing while old steps stay in the replay buffer. So the buffer holds raw
observations, and each sample is normalised by the statistics of that moment. The sizes are Stable-Baselines3's.
"""

import argparse
import os
import sys
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch
from matplotlib.figure import Figure
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl.checkpoint import GlobalRNGState, StopOnSignal
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.envs import RewardSum
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import SACLoss, SoftUpdate
from tqdm import tqdm

import torchrl_devicekit as dk

FORMAT: dict[str, Any] = {"kind": "sac", "version": 2}
#: The buffer holds only what the loss needs.
STORED = ["observation", "action", *(("next", key) for key in ("observation", "reward", "done", "terminated"))]


@dataclass
class Options:
    device: str = "auto"
    total_frames: int = 100_000
    seed: int = 0
    out: Path = Path("runs/sac")
    resume: Path | None = None
    env: str = "HalfCheetah-v5"
    checkpoint_every: int = 5000
    hidden: tuple[int, ...] = (256, 256)
    lr: float = 3e-4
    buffer_size: int = 1_000_000
    random_frames: int = 100
    batch_size: int = 256
    gamma: float = 0.99
    tau: float = 0.005
    eval_episodes: int = 10


def build_rescaled_env(options: Options, normalizer: dk.NormalizeObservation, seed: int) -> dk.DeviceEnv:
    """An env whose actions run from -1 to 1, the range that SAC's target entropy is meant for."""
    task: Any = gymnasium.make(options.env)
    seen, actions = task.observation_space, task.action_space
    are_vectors = all(isinstance(space, gymnasium.spaces.Box) and len(space.shape) == 1 for space in (seen, actions))
    if not (are_vectors and actions.is_bounded() and actions.dtype.kind == "f"):
        raise dk.DeviceKitError(
            f"{options.env} has the observations {seen} and the actions {actions}, expected two vectors, the actions "
            "floats with bounds. Name another env with --env."
        )
    task = gymnasium.wrappers.RescaleAction(task, -np.ones_like(actions.low), np.ones_like(actions.low))
    return dk.make_env(task, device=options.device, transforms=[normalizer, RewardSum()], seed=seed)


def build_loss(env: dk.DeviceEnv, options: Options) -> tuple[nn.Module, SACLoss]:
    """The policy, and the loss, which holds the two critics, their targets and the temperature."""
    inputs, actions = env.observation_spec["normalized"].shape[-1], env.action_spec.shape[-1]
    relu = {"activation_class": nn.ReLU, "activation_kwargs": {"inplace": True}}
    mlp = partial(MLP, num_cells=options.hidden, device=env.device, **relu)
    head = nn.Sequential(mlp(inputs, 2 * actions), NormalParamExtractor())
    body = TensorDictModule(head, in_keys=["normalized"], out_keys=["loc", "scale"])
    policy = ProbabilisticActor(body, ["loc", "scale"], spec=env.action_spec, distribution_class=TanhNormal)
    critic = ValueOperator(mlp(inputs + actions, 1), in_keys=["normalized", "action"])  # The loss makes two of it.
    # vmap runs both critics in one kernel, which pays on an accelerator. A CPU is faster with one after the other.
    loss = SACLoss(policy, critic, loss_function="l2", deactivate_vmap=env.device.type == "cpu")
    loss.make_value_estimator(gamma=options.gamma, device=env.device)
    return policy, loss


def train(options: Options) -> float:
    """Train, save the checkpoint and the learning curve, and return the evaluation's result."""
    saved = dk.checkpoint.load(options.resume, **FORMAT) if options.resume else {}
    if (task := saved.get("task", options.env)) != options.env:
        raise dk.DeviceKitError(f"{options.resume} is a run on {task}, expected {options.env}. Pass --env {task}.")
    frames, curve = saved.get("frames", 0), saved.get("curve", [])
    del saved  # It holds a copy of the buffer.
    torch.manual_seed(options.seed + frames)

    # The networks read "normalized", and "observation" stays raw. A clone shares the statistics of its original, and
    # a frozen one does not add to them.
    normalizer = dk.NormalizeObservation(["observation"], ["normalized"], clip=10)
    env = build_rescaled_env(options, normalizer, options.seed + frames)
    normalize = normalizer.clone().eval()
    print(f"device: {env.device}")

    policy, loss = build_loss(env, options)
    # A virtual Mac has no fused optimisers.
    fused = env.device.type != "mps" or "virtual" not in torch.backends.mps.get_name().lower()
    optimizer = torch.optim.Adam(loss.parameters(), options.lr, fused=fused)
    update = dk.Update(loss, optimizer)  # Each of SAC's three losses reaches only its own parameters.
    targets = SoftUpdate(loss, tau=options.tau)
    # With compilable=True a buffer does without the shared counters that other processes would need.
    storage = LazyTensorStorage(options.buffer_size, device=env.device, compilable=True)
    buffer = ReplayBuffer(storage=storage, batch_size=options.batch_size, compilable=True)
    collector = dk.make_collector(
        env, policy, frames_per_batch=1, init_random_frames=options.random_frames, resumable=True
    )

    parts = {"policy": policy, "loss": loss, "optimizer": optimizer, "buffer": buffer, "collector": collector}
    parts["generators"] = GlobalRNGState()
    path = options.out / "checkpoint.pt"

    def save() -> None:
        dk.checkpoint.save(path, parts | {"task": options.env, "frames": frames, "curve": curve}, **FORMAT)

    if options.resume:
        dk.checkpoint.load(options.resume, into=parts, **FORMAT)
        optimizer.param_groups[0]["fused"] &= fused  # The saved option may be another machine's.
        print(f"resumed at frame {frames}")
    if path.exists() and not (options.resume and path.samefile(options.resume)):
        free = next(name for number in count(1) if not (name := Path(f"{path}.{number}")).exists())
        print(f"the checkpoint that was there is now {path.rename(free)}")
    steps = iter(collector)
    with StopOnSignal() as stop, tqdm(total=options.total_frames, initial=frames, unit="frame") as progress:
        save()
        while frames < options.total_frames and not stop.requested:
            step = next(steps)
            buffer.extend(step.select(*STORED))
            frames += 1
            if frames > options.random_frames:
                update(normalize(buffer.sample()))
                targets.step()
            if step["next", "done"].item():
                curve.append((frames, step["next", "episode_reward"].item()))
                progress.set_postfix_str(f"return {curve[-1][1]:.0f}", refresh=False)
            progress.update()
            if frames % options.checkpoint_every == 0:
                save()
        if frames % options.checkpoint_every:
            save()
    collector.shutdown()
    if stop.requested:
        print(f"stopped at frame {frames}; go on with --resume")

    figure = Figure(layout="constrained")
    axes = figure.add_subplot(title=f"SAC on {options.env}", xlabel="frames", ylabel="return")
    axes.plot(*zip(*curve, strict=True), marker=".")
    figure.savefig(options.out / "learning_curve.png")
    evaluation = build_rescaled_env(options, normalizer.clone(), options.seed)
    limit = evaluation.get_attr("spec")[0].max_episode_steps or 1000
    episodes = dk.evaluate(evaluation, policy, options.eval_episodes, options.seed + 1_000_000, max_steps=limit)
    evaluation.close()
    return episodes["return"].mean().item()


def main(argv: list[str] | None = None) -> None:
    if not (os.environ.get("OMP_NUM_THREADS") or os.environ.get("MKL_NUM_THREADS")):
        torch.set_num_threads(1)  # Small networks gain little from more, and lose much when a core is busy.
    parser = argparse.ArgumentParser(description=__doc__, argument_default=argparse.SUPPRESS)
    parser.add_argument("--env", help="a Gymnasium env with vector observations and bounded float actions")
    parser.add_argument("--device", help="auto (the default), mps, cuda or cpu")
    parser.add_argument("--total-frames", type=int, help="with those of a resumed run")
    parser.add_argument("--checkpoint-every", type=int, metavar="FRAMES")
    parser.add_argument("--seed", type=int)
    parser.add_argument("--out", type=Path, metavar="DIR", help="for the checkpoint and the curve")
    parser.add_argument("--resume", nargs="?", const=True, type=Path, metavar="PATH", help="default: the one in --out")
    options = Options(**vars(parser.parse_args(argv)))
    if min(options.total_frames, options.checkpoint_every) < 1 or options.out.is_file():
        parser.error("expected --total-frames and --checkpoint-every of at least 1, and a folder for --out")
    if options.resume is True:
        options.resume = options.out if (options.out / "checkpoint.pt").exists() else None
        if not options.resume:
            print(f"{options.out} has no checkpoint, so the run starts at frame 0", file=sys.stderr)
    if options.resume and options.resume.is_dir():
        options.resume /= "checkpoint.pt"
    try:
        print(f"eval return: {train(options):.1f}")
    except (dk.DeviceKitError, gymnasium.error.Error) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
