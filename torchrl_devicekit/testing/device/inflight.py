"""Non-blocking copies that the host has not yet waited for."""

from __future__ import annotations

import threading
from collections import deque

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from torchrl_devicekit.testing.device.faults import Faults
from torchrl_devicekit.testing.device.locations import find_running_line

__tracebackhide__ = True

# A real queue drains by itself. Past this length the oldest copy counts as done, which also bounds memory.
_MAX_QUEUED = 4096


def _copy_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Return a copy of a tensor's bytes, so that comparing two of them also works for NaN."""
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor).view(-1).view(torch.uint8)


class Copy:
    """A copy that watches its host tensor. ``must_outlive`` says that the user has to keep that tensor alive."""

    def __init__(self, host: torch.Tensor, *, must_outlive: bool) -> None:
        storage = host.untyped_storage()
        self.line = find_running_line()
        self.memory = storage._cdata
        self._dtype, self._layout = host.dtype, (host.storage_offset(), host.shape, host.stride())
        self._storage = StorageWeakRef(storage)
        # Borrowed memory, such as a NumPy array's, can outlive the storage, so losing the storage proves nothing.
        self._keep_alive = None if must_outlive and storage.resizable() else storage

    def get_host_tensor(self) -> torch.Tensor | None:
        """Return the host tensor, with a version counter of its own, or ``None`` if it has been freed."""
        storage = torch.UntypedStorage._new_with_weak_ptr(self._storage.cdata)
        return None if storage is None else torch.empty(0, dtype=self._dtype, device="cpu").set_(storage, *self._layout)

    def finish(self) -> tuple[str, str] | None:
        """Complete the copy. If something has corrupted it, return what that was and the fix."""
        raise NotImplementedError


class Download(Copy):
    """A copy to the host. Its destination holds garbage until it is finished."""

    def __init__(self, destination: torch.Tensor, *, must_outlive: bool) -> None:
        super().__init__(destination, must_outlive=must_outlive)
        self._values = destination.detach().clone()
        destination = destination.data  # The device's write is invisible to the version counter.
        if destination.is_floating_point() or destination.is_complex():
            destination.fill_(float("nan"))
        elif destination.dtype == torch.bool:
            destination.logical_not_()
        else:
            destination.copy_(~self._values.long())

    def finish(self) -> tuple[str, str] | None:
        if (destination := self.get_host_tensor()) is not None:
            destination.copy_(self._values)
            return None
        return (
            f"The destination of the non_blocking download at {self.line} was freed before the host waited for the "
            "device. Before torch 2.13, MPS then writes to freed memory.",
            "Keep the destination alive until a synchronize(), or drop non_blocking=True.",
        )


class Upload(Copy):
    """A copy to the device, which may read its source at any time until it is finished."""

    def __init__(self, source: torch.Tensor, *, must_outlive: bool) -> None:
        super().__init__(source, must_outlive=must_outlive)
        self._source_bytes = _copy_bytes(source)

    def finish(self) -> tuple[str, str] | None:
        source = self.get_host_tensor()
        if source is not None and torch.equal(_copy_bytes(source), self._source_bytes):
            return None
        return (
            f"The source of the non_blocking upload at {self.line} was {'freed' if source is None else 'changed'} "
            "before the host waited for the device, so a real device may read other data.",
            "Keep the source alive and unchanged until a synchronize(), or drop non_blocking=True.",
        )


class InFlight:
    """The device's one queue of copies."""

    def __init__(self, faults: Faults) -> None:
        self.position = 0
        self._faults = faults
        self._queue: deque[tuple[int, Copy]] = deque()
        self._lock = threading.RLock()

    def add(self, copy: Copy) -> None:
        with self._lock:
            self.position += 1
            self._queue.append((self.position, copy))
            if len(self._queue) > _MAX_QUEUED:
                self.finish(self._queue[0][0], check=False)

    def finish(self, upto: int | None = None, *, check: bool = True) -> None:
        """Finish the copies queued at or before the position ``upto``, or all of them."""
        if not self._queue:
            return
        corrupted = []
        with self._lock:
            while self._queue and (upto is None or self._queue[0][0] <= upto):
                _, copy = self._queue.popleft()
                if (problem := copy.finish()) and check:
                    corrupted.append((*problem, copy.line))
        for found, fix, line in corrupted:
            self._faults.report("unsafe-copy", found, fix, line)

    def order_after(self, kind: type[Copy], tensor: torch.Tensor) -> None:
        """Finish the queued copies of this ``kind`` that use ``tensor``, before one in the other direction starts."""
        if not self._queue:
            return
        memory = tensor.untyped_storage()._cdata
        with self._lock:
            for position, copy in reversed(self._queue):
                if isinstance(copy, kind) and copy.memory == memory:
                    self.finish(position)
                    return
