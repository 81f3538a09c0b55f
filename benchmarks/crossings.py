"""Copies and waits a step, counted by the simulator. They are exact, and say nothing of a real device's time."""

from __future__ import annotations

from dataclasses import replace

import torch

from benchmarks import table
from benchmarks.contenders import CONTENDERS
from benchmarks.tasks import Task
from torchrl_devicekit import testing


def run(task: Task) -> None:
    kind = "cuda" if testing.is_present("mps") else "mps"
    rows = []
    with testing.simulate(kind) as simulation, torch.no_grad():
        for name, build in CONTENDERS.items():
            collect = build(replace(task, device=simulation.device))
            collect()
            simulation.reset_counts()
            collect()
            counts = simulation.counts
            totals = (counts.uploads, counts.downloads, counts.waits, counts.syncs)
            rows.append([name, *(f"{total / task.steps:.3g}" for total in totals)])
    title = f"Crossings a step on simulated {kind}: {task.name}, batches of {task.steps} steps"
    table.show(title, ["", "uploads", "downloads", "waits", "device-wide syncs"], rows)
