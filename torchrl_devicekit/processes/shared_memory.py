"""Arrays in memory that several processes share."""

from __future__ import annotations

import contextlib
import mmap
import os
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from torchrl_devicekit.core.arrays import Arrays, Shape
from torchrl_devicekit.core.keys import Key

_ALIGNMENT = 64
_MEMORY_FOLDER = "/dev/shm"


@dataclass(frozen=True)
class SharedArrays:
    """A file of arrays, and the offset, shape and dtype of each. It can be sent to another process."""

    path: str
    places: dict[Key, tuple[int, Shape, np.dtype]]

    def map(self) -> Arrays:
        """Return the arrays. Their memory lasts until the last of them, in any process, is gone."""
        with open(self.path, "r+b") as file:
            memory = mmap.mmap(file.fileno(), 0)
        return {key: np.ndarray(shape, dtype, memory, offset) for key, (offset, shape, dtype) in self.places.items()}


@contextlib.contextmanager
def share_arrays(arrays: Arrays) -> Iterator[SharedArrays]:
    """Copy ``arrays`` to a file that any process may map inside this context. Afterwards a crash leaves nothing.

    >>> with share_arrays({"x": np.arange(3)}) as block:
    ...     ours, theirs = block.map(), block.map()
    >>> ours["x"][0] = 7
    >>> theirs["x"]
    array([7, 1, 2])
    """
    # Not multiprocessing's SharedMemory: where /dev/shm is small, as in a container, it ends in a bus error.
    needed = sum(array.nbytes + _ALIGNMENT for array in arrays.values())
    has_room = os.access(_MEMORY_FOLDER, os.W_OK) and shutil.disk_usage(_MEMORY_FOLDER).free > 2 * needed
    with tempfile.TemporaryDirectory(dir=_MEMORY_FOLDER if has_room else None, ignore_cleanup_errors=True) as folder:
        block = SharedArrays(os.path.join(folder, "arrays"), {})
        with open(block.path, "wb") as file:
            for key, array in arrays.items():
                block.places[key] = file.tell(), array.shape, array.dtype
                file.write(array.tobytes() + bytes(_ALIGNMENT - array.nbytes % _ALIGNMENT))
        yield block
