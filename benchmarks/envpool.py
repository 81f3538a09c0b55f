"""An EnvPool pool through ``make_collector``, beside a hand-written loop on another like it."""

from __future__ import annotations

import importlib
from typing import Any

import torch

import torchrl_devicekit as dk
from benchmarks import pairs, vector_loop
from benchmarks.tasks import Task

NAME, ENVS, MOST = "HalfCheetah-v5", 16, 1.25


def pool(envs: int) -> Any:
    return importlib.import_module("envpool").make(NAME, env_type="gymnasium", num_envs=envs, seed=0)


def measure(frames: int, repeats: int) -> pairs.Table:
    task = Task(NAME, ENVS, frames // ENVS * ENVS, torch.device("cpu"))
    cells = vector_loop.compare(task, dk.make_env(pool(ENVS), device="cpu"), pool(ENVS), repeats, MOST)
    title = f"EnvPool's {NAME}, over a hand-written loop: wall time, median of {repeats} paired turns"
    return title, ["envs", *pairs.COLUMNS], [[ENVS, *cells]]
