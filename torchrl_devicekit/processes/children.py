"""Objects that live in worker processes, on Gymnasium's AsyncVectorEnv, which owns the processes and the pipes.

Each worker's "env" is a server: its action is a method call and its info is the answer, both as opaque bytes, so
nothing is cast or batched on the way.
"""

from __future__ import annotations

import contextlib
import itertools
import multiprocessing
import multiprocessing.connection
import os
import pickle
import select
import signal
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import gymnasium
import torch
from gymnasium.vector import AsyncVectorEnv

from torchrl_devicekit.core.devices import stay_on_host
from torchrl_devicekit.errors import DeviceKitError, WorkerError
from torchrl_devicekit.processes import pickling

_GRACE_SECONDS = 5.0


def shares(count: int, processes: int) -> list[range]:
    """Which of ``count`` things each process takes, as evenly as can be.

    >>> shares(5, 2)
    [range(0, 2), range(2, 5)]
    """
    edges = [count * index // processes for index in range(processes + 1)]
    return [range(start, stop) for start, stop in itertools.pairwise(edges)]


class Processes:
    """One spawned process for each maker, holding what it makes. Any failure stops them all."""

    def __init__(self, makers: Sequence[Callable[[], Any]]) -> None:
        try:
            servers = [partial(_Server, pickling.dumps(make)) for make in makers]
        except Exception as error:
            raise DeviceKitError(
                f"The env function cannot be sent to a worker ({error}). Make such objects inside the function."
            ) from error
        self._size = len(servers)
        try:
            self._pool = AsyncVectorEnv(servers, shared_memory=False, copy=False, context="spawn")
        except (EOFError, ConnectionError) as error:
            raise WorkerError(
                "A worker died as it started. Workers import the main script: put its work under "
                "`if __name__ == '__main__':`."
            ) from error
        self._stop = weakref.finalize(self, _stop, self._pool)
        self._pipes = list(self._pool.parent_pipes)
        self._wait = _waiter([*self._pipes, *(process.sentinel for process in self._pool.processes)])

    def call(self, method: str, arguments: Mapping[int, tuple[Any, ...]]) -> dict[int, Any]:
        """Call ``method`` in the workers that ``arguments`` lists, all at once, and return their answers."""
        if not self._stop.alive:
            raise DeviceKitError("The worker processes have been closed. Make a new env or collector.")
        requests = [_request(method, given) if given else _plain_request(method) for given in arguments.values()]
        try:
            # Not the pool's own step: it wakes every worker, and its batching costs more than a step of most envs.
            for index, request in zip(arguments, requests, strict=True):
                self._pipes[index].send_bytes(request)
            answers = self._receive(len(requests))
            return {index: _open(index, answers[index]) for index in arguments}
        except (EOFError, ConnectionError) as error:
            names = self._name_the_dead()
            self._kill()
            raise WorkerError(
                f"{', '.join(names) or 'A worker'} died without an answer. It crashed or was killed; "
                "exit code -9 most often means that memory ran out."
            ) from error
        except BaseException:
            self._kill()  # Answers are under way, and the next call would take them for its own.
            raise

    def call_all(self, method: str, *arguments: Any) -> list[Any]:
        """Make the same call in every worker."""
        return list(self.call(method, dict.fromkeys(range(self._size), arguments)).values())

    def close(self) -> None:
        """Close the objects and end the processes. Closing again does nothing."""
        self._stop()

    def _receive(self, count: int) -> dict[int, bytes | None]:
        """Wait for ``count`` answers, in any order, so as to notice a death at once."""
        answers: dict[int, bytes | None] = {}
        while len(answers) < count:
            ready = self._wait()
            # The time-out is for a dead worker whose own children keep its sentinel open.
            if not ready and not all(process.is_alive() for process in self._pool.processes):
                raise EOFError
            for index in ready:
                if index >= self._size:
                    raise EOFError
                step, alive = pickle.loads(self._pipes[index].recv_bytes())
                if not alive:
                    raise EOFError
                answers[index] = step[-1]["answer"]
        return answers

    def _name_the_dead(self) -> list[str]:
        ended = multiprocessing.connection.wait([process.sentinel for process in self._pool.processes], 1)
        names = []
        for index, process in enumerate(self._pool.processes):
            if process.sentinel in ended:
                process.join(1)  # The sentinel closes a moment before the exit code is there.
                names.append(f"Worker {index} (pid {process.pid}, exit code {process.exitcode})")
        return names

    def _kill(self) -> None:
        for process in self._pool.processes:
            process.terminate()
        self.close()


class _Server(gymnasium.Env[Any, Any]):
    observation_space = action_space = gymnasium.spaces.Discrete(1)

    def __init__(self, maker: bytes) -> None:
        # Not made yet: the pool also builds one server in the parent, and errors must come back as answers.
        self._maker = maker
        self._served: Any = None

    def step(self, action: bytes) -> tuple[int, float, bool, bool, dict[str, Any]]:
        try:
            if self._served is None:
                _become_worker()
                self._served = pickle.loads(self._maker)()
            method, arguments = pickle.loads(action)
            value = getattr(self._served, method)(*arguments)
            answer = None if value is None else pickling.dumps((True, value))
        except Exception:
            answer = pickle.dumps((False, traceback.format_exc()))
        return 0, 0.0, False, False, {"answer": answer}

    def close(self) -> None:
        if self._served is not None:
            self._served.close()


def _become_worker() -> None:
    stay_on_host()
    torch.set_num_threads(1)
    # Ctrl-C reaches the whole process group; the parent decides what becomes of its workers.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # Lets an env start processes of its own. They end with this one, when their pipes close.
    multiprocessing.current_process().daemon = False
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """A busy worker would notice its closed pipe only after its work, and a stuck one never."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    # Not the parent's sentinel alone: a child that the parent forked keeps that open.
    while parent.is_alive() and os.getppid() == parent.pid:
        parent.join(1)
    os._exit(1)


def _request(method: str, arguments: tuple[Any, ...]) -> bytes:
    return pickle.dumps(("step", pickling.dumps((method, arguments))))


@cache
def _plain_request(method: str) -> bytes:
    return _request(method, ())


def _waiter(handles: list[Any]) -> Callable[[], list[int]]:
    """A function that waits up to a second for any of these pipes and sentinels, and says which are ready."""
    if not hasattr(select, "poll"):  # Windows.
        return lambda: [handles.index(ready) for ready in multiprocessing.connection.wait(handles, 1)]
    # Kept, where multiprocessing's wait builds a selector at each call.
    poll = select.poll()
    places = {handle if isinstance(handle, int) else handle.fileno(): place for place, handle in enumerate(handles)}
    for descriptor in places:
        poll.register(descriptor, select.POLLIN)
    return lambda: [places[descriptor] for descriptor, _ in poll.poll(1000)]


def _open(index: int, answer: bytes | None) -> Any:
    if answer is None:
        return None
    succeeded, value = pickle.loads(answer)
    if not succeeded:
        raise WorkerError(f"Worker {index} failed: {value.strip().splitlines()[-1]}\n\n{value}")
    return value


def _stop(pool: AsyncVectorEnv) -> None:
    """The pool's own ``close`` raises or hangs if a worker is dead or stuck."""
    pool.closed = True
    pipes = [pipe for pipe in pool.parent_pipes if pipe is not None]
    for pipe in pipes:
        with contextlib.suppress(OSError):
            pipe.send(("close", None))
    deadline = time.monotonic() + _GRACE_SECONDS
    for process in pool.processes:
        process.join(max(0.0, deadline - time.monotonic()))
        process.kill()
        process.join()
    for pipe in pipes:
        pipe.close()
    pool.error_queue.close()
