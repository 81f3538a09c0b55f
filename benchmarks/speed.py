"""Time a frame for each way to collect, by env and batch size, under one deterministic policy."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from tqdm import tqdm

from benchmarks import table
from benchmarks.contenders import CONTENDERS
from benchmarks.tasks import Task
from benchmarks.timing import Turns, judged

Times = dict[Task, dict[str, float]]

_ONE_ENV = [
    ("our rollout", "stock rollout", 0.4),
    ("Collector, our env", "stock Collector", 0.588),
    ("make_collector", "stock Collector", 0.333),
    ("make_collector", "SB3", 1.0),
    ("make_collector", "hand-written", 1.4),
]
#: By env and batch size: whose time, over whose, and the most that this may be.
_TARGETS = {
    ("Pendulum-v1", 1): _ONE_ENV,
    ("InvertedDoublePendulum-v5", 1): _ONE_ENV,
    ("InvertedDoublePendulum-v5", 16): [("make_collector", "hand-written", 1.2)],
}


def run(tasks: Sequence[Task], repeats: int, plot_path: Path) -> None:
    times: Times = {}
    verdicts: list[list[object]] = []
    for task in tqdm(tasks, unit="env", leave=False, disable=None):
        turns = Turns({name: build(task) for name, build in CONTENDERS.items()}, repeats, task.device)
        times[task] = {name: turns.micros(name, task.frames) for name in CONTENDERS}
        for above, below, most in _TARGETS.get((task.name, task.envs), []) if task.device.type == "cpu" else []:
            verdicts.append([task.name, task.envs, f"{above} / {below}", *judged(turns.ratio(above, below), most)])
    rows = ([task.name, task.envs, *(f"{value:.0f}" for value in row.values())] for task, row in times.items())
    table.show(
        f"µs a frame under a deterministic policy, median of {repeats} turns", ["env", "envs", *CONTENDERS], rows
    )
    if verdicts:
        table.show("Targets", ["env", "envs", "ratio of times", "found", "target", "verdict"], verdicts)
    _plot(times, plot_path)
    print(f"\nPlot: {plot_path}")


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
