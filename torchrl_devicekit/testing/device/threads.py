"""Two threads in MPS at once, which can crash the process (pytorch#167541, #197805).

Only a real overlap is reported, so a lock, a queue, a join or any other way of taking turns passes. To make an overlap
near certain where nothing prevents it, a thread pauses inside its operator whenever the device has changed hands.
"""

from __future__ import annotations

import sys
import threading
import time

from torchrl_devicekit.testing.device.faults import Faults
from torchrl_devicekit.testing.device.locations import find_running_line, is_prefetching

__tracebackhide__ = True

_PAUSE = 0.1
# Threads that do take turns pay for each pause, so all pauses together take at most these seconds and this share.
_FREE_SECONDS, _SHARE = 0.5, 0.05
_FIX = "Have each thread hold one lock while it uses the device, such as a collector's device_lock."
_PREFETCH_FIX = (
    "One is the prefetch thread of a replay buffer. Drop prefetch=, or keep the buffer's storage and transforms on the "
    "host and move each sample with torchrl_devicekit.to_device."
)


class OneThreadAtATime:
    """The context in which a thread uses the device."""

    def __init__(self, faults: Faults) -> None:
        self._faults = faults
        self._inside = threading.RLock()
        self._last = (threading.current_thread(), threading.active_count())
        self._overlapped = threading.Event()
        #: What was found, the fix and the line.
        self._overlap: tuple[str, str, str] | None = None
        self._started, self._paused = time.monotonic(), 0.0

    def __enter__(self) -> None:
        if not self._inside.acquire(blocking=False):
            self._report_overlap()
            self._inside.acquire()
        now = (threading.current_thread(), threading.active_count())
        if now != self._last:
            self._last = now
            try:
                if now[1] > 1:
                    self._pause()
            except BaseException:
                self._inside.release()
                raise

    def __exit__(self, *exception: object) -> None:
        self._inside.release()

    def _pause(self) -> None:
        start = time.monotonic()
        if self._is_known or self._paused > _FREE_SECONDS + _SHARE * (start - self._started):
            return
        self._overlapped.clear()
        overlapped = self._overlapped.wait(_PAUSE)
        self._paused += time.monotonic() - start
        if overlapped and self._overlap is not None and self._faults.log is None:
            self._faults.report("thread-race", *self._overlap)

    @property
    def _is_known(self) -> bool:
        """A run that keeps going lists one overlap, as every line of both threads would follow it."""
        return self._overlap is not None and self._faults.log is not None

    def _report_overlap(self) -> None:
        if not self._is_known:
            frame = sys._current_frames().get(self._last[0].ident or 0)
            here, there = find_running_line(), "an unknown line" if frame is None else find_running_line(frame)
            fix = _PREFETCH_FIX if is_prefetching(sys._getframe()) or (frame and is_prefetching(frame)) else _FIX
            found = f"Two threads use MPS at once, at {here} and {there}, which can crash the process."
            self._overlap = (found, fix, here)
        self._overlapped.set()
        if self._overlap is not None:
            self._faults.report("thread-race", *self._overlap)
