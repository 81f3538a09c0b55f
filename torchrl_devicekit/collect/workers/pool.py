"""A collector's workers as a group, on this machine or on Ray."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

from torchrl.envs import EnvBase

from torchrl_devicekit.collect.workers.worker import EnvSource, Worker
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.libs.common.attributes import SubEnvs, Task
from torchrl_devicekit.processes.children import Processes, split_evenly
from torchrl_devicekit.state import sub_envs


class Pool(Protocol):
    """Numbered workers. ``Processes`` and ``RayPool`` are the two kinds."""

    def call(self, method: str, arguments: Mapping[int, tuple[object, ...]]) -> dict[int, Any]:
        """Call ``method`` in the listed workers at once. A failure or a death is a ``WorkerError``."""

    def close(self) -> None:
        """End the workers. Closing again does nothing."""


#: Starts a pool, from each worker's env and the options of all.
Backend = Callable[[list[EnvSource], dict[str, Any]], Pool]


def start_local_pool(sources: list[EnvSource], options: dict[str, Any]) -> Pool:
    """Workers in processes of this machine."""
    return Processes([partial(Worker, source, **options) for source in sources])


def count_reachable(env: EnvBase) -> int | None:
    """The number of sub-envs of ``env``, or ``None`` if no task can be run on them."""
    with contextlib.suppress(DeviceKitError):
        if isinstance(found := sub_envs.find_sub_envs(env), SubEnvs):
            return found.count_envs()
    return None


class PoolAccess(SubEnvs):
    """Lets the collector and its env's ``call``, ``get_attr`` and ``set_attr`` use one pool, from any thread.

    ``envs_each`` is what :func:`count_reachable` gives for a worker's env.
    """

    def __init__(self, pool: Pool, size: int, envs_each: int | None) -> None:
        self._pool, self._size, self._envs_each, self._lock = pool, size, envs_each, threading.Lock()
        self._keeps_statistics = False

    def call_workers(self, method: str, arguments: Sequence[tuple[object, ...]]) -> list[Any]:
        """Call ``method`` in every worker, each with its own arguments, and return the answers in order."""
        with self._lock:
            answers = self._pool.call(method, dict(enumerate(arguments)))
        return [answers[index] for index in range(self._size)]

    def close(self) -> None:
        """End the workers."""
        self._pool.close()

    def ask_for_statistics(self) -> None:
        """Find out what :meth:`keeps_statistics` returns, once all workers are known to have as many envs."""
        self._keeps_statistics = self._envs_each is not None and super().keeps_statistics()

    def keeps_statistics(self) -> bool:
        """What the workers said as they started, since they may be busy or gone by now."""
        return self._keeps_statistics

    @contextlib.contextmanager
    def hide_statistics(self) -> Iterator[None]:
        """Within this block the learner's ``env.state_dict()`` does not warn that it lacks the wrappers' statistics."""
        before, self._keeps_statistics = self._keeps_statistics, False
        try:
            yield
        finally:
            self._keeps_statistics = before

    def count_envs(self) -> int:
        """The number of sub-envs in all workers together."""
        if self._envs_each is None:
            raise DeviceKitError(
                "The envs of a ParallelEnv that is built already, or of a batch within a batch, cannot be reached in "
                "a collector's workers. Pass make_env the env function with num_envs."
            )
        return self._size * self._envs_each

    def run_tasks(self, tasks: Sequence[Task]) -> list[Any]:
        """Run a task on each sub-env, in the order that they have in a batch."""
        arguments = [(tasks[share.start : share.stop],) for share in split_evenly(len(tasks), self._size)]
        return [result for results in self.call_workers("run_tasks", arguments) for result in results]
