"""The running simulation and what it has counted."""

from __future__ import annotations

import os
import sys
import threading
from collections import defaultdict
from dataclasses import dataclass, fields
from types import FrameType

import torch

from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.testing.inflight import InFlight

# The last three only pass calls on, between frames of the others.
_LIBRARIES = ("torch.", "tensordict.", "torchrl.", "torchrl_devicekit.testing.", "pyvers.", "copy.", "contextlib.")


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
        self.in_flight = InFlight()
        self._profile = profile
        self._lines: defaultdict[tuple[str, int, str], Counts] = defaultdict(Counts)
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
            for counts in (self.counts, self._lines[user_line()]) if self._profile else (self.counts,):
                for name, amount in amounts.items():
                    setattr(counts, name, getattr(counts, name) + amount)

    def wait(self, *, upto: int | None = None, device_wide: bool = False) -> None:
        """Count a wait, and finish the copies that were queued before it."""
        __tracebackhide__ = True
        self.record(waits=1, syncs=device_wide)
        self.in_flight.finish(upto)


current: Simulation | None = None


def active() -> Simulation | None:
    """The simulation that this process runs under, if any."""
    return current


def user_line() -> tuple[str, int, str]:
    """File, line and function of the innermost frame outside torch, TensorDict, TorchRL and the simulator."""
    frame = _frames()[-1]
    return frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name


def user_chose_non_blocking() -> bool:
    """Whether the running non-blocking copy is the caller's choice, not one that TensorDict or TorchRL made."""
    called = _frames()[-2]
    if _module(called).startswith("tensordict."):
        names = called.f_locals
        return names.get("non_blocking", names.get("kwargs", {}).get("non_blocking")) is True
    return not _module(called).startswith("torchrl.")


def _module(frame: FrameType) -> str:
    return f"{frame.f_globals.get('__name__')}."


def _frames() -> list[FrameType]:
    """The stack, from the caller outward to the first frame of the user's."""
    frames = [sys._getframe(1)]
    while (outer := frames[-1].f_back) is not None and _module(frames[-1]).startswith(_LIBRARIES):
        frames.append(outer)
    return frames


def _after_fork() -> None:
    if current is not None:
        current.in_bad_fork = current.in_bad_fork or current.used
        current.used = False
        current.in_flight = InFlight()
        current._lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
