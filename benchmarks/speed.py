"""Time a frame, for each contender, and the ratios that have targets."""

from __future__ import annotations

import gc
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import torch
from matplotlib.figure import Figure
from tqdm import tqdm

from benchmarks import table
from benchmarks.contenders import CONTENDERS, Collect
from benchmarks.tasks import Task

K = TypeVar("K")
Times = dict[Task, dict[str, float]]

#: For one env: whose time, over whose, and the bound on that ratio.
_TARGETS = [
    ("stock rollout", "our rollout", ">=", 2.5),
    ("stock Collector", "Collector, our env", ">=", 1.7),
    ("stock Collector", "make_collector", ">=", 3.0),
    ("SB3", "make_collector", ">=", 1.0),
    ("make_collector", "hand-written", "<=", 1.4),
]


def best_seconds(contenders: Mapping[K, Collect], repeats: int, device: torch.device) -> dict[K, float]:
    """Each contender's best time. They take turns, so that a slow spell of the machine falls on all alike."""
    best = dict.fromkeys(contenders, float("inf"))
    for round_ in range(1 + repeats):
        for name, collect in contenders.items():
            gc.collect()
            began = time.perf_counter()
            with torch.no_grad():
                collect()
            getattr(torch, device.type).synchronize()
            if round_:  # The first warms up.
                best[name] = min(best[name], time.perf_counter() - began)
    return best


def run(tasks: Sequence[Task], repeats: int, plot_path: Path) -> None:
    times: Times = {}
    for task in tqdm(tasks, unit="env", leave=False, disable=None):
        seconds = best_seconds({name: build(task) for name, build in CONTENDERS.items()}, repeats, task.device)
        times[task] = {name: 1e6 * value / task.frames for name, value in seconds.items()}
    rows = ([task.name, task.envs, *(f"{value:.0f}" for value in row.values())] for task, row in times.items())
    table.show(f"µs a frame, best of {repeats}", ["env", "envs", *CONTENDERS], rows)
    if judged := list(_judge(times)):
        table.show("Targets", ["env", "envs", "ratio of times", "found", "target", "verdict"], judged)
    _plot(times, plot_path)
    print(f"\nPlot: {plot_path}")


def _judge(times: Times) -> Iterator[list[object]]:
    for task, row in times.items():
        targets = {
            ("Pendulum-v1", 1): _TARGETS,
            ("InvertedDoublePendulum-v5", 1): _TARGETS,
            ("InvertedDoublePendulum-v5", 16): [("make_collector", "hand-written", "<=", 1.2)],
        }
        for above, below, sign, bound in targets.get((task.name, task.envs), []) if task.device.type == "cpu" else []:
            ratio = row[above] / row[below]
            met = ratio >= bound if sign == ">=" else ratio <= bound
            verdict = "met" if met else "MISSED"
            yield [task.name, task.envs, f"{above} / {below}", f"{ratio:.2f}", f"{sign} {bound}", verdict]


def _plot(times: Times, path: Path) -> None:
    columns = len({task.envs for task in times})
    rows = len(times) // columns
    figure = Figure(figsize=(5 * columns, 2.2 * rows), layout="constrained")
    panels = figure.subplots(rows, columns, squeeze=False, sharey=True).flat
    for axes, (task, row) in zip(panels, times.items(), strict=True):
        colours = ["tab:blue" if "our" in name or name == "make_collector" else "tab:gray" for name in row]
        axes.bar_label(axes.barh(list(row)[::-1], list(row.values())[::-1], color=colours[::-1]), fmt="%.0f", padding=2)
        axes.set(title=f"{task.name} x {task.envs}, {task.device.type}", xlabel="µs a frame", xmargin=0.12)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=90)
