"""A stock TorchRL env passed to ``make_env`` with its transforms, beside ``make_env`` of the bare id."""

from __future__ import annotations

import torch
from torchrl import envs as stock

import torchrl_devicekit as dk
from benchmarks import pairs, vector_loop
from benchmarks.tasks import Task

NAME, MOST = "HalfCheetah-v5", 1.4


def ported(envs: int) -> dk.DeviceEnv:
    base = stock.GymEnv(NAME) if envs == 1 else stock.SerialEnv(envs, lambda: stock.GymEnv(NAME))
    transforms = stock.Compose(stock.InitTracker(), stock.StepCounter(), stock.RewardSum(), stock.DoubleToFloat())
    return dk.make_env(stock.TransformedEnv(base, transforms), device="cpu", seed=0)


def measure(frames: int, repeats: int) -> pairs.Table:
    rows = []
    for name, envs in (("GymEnv", 1), ("SerialEnv of 8", 8)):
        task = Task(NAME, envs, frames // envs * envs, torch.device("cpu"))
        native = dk.make_env(NAME, device="cpu", seed=0, num_envs=None if envs == 1 else envs)
        ours, other = (iter(vector_loop.collector(task, env)).__next__ for env in (ported(envs), native))
        rows.append([name, *pairs.compare(ours, other, task.frames, repeats, MOST)])
    title = f"A stock {NAME} with four transforms, over the id alone: CPU time, median of {repeats} paired turns"
    return title, ["stock env", *pairs.COLUMNS], rows
