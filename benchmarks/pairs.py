"""One contender's time over another's, and a command line for a table of such ratios."""

from __future__ import annotations

import argparse
from collections.abc import Callable

import torch

from benchmarks import table
from benchmarks.timing import Collect, Turns, judged

COLUMNS = ["ours, µs a frame", "other, µs a frame", "ratio", "target", "verdict"]

#: The title, the header and the rows.
Table = tuple[str, list[str], list[list[object]]]


def compare(ours: Collect, other: Collect, frames: int, repeats: int, most: float, wall: bool = False) -> list[object]:
    """The cells of ``COLUMNS``."""
    turns = Turns({"ours": ours, "other": other}, repeats, torch.device("cpu"), wall)
    times = [f"{turns.micros(name, frames):.0f}" for name in ("ours", "other")]
    return [*times, *judged(turns.ratio("ours", "other"), most)]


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
