"""Worker processes: what they gain on a cheap and a costly env, and whether a long run leaks."""

from __future__ import annotations

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from typing import Any

import psutil
import torch

import torchrl_devicekit as dk
from benchmarks import table
from benchmarks.contenders import MAX_STEPS, hand_written, our_env, policy
from benchmarks.tasks import COSTLY, Task
from benchmarks.timing import Collect, Turns

_kept_loop = cache(hand_written)


def compare(frames: int, repeats: int, device: torch.device, with_ray: bool) -> None:
    tasks = [Task(name, 1, frames, device) for name in ("Pendulum-v1", COSTLY)]
    columns = []
    for task in tasks:
        with ExitStack() as stack:
            collectors = _collectors(task, with_ray, stack)
            contenders = {name: iter(collector).__next__ for name, collector in collectors.items()}
            contenders["two hand-written loops"] = _side_by_side(task, stack)
            turns = Turns(contenders, repeats, device, wall=True)
        columns.append([f"{turns.micros(n, frames):.0f} ({turns.ratio('workers=1', n):.2f})" for n in contenders])
    title = f"µs a frame (speed over one worker's), batches of {frames}, median of {repeats} turns"
    table.show(title, ["", *(task.name for task in tasks)], zip(contenders, *columns, strict=True))


def soak(frames: int, device: torch.device, backend: str = "local") -> None:
    task = Task("Pendulum-v1", 1, min(2000, frames // 10), device)
    collector = _collector(task, partial(our_env, task), workers=2, backend=backend)
    batches, rows = iter(collector), []
    try:
        for fifth in range(1, 6):
            for _ in range(frames // 5 // task.frames):
                next(batches)
            learner, others = psutil.Process(), psutil.Process().children(recursive=True)
            memory = [sum(process.memory_info().rss for process in group) / 1e6 for group in ([learner], others)]
            descriptors = sum(process.num_fds() for process in (learner, *others))
            rows.append([f"{fifth * frames // 5:,}", *(f"{value:.1f}" for value in memory), descriptors])
    finally:
        collector.shutdown()
    header = ["frames", "learner, MB", "other processes, MB", "file descriptors"]
    table.show(f"Soak: {task.name}, two workers, {backend}", header, rows)


def _collectors(task: Task, with_ray: bool, stack: ExitStack) -> dict[str, Any]:
    one = partial(our_env, task)
    two = partial(dk.make_env, task.make, device=task.device, num_envs=2, normalize_obs=True, max_steps=MAX_STEPS)
    ways: dict[str, tuple[Any, dict[str, Any]]] = {
        "one env": (one, {}),
        "num_envs=2": (partial(our_env, replace(task, envs=2)), {}),
        "num_envs=2, parallel=True": (partial(two, parallel=True), {}),
        "workers=1": (one, {"workers": 1}),
        "workers=2": (one, {"workers": 2}),
    }
    if with_ray:
        ways["workers=2, backend='ray'"] = one, {"workers": 2, "backend": "ray"}
    collectors = {}
    for name, (make, options) in ways.items():
        collectors[name] = _collector(task, make, **options)
        stack.callback(collectors[name].shutdown)
    return collectors


def _side_by_side(task: Task, stack: ExitStack) -> Collect:
    """Half a batch in each of two processes that send nothing back: what this machine's second core can give."""
    half = replace(task, frames=task.frames // 2, device=torch.device("cpu"))
    pools = [stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))) for _ in range(2)]
    return lambda: [future.result() for future in [pool.submit(_collect_alone, half) for pool in pools]]


@torch.no_grad()
def _collect_alone(task: Task) -> None:
    torch.set_num_threads(1)
    _kept_loop(task)()


def _collector(task: Task, make: Any, **options: Any) -> Any:
    return dk.make_collector(make, policy(task), frames_per_batch=task.frames, **options)
