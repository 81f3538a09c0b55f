"""Streams and events. All streams share the device's one queue, so a race between two of them does not show."""

from __future__ import annotations

import contextlib
import time
from typing import Any

from torchrl_devicekit.testing.device import state

__tracebackhide__ = True


def synchronize(device: object = None) -> None:
    """Replace each device-wide ``synchronize``. TorchRL keeps this function, so it is not tied to one simulation."""
    if state.current is not None:
        state.current.wait(device_wide=True)


def is_capturing() -> bool:
    """Replace ``is_current_stream_capturing``."""
    return state.current is not None and state.current.capture is not None


class Event:
    """Marks a position in the queue."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        self._position = 0
        self._time = 0.0

    def record(self, stream: Stream | None = None) -> None:
        self._position = state.current.in_flight.position if state.current is not None else 0
        self._time = time.perf_counter()

    def synchronize(self) -> None:
        if state.current is not None:
            state.current.wait(upto=self._position)

    def query(self) -> bool:
        """The device is always done when asked, or a loop that polls would never end."""
        if state.current is not None:
            state.current.in_flight.finish(self._position)
        return True

    def wait(self, stream: Stream | None = None) -> None:
        """Orders work on the device, where one queue has it in order already."""

    def elapsed_time(self, end_event: Event) -> float:
        return (end_event._time - self._time) * 1000


class Stream(contextlib.nullcontext[Any]):
    """A stream. Every one is the device's single queue."""

    def __init__(self, device: object = None, priority: int = 0, **kwargs: Any) -> None:
        super().__init__(self)
        self.device = state.current.device if state.current is not None else device
        self.device_index = self.stream_id = 0
        self.priority = priority

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def synchronize(self) -> None:
        self.record_event().synchronize()

    def query(self) -> bool:
        return self.record_event().query()

    def is_capturing(self) -> bool:
        return is_capturing()

    def wait_event(self, event: Event) -> None:
        """Orders work on the device, where one queue has it in order already."""

    def wait_stream(self, stream: Stream) -> None:
        """Orders work on the device, where one queue has it in order already."""
