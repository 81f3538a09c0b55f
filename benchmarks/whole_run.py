"""The PPO tutorial against Stable-Baselines3's PPO with the same sizes: collecting and learning together."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import statistics
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any
from unittest import mock

from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from benchmarks.timing import judged
from tutorials import ppo_mps

TARGET = 0.8


def measure(repeats: int, options: ppo_mps.Options | None = None) -> tuple[str, list[str], list[list[str]]]:
    """The title, header and rows of a table: the medians of ``repeats`` pairs of turns on the CPU."""
    options = options or ppo_mps.Options()
    pairs = _turns(1 + repeats, options)[1:]  # The first warms up.
    times = [f"{1e6 * statistics.median(column) / options.frames_per_batch:.0f}" for column in zip(*pairs, strict=True)]
    ratios = [ours / theirs for ours, theirs in pairs]
    ratio, *verdict = judged(statistics.median(ratios), TARGET)
    return (
        f"A whole PPO run: µs of CPU time a frame, start-up aside, median of {repeats} paired turns",
        ["tutorial", "SB3", "ratio", "range", "target", "verdict"],
        [[*times, ratio, f"{min(ratios):.2f} to {max(ratios):.2f}", *verdict]],
    )


def _turns(batches: int, options: ppo_mps.Options) -> list[tuple[float, float]]:
    """The CPU seconds of each batch of the tutorial, with its checkpoint, and of one of Stable-Baselines3 after it.

    The tutorial itself runs, and gives up its turn where it saves: before its first batch, and after each.
    """
    peer, save, began = _stable_baselines(options), ppo_mps.save, None
    pairs: list[tuple[float, float]] = []

    def save_and_switch(*arguments: Any) -> None:
        nonlocal began
        save(*arguments)
        if began is not None:
            switched = time.process_time()
            peer.learn(options.frames_per_batch, reset_num_timesteps=False)
            pairs.append((switched - began, time.process_time() - switched))
        began = time.process_time()

    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(ppo_mps, "save", save_and_switch),
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        frames = batches * options.frames_per_batch
        ppo_mps.train(
            dataclasses.replace(options, device="cpu", total_frames=frames, out=Path(folder), eval_episodes=1)
        )
    return pairs


def _stable_baselines(options: ppo_mps.Options) -> PPO:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "You have specified a mini-batch size")  # The tutorial's last is short too.
        return PPO(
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
