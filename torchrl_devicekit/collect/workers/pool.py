"""A collector's workers as a group."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

from torchrl_devicekit.collect.workers.host_pickle import HostPickle
from torchrl_devicekit.collect.workers.worker import Worker
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.libs.common.attributes import Reachable, Task
from torchrl_devicekit.processes.children import Processes


class Pool(Protocol):
    """Numbered workers."""

    def call(self, method: str, arguments: Mapping[int, tuple[Any, ...]]) -> dict[int, Any]:
        """Call ``method`` in the listed workers at once. A failure or a death is a ``WorkerError``."""

    def close(self) -> None:
        """End the workers. Closing again does nothing."""


#: Starts that many workers, from a worker's recipe and options.
Backend = Callable[[int, HostPickle, dict[str, Any]], Pool]


def local_pool(size: int, recipe: HostPickle, options: dict[str, Any]) -> Pool:
    """Workers in processes of this machine."""
    return Processes([partial(Worker, recipe, **options)] * size)


class SharedPool(Reachable):
    """Serves the collector, and its env's ``call``, ``get_attr`` and ``set_attr``, which may come from another thread.

    ``example`` reaches the simulators of an env like each worker's.
    """

    def __init__(self, pool: Pool, size: int, example: object) -> None:
        self._pool, self._size, self._example, self._lock = pool, size, example, threading.Lock()

    def ask(self, method: str, arguments: Mapping[int, tuple[Any, ...]]) -> dict[int, Any]:
        """As ``Pool.call``."""
        with self._lock:
            return self._pool.call(method, arguments)

    def close(self) -> None:
        """As ``Pool.close``."""
        self._pool.close()

    def count_envs(self) -> int:
        """Those of all workers."""
        if not isinstance(self._example, Reachable):
            raise DeviceKitError(
                "The envs of a ParallelEnv that is built already cannot be reached in a collector's workers. "
                "Pass make_env the env function with num_envs."
            )
        return self._size * self._example.count_envs()

    def run_tasks(self, tasks: Sequence[Task]) -> list[Any]:
        """In the order of a batch's rows."""
        each = len(tasks) // self._size
        answers = self.ask("run_tasks", {index: (tasks[index * each :][:each],) for index in range(self._size)})
        return [result for index in range(self._size) for result in answers[index]]
