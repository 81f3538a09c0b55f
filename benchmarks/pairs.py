"""One contender's time over another's, and a command line for a table of such ratios."""

from __future__ import annotations

import argparse
import gc
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from benchmarks import table

COLUMNS = ["ours, µs a frame", "other, µs a frame", "ratio", "at most", "verdict"]

#: The title, the header and the rows.
Table = tuple[str, list[str], list[list[object]]]


def compare(
    ours: Callable[[], Any],
    other: Callable[[], Any],
    frames: int,
    repeats: int,
    most: float,
    clock: Callable[[], float] = time.perf_counter,
) -> list[object]:
    """The cells of ``COLUMNS``. The two take turns, so that a slow spell of the machine falls on both alike."""
    _, *turns = [[_seconds(collect, clock) for collect in (ours, other)] for _ in range(1 + repeats)]
    ratio = statistics.median(mine / theirs for mine, theirs in turns)
    times = [f"{1e6 * statistics.median(column) / frames:.0f}" for column in zip(*turns, strict=True)]
    return [*times, f"{ratio:.2f}", most, "met" if ratio <= most else "MISSED"]


def main(measure: Callable[[int, int], Table], description: str | None) -> None:
    """Print the table that ``measure(frames, repeats)`` returns."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--frames", type=int, default=2000, help="in a batch")
    parser.add_argument("--repeats", type=int, default=15)
    options = parser.parse_args()
    if options.repeats < 1 or options.frames < 16:
        parser.error("expected --repeats of at least 1, and --frames of at least 16")
    torch.set_num_threads(1)
    table.show(*measure(options.frames, options.repeats))


@torch.no_grad()
def _seconds(collect: Callable[[], Any], clock: Callable[[], float]) -> float:
    gc.collect()
    began = clock()
    collect()
    return clock() - began
