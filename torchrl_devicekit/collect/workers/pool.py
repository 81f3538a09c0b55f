"""A collector's workers as a group, on this machine or on Ray."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

from torchrl_devicekit.collect.workers.host_pickle import HostPickle
from torchrl_devicekit.collect.workers.worker import Worker
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.libs.common.attributes import SubEnvs, Task
from torchrl_devicekit.processes.children import Processes, shares


class Pool(Protocol):
    """Numbered workers. ``Processes`` and ``RayPool`` are the two kinds."""

    def call(self, method: str, arguments: Mapping[int, tuple[Any, ...]]) -> dict[int, Any]:
        """Call ``method`` in the listed workers at once. A failure or a death is a ``WorkerError``."""

    def close(self) -> None:
        """End the workers. Closing again does nothing."""


#: Starts a pool, from the number of workers and the two arguments of ``Worker``.
Backend = Callable[[int, HostPickle, dict[str, Any]], Pool]


def local_pool(size: int, env_source: HostPickle, options: dict[str, Any]) -> Pool:
    """Workers in processes of this machine."""
    return Processes([partial(Worker, env_source, **options)] * size)


class PoolAccess(SubEnvs):
    """Lets the collector and its env's ``call``, ``get_attr`` and ``set_attr`` use one pool, from any thread.

    ``example`` is the sub-envs of the learner's env, of which each worker has as many.
    """

    def __init__(self, pool: Pool, size: int, example: object) -> None:
        self._pool, self._size, self._example, self._lock = pool, size, example, threading.Lock()

    def call_workers(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        """Call ``method`` in every worker, each with its own arguments, and return the answers in order."""
        with self._lock:
            answers = self._pool.call(method, dict(enumerate(arguments)))
        return [answers[index] for index in range(self._size)]

    def close(self) -> None:
        """End the workers."""
        self._pool.close()

    def count_envs(self) -> int:
        """The number of sub-envs in all workers together."""
        if not isinstance(self._example, SubEnvs):
            raise DeviceKitError(
                "The envs of a ParallelEnv that is built already cannot be reached in a collector's workers. "
                "Pass make_env the env function with num_envs."
            )
        return self._size * self._example.count_envs()

    def run_tasks(self, tasks: Sequence[Task]) -> list[Any]:
        """Run a task on each sub-env, in the order that they have in a batch."""
        arguments = [(tasks[share.start : share.stop],) for share in shares(len(tasks), self._size)]
        return [result for results in self.call_workers("run_tasks", arguments) for result in results]
