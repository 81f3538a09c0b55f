"""Workers whose envs are uneven, beside a learner that takes time: what not waiting gains."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import gymnasium
import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.collectors import MultiAsyncCollector
from torchrl.envs import EnvBase, GymWrapper
from torchrl.modules import Actor

import torchrl_devicekit as dk
from benchmarks.pairs import Table
from benchmarks.timing import Turns, judged

WORKERS, STEPS, EPISODE, TURN_FRAMES = 4, 50, 50, 4000
LEARNER_SECONDS = 0.0005


class Uneven(gymnasium.Env[Any, Any]):
    """A step sleeps 1 ms, but 9 ms in a quarter of the episodes."""

    observation_space = action_space = gymnasium.spaces.Box(-np.inf, np.inf, (1,))

    def __init__(self, seed: int) -> None:
        self._random = np.random.default_rng(seed)

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        self._left, self._seconds = EPISODE, 0.009 if self._random.random() < 0.25 else 0.001
        return np.zeros(1, np.float32), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        time.sleep(self._seconds)
        self._left -= 1
        return np.zeros(1, np.float32), 0.0, self._left == 0, False, {}


def measure(repeats: int) -> Table:
    """Each worker takes the same number of steps for a batch, whichever collector it serves."""
    policy = Actor(torch.nn.Linear(1, 1))
    ours, stock = ([partial(make, seed) for seed in range(WORKERS)] for make in (_make_ours, _make_stock))
    collectors = {
        "sync=False": dk.make_collector(ours, policy, frames_per_batch=STEPS, workers=WORKERS, sync=False),
        "sync=True": dk.make_collector(ours, policy, frames_per_batch=STEPS * WORKERS, workers=WORKERS),
        "MultiAsyncCollector": MultiAsyncCollector(stock, policy, frames_per_batch=STEPS),
    }
    with ExitStack() as stack:
        for collector in collectors.values():
            stack.callback(collector.shutdown)
        contenders = {name: partial(_learn, iter(collector)) for name, collector in collectors.items()}
        turns = Turns(contenders, repeats, torch.device("cpu"), wall=True)
    rows: list[list[object]] = [
        [
            name,
            *(f"{turns.micros(each, TURN_FRAMES):.0f}" for each in ("sync=False", name)),
            *judged(turns.ratio("sync=False", name), most),
        ]
        for name, most in (("sync=True", 0.5), ("MultiAsyncCollector", 1.0))
    ]
    header = ["other", "sync=False, µs a frame", "other, µs a frame", "ratio", "target", "verdict"]
    return f"{WORKERS} uneven workers that take {STEPS} steps a batch, and a learner", header, rows


def _learn(batches: Iterator[TensorDictBase]) -> None:
    frames = 0
    while frames < TURN_FRAMES:
        frames += (size := next(batches).numel())
        time.sleep(size * LEARNER_SECONDS)


def _make_ours(seed: int) -> EnvBase:
    return dk.make_env(Uneven(seed), device="cpu")


def _make_stock(seed: int) -> EnvBase:
    return GymWrapper(Uneven(seed))
