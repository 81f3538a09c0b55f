"""The running simulation and what it has counted."""

from __future__ import annotations

import contextlib
import os
import threading
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Literal

import torch

from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.testing.device.capture import Capture
from torchrl_devicekit.testing.device.faults import Faults
from torchrl_devicekit.testing.device.inflight import InFlight
from torchrl_devicekit.testing.device.locations import find_profiled_line
from torchrl_devicekit.testing.device.threads import OneThreadAtATime


@dataclass
class Counts:
    """The traffic with the simulated device and the operators queued on it, in all threads of this process.

    A host index into a device tensor is an upload, but a number or a 0-dim operand is not. ``.tolist()`` is a download,
    and ``.item()`` only a wait. A blocking upload is not counted as a wait, though on hardware it too drains the queue.
    Each ATen operator counts once, in the backward pass too, though a real backend may split or fuse some: an LSTM
    counts as its steps, and a ``foreach`` operator once for each tensor. One that falls back to the CPU counts as a
    download for each operand, a wait, and an upload for each result. A CUDA graph counts as one operator at each
    replay, and as none while it is captured.

    Args:
        uploads: Copies of tensors to the device.
        downloads: Copies of tensors to the host.
        waits: Times that the host needed a result from the device: a blocking download, ``.item()``, ``bool()``, an
            output whose shape depends on data, or any ``synchronize``.
        syncs: Those waits that were a device-wide ``synchronize``.
        bytes_up: The size of all uploads.
        bytes_down: The size of all downloads.
        operators: Kernels queued on the device. Views, allocations and transfers are none. It is not traffic, so
            ``==`` leaves it out.
    """

    uploads: int = 0
    downloads: int = 0
    waits: int = 0
    syncs: int = 0
    bytes_up: int = 0
    bytes_down: int = 0
    operators: int = field(default=0, compare=False)


@dataclass(frozen=True)
class Hotspot:
    """The traffic and the operators that one source line caused.

    Args:
        filename: The line's file.
        lineno: Its number.
        function: The name of the function that it is in.
        uploads: Its copies to the device.
        downloads: Its copies to the host.
        waits: The times that it waited for the device.
        operators: The kernels that it queued on the device.
    """

    filename: str
    lineno: int
    function: str
    uploads: int
    downloads: int
    waits: int
    operators: int = field(default=0, compare=False)


class Simulation:
    """A running simulation. Get one from ``simulate`` or ``active``; building one starts nothing.

    Args:
        kind: ``"mps"`` or ``"cuda"``.
        profile: Whether to keep the counts for each source line too.

    Attributes:
        device: The simulated ``torch.device``.
        counts: The ``Counts`` since the start, or since ``reset_counts``.
        used: Whether this process has made a device tensor.
    """

    def __init__(self, kind: str, *, profile: bool = False) -> None:
        self.kind = kind
        self.device = torch.device(kind, 0)
        self.counts = Counts()
        self.used = False
        self.in_bad_fork = False
        #: The torch release, as (major, minor), whose faults the device imitates.
        self.release = tuple(int(part) for part in torch.__version__.split(".")[:2])
        self.faults = Faults()
        #: Each operator that has run on the CPU instead, with the first line that called it.
        self.fallbacks: dict[str, str] = {}
        #: The thread, if any, in which a refused call is made again with its operands moved.
        self.retrying_thread: threading.Thread | None = None
        self._profile = profile
        self._lines: defaultdict[tuple[str, int, str], Counts] = defaultdict(Counts)
        self._begin_process()

    def _begin_process(self) -> None:
        self.in_flight = InFlight(self.faults)
        self.in_use = OneThreadAtATime(self.faults) if self.kind == "mps" else contextlib.nullcontext()
        #: The CUDA graph that each thread is capturing, if any.
        self.captures: dict[int, Capture] = {}
        self._lock = threading.RLock()

    @property
    def capture(self) -> Capture | None:
        """The CUDA graph that this thread is capturing, or ``None``."""
        return self.captures.get(threading.get_ident())

    def __repr__(self) -> str:
        return f"Simulation({self.kind!r}, {self.counts})"

    def reset_counts(self) -> None:
        """Zero ``counts`` in place and forget the hotspots."""
        with self._lock:
            vars(self.counts).update(vars(Counts()))
            self._lines.clear()

    def hotspots(self, *, by: Literal["traffic", "operators"] = "traffic") -> list[Hotspot]:
        """Return the source lines that caused traffic, busiest first.

        Args:
            by: With ``"operators"``, return the lines that queued operators instead.

        Raises:
            DeviceKitError: If the simulation was not started with ``profile=True``.
        """
        if not self._profile:
            raise DeviceKitError(f"No lines were recorded. Use simulate({self.kind!r}, profile=True).")
        if by not in ("traffic", "operators"):
            raise DeviceKitError(f"by is {by!r}, expected 'traffic' or 'operators'.")

        def weigh(spot: Hotspot) -> int:
            return spot.operators if by == "operators" else spot.uploads + spot.downloads + spot.waits

        with self._lock:
            spots = [Hotspot(*line, n.uploads, n.downloads, n.waits, n.operators) for line, n in self._lines.items()]
        return sorted(filter(weigh, spots), key=weigh, reverse=True)

    def record(self, **amounts: int) -> None:
        """Add to the named fields of ``counts``."""
        with self._lock:
            for counts in (self.counts, self._lines[find_profiled_line()]) if self._profile else (self.counts,):
                for name, amount in amounts.items():
                    setattr(counts, name, getattr(counts, name) + amount)

    def wait(self, *, upto: int | None = None, device_wide: bool = False) -> None:
        """Count a wait, and finish the copies that were queued before it."""
        __tracebackhide__ = True
        if self.capture is not None:
            self.capture.refuse_wait()
        with self.in_use:
            self.record(waits=1, syncs=device_wide)
            self.in_flight.finish(upto)


current: Simulation | None = None


def active() -> Simulation | None:
    """Return the ``Simulation`` that this process runs under, or ``None``. It also works in a child process."""
    return current


def _after_fork() -> None:
    if current is not None:
        current.in_bad_fork = current.in_bad_fork or current.used
        current.used = False
        current._begin_process()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
