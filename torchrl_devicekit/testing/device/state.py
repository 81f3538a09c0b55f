"""The running simulation and what it has counted."""

from __future__ import annotations

import contextlib
import os
import threading
from collections import defaultdict
from dataclasses import dataclass, fields

import torch

from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.testing.device.faults import Faults
from torchrl_devicekit.testing.device.inflight import InFlight
from torchrl_devicekit.testing.device.locations import frames_to_caller
from torchrl_devicekit.testing.device.threads import OneThreadAtATime


@dataclass
class Counts:
    """Traffic between the host and the device.

    `uploads` and `downloads` count copies of tensors. `waits` counts the times that the host needs a result from the
    device: a blocking download, `.item()`, `bool()`, an output whose shape depends on data, any synchronisation.
    `syncs` counts the device-wide `synchronize()` calls among those.
    """

    uploads: int = 0
    downloads: int = 0
    waits: int = 0
    syncs: int = 0
    bytes_up: int = 0
    bytes_down: int = 0


@dataclass(frozen=True)
class Hotspot:
    """The traffic that one source line caused."""

    filename: str
    lineno: int
    function: str
    uploads: int
    downloads: int
    waits: int


class Simulation:
    """What `simulate` yields. `used` says whether this process has made a device tensor in it."""

    def __init__(self, kind: str, *, profile: bool = False) -> None:
        self.kind = kind
        self.device = torch.device(kind, 0)
        self.counts = Counts()
        self.used = False
        self.in_bad_fork = False
        #: The release of torch whose faults the device has.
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
        self._lock = threading.RLock()

    def __repr__(self) -> str:
        return f"Simulation({self.kind!r}, {self.counts})"

    def reset_counts(self) -> None:
        """Zero `counts` in place and forget the hotspots."""
        with self._lock:
            for field in fields(Counts):
                setattr(self.counts, field.name, 0)
            self._lines.clear()

    def hotspots(self) -> list[Hotspot]:
        """The source lines that caused traffic, busiest first."""
        if not self._profile:
            raise DeviceKitError(f"No lines were recorded. Use simulate({self.kind!r}, profile=True).")
        with self._lock:
            spots = [Hotspot(*line, n.uploads, n.downloads, n.waits) for line, n in self._lines.items()]
        return sorted(spots, key=lambda spot: -(spot.uploads + spot.downloads + spot.waits))

    def record(self, **amounts: int) -> None:
        """Add to the named fields of `counts`."""
        with self._lock:
            for counts in (self.counts, self._lines[_calling_line()]) if self._profile else (self.counts,):
                for name, amount in amounts.items():
                    setattr(counts, name, getattr(counts, name) + amount)

    def wait(self, *, upto: int | None = None, device_wide: bool = False) -> None:
        """Count a wait, and finish the copies that were queued before it."""
        __tracebackhide__ = True
        with self.in_use:
            self.record(waits=1, syncs=device_wide)
            self.in_flight.finish(upto)


current: Simulation | None = None


def active() -> Simulation | None:
    """The simulation that this process runs under, if any."""
    return current


def _calling_line() -> tuple[str, int, str]:
    frame = frames_to_caller()[-1]
    return frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name


def _after_fork() -> None:
    if current is not None:
        current.in_bad_fork = current.in_bad_fork or current.used
        current.used = False
        current._begin_process()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
