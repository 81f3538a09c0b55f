"""The PPO tutorial against Stable-Baselines3's PPO with the same sizes: collecting and learning together."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import gc
import io
import statistics
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from benchmarks import table
from tutorials import ppo_mps

#: Timed in each turn, after one batch that warms up.
BATCHES = 2
TARGET = 0.8


def measure(repeats: int, options: ppo_mps.Options | None = None) -> tuple[str, list[str], list[list[str]]]:
    """The title, header and rows of a table: the medians of ``repeats`` pairs of turns on the CPU."""
    options = options or ppo_mps.Options()
    pairs = []
    for turn in range(repeats):
        order = (tutorial, stable_baselines) if turn % 2 else (stable_baselines, tutorial)
        seconds = {contender: contender(dataclasses.replace(options, seed=turn)) for contender in order}
        pairs.append((seconds[tutorial], seconds[stable_baselines]))
    frames = BATCHES * options.frames_per_batch
    times = [f"{1e6 * statistics.median(column) / frames:.0f}" for column in zip(*pairs, strict=True)]
    ratios = [ours / theirs for ours, theirs in pairs]
    ratio = statistics.median(ratios)
    spread, verdict = f"{min(ratios):.2f} to {max(ratios):.2f}", "met" if ratio <= TARGET else "MISSED"
    return (
        f"A whole PPO run: µs of CPU time a frame, start-up aside, median of {repeats} paired turns",
        ["tutorial", "SB3", "ratio", "range", "target", "verdict"],
        [[*times, f"{ratio:.2f}", spread, f"<= {TARGET}", verdict]],
    )


def tutorial(options: ppo_mps.Options) -> float:
    """The CPU seconds of ``BATCHES`` batches of the tutorial itself, with its progress bar and its checkpoints."""
    save, saved_at = ppo_mps.save, []

    def save_and_note(*arguments: Any) -> None:
        save(*arguments)
        saved_at.append(time.process_time())

    gc.collect()
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(ppo_mps, "save", save_and_note),
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        frames = (1 + BATCHES) * options.frames_per_batch
        ppo_mps.train(
            dataclasses.replace(options, device="cpu", total_frames=frames, out=Path(folder), eval_episodes=1)
        )
    return saved_at[-1] - saved_at[-1 - BATCHES]


def stable_baselines(options: ppo_mps.Options) -> float:
    """The same for Stable-Baselines3, which saves nothing."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "You have specified a mini-batch size")  # The tutorial's last is short too.
        model = PPO(
            "MlpPolicy",
            VecNormalize(make_vec_env(ppo_mps.ENV), norm_reward=False),
            learning_rate=options.lr,
            n_steps=options.frames_per_batch,
            batch_size=options.sub_batch_size,
            n_epochs=options.epochs,
            gamma=options.gamma,
            gae_lambda=options.lmbda,
            clip_range=options.clip_epsilon,
            ent_coef=options.entropy_coeff,
            max_grad_norm=options.max_grad_norm,
            policy_kwargs={"net_arch": list(options.hidden)},
            seed=options.seed,
            device="cpu",
        )
    gc.collect()
    model.learn(options.frames_per_batch)
    began = time.process_time()
    model.learn(BATCHES * options.frames_per_batch, reset_num_timesteps=False)
    return time.process_time() - began


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.whole_run", description=__doc__)
    parser.add_argument("--repeats", type=int, default=7)
    repeats = parser.parse_args(argv).repeats
    if repeats < 1:
        parser.error(f"--repeats is {repeats}, expected at least 1")
    torch.set_num_threads(1)
    table.show(*measure(repeats))


if __name__ == "__main__":
    main()
