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
import traceback
from multiprocessing.connection import Connection

from torchrl_devicekit.core.host_only import stay_on_host
from torchrl_devicekit.processes import pickling

#: As a message to a child, "close"; as its answer, ``None``. Any other answer is a pickled ``(succeeded, value)``.
EMPTY = b""


def serve(pipe: Connection) -> None:
    """The main function of a child."""
    _set_up_child()
    with contextlib.suppress(EOFError, ConnectionError):  # The parent has gone.
        pipe.send_bytes(EMPTY)
        _answer_calls(pipe)
    atexit._run_exitfuncs()  # A fork would skip them, and an env may stop its simulator in one.


def keep_to_one_cpu() -> None:
    """Make every device name mean the CPU in this process, and give torch one thread, without importing it."""
    stay_on_host()
    if "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(1)
    else:
        os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1")  # Torch reads these, if the env imports it.


def _answer_calls(pipe: Connection) -> None:
    served = None
    while message := pipe.recv_bytes():
        try:
            if served is None:
                served, value = pickle.loads(message)(), None
            else:
                method, arguments = pickle.loads(message)
                value = getattr(served, method)(*arguments)
            answer = EMPTY if value is None else pickling.dumps((True, value))
        except Exception:
            answer = pickle.dumps((False, traceback.format_exc()))
        pipe.send_bytes(answer)
    if served is not None:
        served.close()


def _set_up_child() -> None:
    # Ctrl-C reaches the whole process group; the parent decides what becomes of its children.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, args=(os.getppid(),), daemon=True).start()
    # Lets an env start processes of its own.
    multiprocessing.current_process().daemon = False
    keep_to_one_cpu()


def _end_with_parent(creator: int) -> None:
    """A busy child would notice its closed pipe only after its work, and a stuck one never.

    A fork of the parent keeps the parent's sentinel open. So this also watches ``creator``, which is the parent, or
    the fork server that ends with it.
    """
    parent = multiprocessing.parent_process()
    assert parent is not None
    while parent.is_alive() and os.getppid() == creator:
        parent.join(1)
    os._exit(1)
