"""``Turns``: how a collector shares the device, and the time between its batches, with the user's threads."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from torchrl_devicekit.errors import DeviceKitError


class Turns:
    """A turn is the making of one batch, from the first hook to the replay buffer. A pause lies between two turns."""

    def __init__(self) -> None:
        #: Held throughout a turn, except while the collector needs no device.
        self.device_lock = threading.RLock()
        #: The thread whose turn it is, if any.
        self.collecting: int | None = None
        self._pausing: list[int] = []
        self._is_stopped = False
        self._changed = threading.Condition()

    @contextmanager
    def take(self) -> Iterator[None]:
        """Wait for any pause to end, and take a turn. Within a turn this does nothing."""
        if (thread := threading.get_ident()) == self.collecting:
            yield
            return
        if thread in self._pausing:
            raise DeviceKitError("No batch can be collected inside collector.pause(). Leave that block first.")
        try:
            with self._changed:
                self._changed.wait_for(lambda: not self._pausing or self._is_stopped)
                self.collecting = thread
            with self.device_lock:
                yield
        finally:
            with self._changed:
                self.collecting = None
                self._changed.notify_all()

    @contextmanager
    def release_device(self) -> Iterator[None]:
        """Let other threads use the device during a part of this turn."""
        self.device_lock.release()
        try:
            yield
        finally:
            self.device_lock.acquire()

    @contextmanager
    def pause(self) -> Iterator[None]:
        """Wait for the running turn to end, and let no other begin."""
        thread = threading.get_ident()
        holds_lock = self.device_lock._is_owned()  # type: ignore[attr-defined]
        if thread == self.collecting or (holds_lock and thread not in self._pausing):
            raise DeviceKitError(
                "collector.pause() waits for the running batch, so it would never return in a hook, in a signal "
                "handler that interrupts a batch, or under device_lock. Pause first, and then take the lock. In a "
                "hook, call state_dict() without a pause."
            )
        self._pausing.append(thread)
        try:
            with self._changed:
                self._changed.wait_for(lambda: self.collecting is None)
            yield
        finally:
            with self._changed:
                self._pausing.remove(thread)
                self._changed.notify_all()

    def is_own_turn_or_pause(self) -> bool:
        """Return whether no other thread can begin a batch now."""
        return threading.get_ident() in (self.collecting, *self._pausing)

    def stop(self) -> None:
        """Wake a thread that waits for a pause to end, so that it can be joined."""
        with self._changed:
            self._is_stopped = True
            self._changed.notify_all()
