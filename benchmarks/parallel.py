"""Parallel envs, beside a hand-written loop on Gymnasium's AsyncVectorEnv."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import torch
from gymnasium.vector import AsyncVectorEnv

import torchrl_devicekit as dk
from benchmarks import pairs, vector_loop
from benchmarks.tasks import Task

NAME = "HalfCheetah-v5"
#: The number of envs, ``parallel``, and the most that the ratio may be.
TARGETS: list[tuple[int, Any, float]] = [(2, True, 1.15), (8, 2, 0.8)]


def measure(frames: int, repeats: int) -> pairs.Table:
    rows = []
    for envs, parallel, most in TARGETS:
        task = Task(NAME, envs, frames // envs * envs, torch.device("cpu"))
        with ExitStack() as stack:
            vector = AsyncVectorEnv([task.make] * envs)
            stack.callback(vector.close)
            env = dk.make_env(task.make, device="cpu", num_envs=envs, parallel=parallel, seed=0)
            rows.append([envs, f"parallel={parallel}", *vector_loop.compare(task, env, vector, repeats, most)])
    title = f"{NAME} in processes, over a loop on AsyncVectorEnv: wall time, median of {repeats} paired turns"
    return title, ["envs", "ours", *pairs.COLUMNS], rows
