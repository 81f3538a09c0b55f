"""A hand-written loop on a vector env, and ``make_collector``'s time over it."""

from __future__ import annotations

import gc
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from tensordict.nn import TensorDictModule

import torchrl_devicekit as dk
from benchmarks.tasks import Task

COLUMNS = ["ours, µs a frame", "loop, µs a frame", "ratio", "at most", "verdict"]


def hand_written(task: Task, vector: Any) -> Callable[[], dict[str, torch.Tensor]]:
    """It casts and stores, checks nothing, and leaves the rows that autoresets make in the data."""
    network, observation = task.network(), vector.reset()[0]
    seen, acted = vector.single_observation_space.shape, vector.single_action_space.shape
    shapes = {"observation": seen, "next": seen, "action": acted, "reward": ()}

    def collect() -> dict[str, torch.Tensor]:
        nonlocal observation
        store = {name: np.zeros((task.steps, task.envs, *shape), np.float32) for name, shape in shapes.items()}
        store |= {name: np.zeros((task.steps, task.envs), bool) for name in ("terminated", "truncated")}
        for t in range(task.steps):
            store["observation"][t] = observation
            store["action"][t] = action = network(torch.from_numpy(store["observation"][t])).numpy()
            observation, store["reward"][t], store["terminated"][t], store["truncated"][t], _ = vector.step(action)
            store["next"][t] = observation
        return {name: torch.from_numpy(array) for name, array in store.items()}

    return collect


def compare(task: Task, env: dk.DeviceEnv, vector: Any, repeats: int, most: float) -> list[object]:
    """The cells of ``COLUMNS``. The two take turns, so that a slow spell of the machine falls on both alike."""
    policy = TensorDictModule(task.network(), ["observation"], ["action"])
    collector = dk.make_collector(env, policy, frames_per_batch=task.frames)
    try:
        contenders = iter(collector).__next__, hand_written(task, vector)
        _, *turns = [[_seconds(collect) for collect in contenders] for _ in range(1 + repeats)]
    finally:
        collector.shutdown()
    ratio = statistics.median(ours / theirs for ours, theirs in turns)
    times = [f"{1e6 * statistics.median(column) / task.frames:.0f}" for column in zip(*turns, strict=True)]
    return [*times, f"{ratio:.2f}", most, "met" if ratio <= most else "MISSED"]


@torch.no_grad()
def _seconds(collect: Callable[[], Any]) -> float:
    gc.collect()
    began = time.perf_counter()
    collect()
    return time.perf_counter() - began
