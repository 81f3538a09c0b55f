"""A hand-written loop on a vector env, and ``make_collector``'s time over it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from tensordict.nn import TensorDictModule

import torchrl_devicekit as dk
from benchmarks import pairs
from benchmarks.tasks import Task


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


def collector(task: Task, env: dk.DeviceEnv) -> Any:
    """``make_collector`` with the same network."""
    policy = TensorDictModule(task.network(), ["observation"], ["action"])
    return dk.make_collector(env, policy, frames_per_batch=task.frames)


def compare(task: Task, env: dk.DeviceEnv, vector: Any, repeats: int, most: float) -> list[object]:
    """The cells of ``pairs.COLUMNS``, in wall time, since other processes or threads do the stepping."""
    ours = collector(task, env)
    try:
        return pairs.compare(iter(ours).__next__, hand_written(task, vector), task.frames, repeats, most, wall=True)
    finally:
        ours.shutdown()
