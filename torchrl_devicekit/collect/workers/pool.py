"""A collector's workers as a pool, on this machine or on Ray."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from torchrl_devicekit.collect.workers.worker import Worker
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.libs.common.attributes import SubEnvs, Task
from torchrl_devicekit.processes.children import split_evenly


class Backend(Protocol):
    """Numbered workers: ``Processes`` or ``RayActors``. A failure or a death ends them all with a ``WorkerError``."""

    def send(self, index: int, method: str, *arguments: object) -> None:
        """Start a call in a worker that has answered its last one."""

    def receive(self) -> dict[int, Any]:
        """Wait for any worker's answer, and return all answers that have come."""

    def close(self) -> None:
        """Close the workers' envs and end the workers. Closing again does nothing."""


#: Starts a worker for each function.
BackendStarter = Callable[[Sequence[Callable[[], Worker]]], Backend]


class Pool(SubEnvs):
    """Lets the collector and its env's ``call``, ``get_attr`` and ``set_attr`` share the workers, from any thread.

    ``envs_each`` is the number of sub-envs in a worker, or ``None`` if no task can be run on them.
    """

    def __init__(self, backend: Backend, size: int, envs_each: int | None) -> None:
        self._backend, self._size, self._envs_each = backend, size, envs_each
        self._lock, self._is_in_use = threading.RLock(), False
        #: The workers whose answers :meth:`receive` has yet to return, and those answers that have come.
        self.busy: set[int] = set()
        self._answers: dict[int, Any] = {}
        self.is_closed = self._keeps_statistics = False

    def send(self, index: int, method: str, *arguments: object) -> None:
        """Start a call in a worker that is not in ``busy``."""
        with self._use():
            self._backend.send(index, method, *arguments)
            self.busy.add(index)

    def receive(self) -> tuple[int, Any]:
        """Return the worker that has answered first, with its answer."""
        with self._use():
            while not self._answers:
                self._answers.update(self._backend.receive())
            self.busy.remove(index := next(iter(self._answers)))
            return index, self._answers.pop(index)

    def call_all(self, method: str, arguments: Sequence[tuple[object, ...]]) -> list[Any]:
        """Call ``method`` in every worker, each with its own arguments, and return the answers in order.

        Calls that were sent earlier end first, and their answers are kept for :meth:`receive`.
        """
        answers: dict[int, Any] = {}
        with self._use():
            while len(self._answers) < len(self.busy):
                self._answers.update(self._backend.receive())
            for index, given in enumerate(arguments):
                self._backend.send(index, method, *given)
            while len(answers) < self._size:
                answers.update(self._backend.receive())
        return [answers[index] for index in range(self._size)]

    def close(self) -> None:
        """End the workers."""
        self.is_closed = True
        self._backend.close()

    @contextlib.contextmanager
    def _use(self) -> Iterator[None]:
        with self._lock:
            if self.is_closed:
                raise DeviceKitError("The workers have ended. Make a new collector.")
            if self._is_in_use:
                raise DeviceKitError("A signal handler cannot reach the workers while they answer another call.")
            try:
                self._is_in_use = True
                yield
            except BaseException:  # Answers may be under way, and the next call would take them for its own.
                self.close()
                raise
            finally:
                self._is_in_use = False

    def ask_for_statistics(self) -> None:
        """Find out what :meth:`keeps_statistics` returns, once all workers are known to have as many envs."""
        self._keeps_statistics = self._envs_each is not None and super().keeps_statistics()

    def keeps_statistics(self) -> bool:
        """Return what the workers said as they started, since they may be busy or gone by now."""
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
        """Return the number of sub-envs in all workers together."""
        if self._envs_each is None:
            raise DeviceKitError(
                "The envs of a ParallelEnv that is built already, or of a batch within a batch, cannot be reached in "
                "a collector's workers. Pass make_env the env function with num_envs."
            )
        return self._size * self._envs_each

    def run_tasks(self, tasks: Sequence[Task]) -> list[Any]:
        """Run a task on each sub-env, in the order that they have in a batch."""
        arguments = [(tasks[share.start : share.stop],) for share in split_evenly(len(tasks), self._size)]
        return [result for results in self.call_all("run_tasks", arguments) for result in results]
