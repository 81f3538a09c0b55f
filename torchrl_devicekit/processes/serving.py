"""The child's side of :class:`~torchrl_devicekit.processes.children.Processes`.

The child says that it has started, receives a function and calls it, and then answers method calls on the result.
"""

from __future__ import annotations

import atexit
import contextlib
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.util import Finalize

from torchrl_devicekit.core.host_only import stay_on_host
from torchrl_devicekit.processes import gym_registry, pickling

#: A child's answer for ``None``. Any other answer is a pickled ``(succeeded, value)``.
EMPTY = b""
#: A child that has not closed its envs this long after it was told to is killed.
CLOSE_SECONDS = 10.0


def serve(pipe: Connection) -> None:
    """The main function of a child. It ends when the parent closes the pipe."""
    # Ctrl-C reaches the whole process group; the parent decides what becomes of its children.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    set_up_child()
    ending = contextlib.ExitStack()
    ending.callback(atexit._run_exitfuncs)  # A fork would skip them, and an env may stop its simulator in one.
    close = close_at_end(ending.close)
    try:
        with pipe, contextlib.suppress(EOFError, OSError):
            pipe.send_bytes(EMPTY)
            _answer_calls(pipe, ending)
    finally:
        close()


def set_up_child() -> None:
    """Keep this child to one CPU, and let its envs start processes of their own."""
    keep_to_one_cpu()
    multiprocessing.current_process().daemon = False


def keep_to_one_cpu() -> None:
    """Make every device name mean the CPU in this process, and give torch one thread, without importing it."""
    stay_on_host()
    # Torch reads the first two if the env imports it, and Apple's Accelerate reads the last.
    os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", VECLIB_MAXIMUM_THREADS="1")
    if "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(1)


def close_at_end(close: Callable[[], object]) -> Callable[[], object]:
    """Have this child call ``close`` as it ends, be that by an error, by SIGTERM or with its parent.

    The returned function makes that one call sooner. From then on SIGTERM does not interrupt the child.
    """
    closing = threading.Event()

    def close_undisturbed() -> None:
        closing.set()
        close()

    signal.signal(signal.SIGTERM, lambda number, _: closing.is_set() or sys.exit(128 + number))
    if sys.platform != "win32":  # A simulator in a fork must still end at SIGTERM, whatever it is doing.
        os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    threading.Thread(target=_end_in_time, args=(os.getppid(), closing), daemon=True).start()
    # The priority puts it before multiprocessing ends this child's own children.
    return Finalize(None, close_undisturbed, exitpriority=1)


def _answer_calls(pipe: Connection, ending: contextlib.ExitStack) -> None:
    served = None
    while message := pipe.recv_bytes():
        try:
            if served is None:
                registry, make = pickle.loads(message)
                gym_registry.load_registry(registry)
                served, value = ending.enter_context(contextlib.closing(make())), None
            else:
                method, arguments = pickle.loads(message)
                value = getattr(served, method)(*arguments)
            answer = EMPTY if value is None else pickling.dumps((True, value))
        except Exception:
            answer = pickle.dumps((False, traceback.format_exc()))
        pipe.send_bytes(answer)


def _end_in_time(creator: int, closing: threading.Event) -> None:
    """Interrupt a busy child when its parent has gone, and end one that takes too long to close.

    A fork of the parent keeps the parent's sentinel open. So this also watches ``creator``, which is the parent, or
    the fork server that ends with it.
    """
    parent = multiprocessing.parent_process()
    assert parent is not None
    while not closing.wait(1):
        if not parent.is_alive() or os.getppid() != creator:
            os.kill(os.getpid(), signal.SIGTERM)
            break
    time.sleep(CLOSE_SECONDS)
    os._exit(1)
