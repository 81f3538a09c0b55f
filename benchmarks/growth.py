"""What ten times the frames or the envs does to the time a frame and to peak memory."""

from __future__ import annotations

import multiprocessing
import resource
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import psutil
import torch

from benchmarks import table
from benchmarks.contenders import CONTENDERS
from benchmarks.tasks import IMAGE, Task
from benchmarks.timing import Turns

_OURS = ("our rollout", "make_collector")


def time_a_frame(task: Task, repeats: int) -> None:
    longer = replace(task, frames=10 * task.frames)
    sizes = [task, longer, replace(longer, envs=10), replace(longer, envs=100)]
    contenders = {(size, name): CONTENDERS[name](size) for size in sizes for name in _OURS}
    turns = Turns(contenders, repeats, task.device)
    rows = ([s.envs, s.frames, *(f"{turns.micros((s, name), s.frames):.1f}" for name in _OURS)] for s in sizes)
    table.show(f"µs a frame by size: {task.name}", ["envs", "frames", *_OURS], rows)


def peak_memory(frames: int, device: torch.device) -> None:
    tasks = [Task(IMAGE, 1, frames, device), Task(IMAGE, 10, 10 * frames, device)]
    tasks.append(Task("Pendulum-v1", 1, 100 * frames, device))
    rows = []
    for task in tasks:
        for name in (*_OURS, "stock Collector") if task is tasks[0] else _OURS:
            # A process for each, since a peak cannot be reset.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                size, peak = pool.submit(_measure, name, task).result()
            figures = [f"{size / 1e6:.1f}", f"{peak / 1e6:.1f}", f"{peak / size:.2f}"]
            rows.append([task.name, task.envs, task.frames, name, *figures])
    header = ["env", "envs", "frames", "", "batch, MB", "peak, MB", "ratio"]
    table.show("Peak host memory over the idle process, in two batches", header, rows)


@torch.no_grad()
def _measure(name: str, task: Task) -> tuple[int, int]:
    CONTENDERS[name](replace(task, frames=10 * task.envs))()  # Loads the code and the kernels.
    idle = psutil.Process().memory_info().rss
    collect = CONTENDERS[name](task)
    collect()
    size = sum(tensor.numel() * tensor.element_size() for tensor in collect().values(True, True))
    return size, _peak_bytes() - idle


def _peak_bytes() -> int:
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with open("/proc/self/status") as status:  # On Linux ru_maxrss starts from the parent's.
        return next(1024 * int(line.split()[1]) for line in status if line.startswith("VmHWM"))
