"""``Processes``: objects that live in child processes, and calls to their methods."""

from __future__ import annotations

import contextlib
import itertools
import multiprocessing
import pickle
import select
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from multiprocessing.connection import Connection, wait
from multiprocessing.util import Finalize
from typing import Any

from torchrl_devicekit.errors import DeviceKitError, WorkerError
from torchrl_devicekit.processes import gym_registry, pickling
from torchrl_devicekit.processes.fork_server import Process, require_room
from torchrl_devicekit.processes.serving import CLOSE_SECONDS, EMPTY, serve

#: The part of ``CLOSE_SECONDS`` in which a busy child may finish its call. It is then interrupted.
_FINISH_SECONDS = 2.0
_DIED_STARTING = "as it started. Workers import the main script: put its work under `if __name__ == '__main__':`."
_DIED_WORKING = "without an answer. It crashed or was killed; exit code -9 most often means that memory ran out."


def split_evenly(count: int, processes: int) -> list[range]:
    """Which of ``count`` things each process takes, as evenly as can be.

    >>> split_evenly(5, 2)
    [range(0, 2), range(2, 5)]
    """
    edges = [count * index // processes for index in range(processes + 1)]
    return [range(start, stop) for start, stop in itertools.pairwise(edges)]


class Processes:
    """A child process for each of ``makers``, which calls that function, keeps the result, and closes it as it ends.

    The children know the Gymnasium ids that this process has registered. An exception in a child, or its
    death, closes all of them and raises a ``WorkerError``. Ctrl-C during a call closes them too.
    """

    def __init__(self, makers: Sequence[Callable[[], Any]]) -> None:
        require_room(len(makers))
        registry = gym_registry.dump_registry()
        try:
            pickled = {index: pickling.dumps((registry, make)) for index, make in enumerate(makers)}
        except Exception as error:
            raise DeviceKitError(
                f"The env function cannot be sent to a worker ({error}). Make such objects inside the function."
            ) from error
        self._processes: list[Process] = []
        self._pipes: list[Connection] = []
        self._is_in_call = False
        # Also runs when this object is dropped, and at exit before multiprocessing terminates the children.
        self._stop = Finalize(self, _stop, (self._processes, self._pipes), exitpriority=0)
        with self._ending_on_failure(_DIED_STARTING):
            for _ in makers:
                self._start_child()
            self._wait = _make_waiter([*self._pipes, *(process.sentinel for process in self._processes)])
            self._receive(len(makers))
        self._exchange(pickled)

    def call(self, method: str, arguments: Mapping[int, tuple[object, ...]]) -> dict[int, Any]:
        """Call ``method`` in the children that ``arguments`` lists, all at once, and return their answers."""
        return self._exchange(
            {i: pickling.dumps((method, given)) if given else _pickle_call(method) for i, given in arguments.items()}
        )

    def call_all(self, method: str, *arguments: object) -> list[Any]:
        """Make the same call in every child."""
        return list(self.call(method, dict.fromkeys(range(len(self._pipes)), arguments)).values())

    def send(self, index: int, method: str, *arguments: object) -> None:
        """Start a call in a child that has answered its last one."""
        with self._ending_on_failure(_DIED_WORKING):
            self._pipes[index].send_bytes(pickling.dumps((method, arguments)))

    def receive(self) -> dict[int, Any]:
        """Wait for any child's answer, and return all answers that have come."""
        with self._ending_on_failure(_DIED_WORKING):
            return self._receive(1)

    def close(self) -> None:
        """Close the objects and end the processes, within ``CLOSE_SECONDS``. Closing again does nothing."""
        self._stop()

    def _start_child(self) -> None:
        ours, theirs = multiprocessing.Pipe()
        with theirs:
            process = Process(target=serve, args=(theirs,), daemon=True)
            process.start()
        self._pipes.append(ours)
        self._processes.append(process)

    def _exchange(self, messages: Mapping[int, bytes]) -> dict[int, Any]:
        with self._ending_on_failure(_DIED_WORKING):
            for index, message in messages.items():
                self._pipes[index].send_bytes(message)
            answers = self._receive(len(messages))
            return {index: answers[index] for index in messages}

    def _receive(self, count: int) -> dict[int, Any]:
        """Wait for ``count`` answers, in any order, so as to notice a failure or a death at once."""
        answers: dict[int, Any] = {}
        while len(answers) < count:
            ready = self._wait()
            # The time-out is for a dead child whose own children keep its sentinel open.
            if not ready and not all(process.is_alive() for process in self._processes):
                raise EOFError
            for index in ready:
                if index >= len(self._pipes):
                    raise EOFError
                answers[index] = _open_answer(index, self._pipes[index].recv_bytes())
        return answers

    @contextlib.contextmanager
    def _ending_on_failure(self, how_it_died: str) -> Iterator[None]:
        """After any failure, answers may be under way, and the next call would take them for its own."""
        if not self._stop.still_active():
            raise DeviceKitError("The worker processes have been closed. Make a new env or collector.")
        if self._is_in_call:
            raise DeviceKitError("The child processes are answering another call. Make this one after that has ended.")
        try:
            try:
                self._is_in_call = True
                yield
            except (EOFError, ConnectionError) as error:
                raise WorkerError(f"{self._name_the_dead() or 'A worker'} died {how_it_died}") from error
        except BaseException:
            self.close()
            raise
        self._is_in_call = False

    def _name_the_dead(self) -> str:
        ended = wait([process.sentinel for process in self._processes], 1)
        names = []
        for index, process in enumerate(self._processes):
            if process.sentinel in ended:
                process.join(1)  # The sentinel closes a moment before the exit code is there.
                names.append(f"Worker {index} (pid {process.pid}, exit code {process.exitcode})")
        return ", ".join(names)


@cache
def _pickle_call(method: str) -> bytes:
    """A call without arguments, which a parallel env makes at each step."""
    return pickle.dumps((method, ()))


def _make_waiter(handles: list[Connection | int]) -> Callable[[], list[int]]:
    """A function that waits up to a second for any of these pipes and sentinels, and says which are ready."""
    if not hasattr(select, "poll"):  # Windows.
        return lambda: [handles.index(ready) for ready in wait(handles, 1)]  # type: ignore[arg-type]
    # Kept, where multiprocessing's wait builds a selector at each call.
    poll = select.poll()
    places = {handle if isinstance(handle, int) else handle.fileno(): place for place, handle in enumerate(handles)}
    for descriptor in places:
        poll.register(descriptor, select.POLLIN)
    return lambda: [places[descriptor] for descriptor, _ in poll.poll(1000)]


def _open_answer(index: int, answer: bytes) -> Any:
    if answer == EMPTY:
        return None
    succeeded, value = pickle.loads(answer)
    if not succeeded:
        raise WorkerError(f"Worker {index} failed: {value.strip().splitlines()[-1]}\n\n{value}")
    return value


def _stop(processes: list[Process], pipes: list[Connection]) -> None:
    """A closed pipe ends a child that waits for a call or sends an answer, and SIGTERM interrupts a busy one."""
    start = time.monotonic()
    try:
        for pipe in pipes:
            pipe.close()
        _join_until(processes, start + _FINISH_SECONDS)
        for process in processes if sys.platform != "win32" else ():  # Windows would kill it.
            process.terminate()
        _join_until(processes, start + CLOSE_SECONDS)
    finally:  # A second Ctrl-C does not wait.
        for process in processes:
            process.kill()
            process.join()


def _join_until(processes: list[Process], deadline: float) -> None:
    for process in processes:
        process.join(max(0.0, deadline - time.monotonic()))
