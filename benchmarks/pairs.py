"""One contender's time over another's."""

from __future__ import annotations

import torch

from benchmarks.timing import Collect, Turns, judged

COLUMNS = ["ours, µs a frame", "other, µs a frame", "ratio", "target", "verdict"]

#: The title, the header and the rows.
Table = tuple[str, list[str], list[list[object]]]


def compare(ours: Collect, other: Collect, frames: int, repeats: int, most: float, wall: bool = False) -> list[object]:
    """The cells of ``COLUMNS``."""
    turns = Turns({"ours": ours, "other": other}, repeats, torch.device("cpu"), wall)
    times = [f"{turns.micros(name, frames):.0f}" for name in ("ours", "other")]
    return [*times, *judged(turns.ratio("ours", "other"), most)]
