"""Paired, interleaved turns: a slow spell of a shared machine falls on all contenders alike."""

from __future__ import annotations

import gc
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

import torch

K = TypeVar("K")
#: Collects once.
Collect = Callable[[], Any]


class Turns(Generic[K]):
    """Times ``repeats`` turns of each contender, after one that warms up.

    On the CPU it counts this process's CPU time, unless others do part of the work and ``wall`` is set.
    """

    def __init__(self, contenders: Mapping[K, Collect], repeats: int, device: torch.device, wall: bool = False) -> None:
        clock = time.perf_counter if wall or device.type != "cpu" else time.process_time
        self._seconds: dict[K, list[float]] = {name: [] for name in contenders}
        for turn in range(1 + repeats):
            gc.collect()
            for name in list(contenders)[:: 1 if turn % 2 else -1]:
                began = clock()
                with torch.no_grad():
                    contenders[name]()
                getattr(torch, device.type).synchronize()
                if turn:
                    self._seconds[name].append(clock() - began)

    def micros(self, name: K, frames: int) -> float:
        """The median time a frame."""
        return 1e6 * statistics.median(self._seconds[name]) / frames

    def ratio(self, above: K, below: K) -> float:
        """The median of the turns' ratios."""
        return statistics.median(a / b for a, b in zip(self._seconds[above], self._seconds[below], strict=True))


def judged(ratio: float, most: float) -> list[str]:
    """The cells for a ratio that has a bound."""
    return [f"{ratio:.2f}", f"<= {most}", "met" if ratio <= most else "MISSED"]
