"""Non-blocking copies that the host has not yet waited for."""

from __future__ import annotations

import threading
from collections import deque

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from torchrl_devicekit.errors import DeviceKitError

# A real queue drains by itself. Past this length the oldest copy counts as done, which also bounds memory.
_MAX_QUEUED = 4096


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A snapshot that compares bit for bit, NaN included."""
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor).view(-1).view(torch.uint8)


class Download:
    """Fills its destination with garbage until it is finished."""

    def __init__(self, destination: torch.Tensor) -> None:
        self.destination = destination.data  # The device's write is invisible to the version counter.
        self.memory = destination.untyped_storage()._cdata
        self.values = destination.detach().clone()
        if destination.is_floating_point() or destination.is_complex():
            self.destination.fill_(float("nan"))
        elif destination.dtype == torch.bool:
            self.destination.logical_not_()
        else:
            self.destination.copy_(~self.values.long())

    def finish(self) -> None:
        with torch.inference_mode():
            self.destination.copy_(self.values)


class Upload:
    """Watches its source, which the device may read at any time until the copy is finished."""

    def __init__(self, source: torch.Tensor, line: str, *, must_outlive: bool) -> None:
        storage = source.untyped_storage()
        self.line = line
        self.memory = storage._cdata
        self.snapshot = _bytes(source)
        self.dtype = source.dtype
        self.layout = (source.storage_offset(), source.shape, source.stride())
        self.storage = StorageWeakRef(storage)
        # Borrowed memory, such as a NumPy array's, can outlive the storage, so losing the storage proves nothing.
        self.keep_alive = None if must_outlive and storage.resizable() else storage

    def fault(self) -> str | None:
        storage = torch.UntypedStorage._new_with_weak_ptr(self.storage.cdata)
        if storage is None:
            return "freed"
        source = torch.empty(0, dtype=self.dtype, device="cpu").set_(storage, *self.layout)
        return None if torch.equal(_bytes(source), self.snapshot) else "changed"


class InFlight:
    """The device's one queue of copies."""

    def __init__(self) -> None:
        self.position = 0
        self._queue: deque[tuple[int, Upload | Download]] = deque()
        self._lock = threading.RLock()

    def add(self, copy: Upload | Download) -> None:
        with self._lock:
            self.position += 1
            self._queue.append((self.position, copy))
            if len(self._queue) > _MAX_QUEUED:
                self.finish(self._queue[0][0], check=False)

    def finish(self, upto: int | None = None, *, check: bool = True) -> None:
        """Finish the copies queued at or before the position `upto`, or all of them."""
        __tracebackhide__ = True
        if not self._queue:
            return
        error = None
        with self._lock:
            while self._queue and (upto is None or self._queue[0][0] <= upto):
                _, copy = self._queue.popleft()
                if isinstance(copy, Download):
                    copy.finish()
                elif check and error is None and (fault := copy.fault()):
                    error = (
                        f"The source of the non_blocking upload at {copy.line} was {fault} before the host waited "
                        "for the device, so a real device may read other data. Keep the source alive and unchanged "
                        "until a synchronize(), or drop non_blocking=True."
                    )
        if error:
            raise DeviceKitError(error)

    def order_after(self, kind: type[Upload | Download], tensor: torch.Tensor) -> None:
        """Finish the copies of this kind that use the memory of `tensor`, ahead of one in the other direction."""
        __tracebackhide__ = True
        if not self._queue:
            return
        memory = tensor.untyped_storage()._cdata
        with self._lock:
            for position, copy in reversed(self._queue):
                if isinstance(copy, kind) and copy.memory == memory:
                    self.finish(position)
                    return
