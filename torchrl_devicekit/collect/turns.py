"""``Turns``: how a collector shares the device, and the time between its batches, with the user's threads."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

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

    def take(self) -> AbstractContextManager[None]:
        """Wait for any other turn or pause to end, and take a turn. Within a turn this does nothing."""
        return nullcontext() if threading.get_ident() == self.collecting else self._take_new()

    @contextmanager
    def hold(self) -> Iterator[None]:
        """Hold the device at a moment when no other thread is in the middle of a batch."""
        needs_pause = not self.is_own_turn_or_pause() and not (self.collecting is None and self._holds_device())
        with self.pause() if needs_pause else nullcontext(), self.device_lock:
            yield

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
        if thread == self.collecting or (self._holds_device() and thread not in self._pausing):
            raise DeviceKitError(
                "This waits for the running batch, so it would never return in a hook, in a signal handler that "
                "interrupts a batch, or under device_lock. Enter collector.pause() first, and then take the lock. In a "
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

    def stop(self, thread: threading.Thread | None) -> None:
        """Let the collector's ``thread`` end, though the caller is inside a pause or holds the device."""
        with self._changed:
            self._is_stopped = True
            self._changed.notify_all()
        while thread and thread is not threading.current_thread() and thread.is_alive() and self._holds_device():
            threading.Condition(self.device_lock).wait(0.01)  # It releases the lock meanwhile.

    @contextmanager
    def _take_new(self) -> Iterator[None]:
        thread = threading.get_ident()
        try:
            with self._changed:
                while self.collecting is not None or (self._pausing and not self._is_stopped):
                    if thread in self._pausing or self._holds_device():
                        raise DeviceKitError(
                            "No batch can be collected inside collector.pause(), or under device_lock while another "
                            "thread pauses or collects. Leave that block first."
                        )
                    self._changed.wait()
                self.collecting = thread
            with self.device_lock:
                yield
        finally:
            with self._changed:
                self.collecting = None if self.collecting == thread else self.collecting
                self._changed.notify_all()

    def _holds_device(self) -> bool:
        return getattr(self.device_lock, "_is_owned", bool)()  # An RLock has no public way to tell.
