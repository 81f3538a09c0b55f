"""How a child process starts: on Linux as a fork of a server that has imported torch, elsewhere by ``spawn``.

Importing torch and TorchRL takes seconds and hundreds of megabytes, which the server's children share. The server is
``multiprocessing``'s, but an instance of our own, so the program's start method, preload list and server are untouched.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import multiprocessing.context
import os
import signal
import sys
import threading
from multiprocessing import forkserver, reduction, spawn, util
from typing import Any

from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.processes import preload
from torchrl_devicekit.processes.pickling import Call
from torchrl_devicekit.processes.serving import CLOSE_SECONDS

if sys.platform != "win32":
    import resource

_FILES_PER_CHILD = 3
#: For what starting a child opens for a moment, and for what the program opens after its limit has been raised.
_SPARE_FILES, _HEADROOM = 16, 256

_starting = threading.Lock()


class Process(multiprocessing.context.SpawnProcess):
    """A spawned process to the program: it imports the main module, and inherits none of the parent's objects."""

    @staticmethod
    def _Popen(process_obj: multiprocessing.process.BaseProcess) -> Any:
        _require_files(_SPARE_FILES // 2)  # The server dies if this process runs out of them while it asks for a child.
        if sys.platform == "linux" and not _import_starts_cuda():  # Forking is unsafe on macOS.
            # The server takes at most 250 files for a child, and needs a short path for its socket. Spawning does not.
            with contextlib.suppress(OSError, ValueError):
                return _Fork(process_obj)
        return multiprocessing.context.SpawnProcess._Popen(process_obj)

    def close(self) -> None:
        """Wait for the child first. TorchRL calls this right after ``terminate()``, while the child closes its env."""
        if not self._closed and self.is_alive():  # type: ignore[attr-defined]
            self.join(CLOSE_SECONDS)
            self.kill()
            self.join()
        super().close()


def require_room(children: int) -> None:
    """Raise unless this process can start that many children. Its limit on open files is raised where that helps."""
    if multiprocessing.current_process().daemon:
        raise DeviceKitError(
            "parallel=True and workers start processes, which a daemonic process, such as a worker of a "
            "multiprocessing.Pool, may not. Leave them out here, or use concurrent.futures.ProcessPoolExecutor."
        )
    _require_files(children * _FILES_PER_CHILD + _SPARE_FILES)


def _require_files(count: int) -> None:
    if sys.platform == "win32":
        return
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = soft + count  # If no file is left with which to list the others.
    with contextlib.suppress(OSError):
        needed = len(os.listdir("/dev/fd")) + count
    if needed > soft != resource.RLIM_INFINITY:
        wanted = needed + _HEADROOM
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard if needed <= hard < wanted else wanted, hard))
        except (ValueError, OSError):
            raise DeviceKitError(
                f"The child processes need {needed} open files here, but the limit is {soft} and cannot be raised that "
                f"far. Raise it with `ulimit -n {wanted}`, or start fewer processes: parallel=N shares envs among N."
            ) from None


def _import_starts_cuda() -> bool:
    """Whether importing TorchRL would start the CUDA driver in the server, after which no fork of it can use CUDA.

    TorchRL counts the GPUs as it is imported, and torch asks the driver where NVML cannot tell, as for a MIG device.
    """
    if "MIG-" in os.environ.get("CUDA_VISIBLE_DEVICES", ""):
        return True
    compat = sys.modules.get("torchrl_devicekit.compat.torch_compat")  # Without torch here, there is none to ask.
    return compat is not None and compat.needs_driver_to_count_gpus()


def register_start_method() -> str:
    """Return a start method's name that stands for :class:`Process`, for a library that takes only a name."""
    contexts = multiprocessing.context._concrete_contexts  # type: ignore[attr-defined]
    contexts.setdefault(__name__, _Context())
    return _StartMethod(__name__)


class _Context(multiprocessing.context.SpawnContext):
    Process = Process


class _StartMethod(str):
    def __reduce__(self) -> tuple[object, ...]:
        return register_start_method, ()  # The process that unpickles the name must know it too.


if sys.platform == "linux":
    from multiprocessing import popen_forkserver

    class _Fork(popen_forkserver.Popen):
        """The stock class can only use the program's server."""

        _fds: list[int]

        def _launch(self, process: Process) -> None:
            preparation = spawn.get_preparation_data(process.name)
            multiprocessing.context.set_spawning_popen(self)
            try:
                streams = {number: reduction.DupFd(number) for number in (1, 2)}
                # First, so that it runs before the child imports the main module.
                first = {"catch_up": Call(_catch_up, dict(os.environ), streams, os.sched_getaffinity(0))}
                message = b"".join(map(reduction.ForkingPickler.dumps, (first | preparation, process)))
            finally:
                multiprocessing.context.set_spawning_popen(None)
            with _starting:
                self.sentinel, pipe = _run_server().connect_to_new_process(self._fds)
            # The pipe stays open: its other end is the child's sentinel for this process.
            self.finalizer = util.Finalize(self, util.close_fds, (pipe, self.sentinel))  # type: ignore[attr-defined]
            with open(pipe, "wb", closefd=False) as file:
                file.write(message)
            self.pid = forkserver.read_signed(self.sentinel)


@functools.cache
def _get_server(pid: int) -> forkserver.ForkServer:
    """One for each process, since a forked copy of the program cannot use its parent's."""
    server = forkserver.ForkServer()
    server.set_forkserver_preload([preload.__name__])
    return server


def _run_server() -> forkserver.ForkServer:
    """Start the server unless it is running. Before Python 3.12.8, only its environment can give it our path."""
    server = _get_server(os.getpid())
    path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    variables = {"PYTHONPATH": path, "PYTHONSAFEPATH": "1", **preload.VARIABLES}
    try:
        for name, value in variables.items():
            os.putenv(name, value)  # Leaves os.environ as it is.
        server.ensure_running()
        if sys.platform == "linux":  # It keeps a file for each child, and our limit may have grown since it started.
            limits = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.prlimit(server._forkserver_pid, resource.RLIMIT_NOFILE, limits)  # type: ignore[attr-defined]
    finally:
        for name in variables:
            os.putenv(name, os.environ[name]) if name in os.environ else os.unsetenv(name)
    return server


def _catch_up(environment: dict[str, str], streams: dict[int, Any], cores: set[int]) -> None:
    """Give a new fork what a spawned child would have. ``multiprocessing`` sets ``sys.path`` and the working folder."""
    os.environ.clear()
    os.environ.update(environment)
    for number, stream in streams.items():
        os.dup2(descriptor := stream.detach(), number)
        os.close(descriptor)
    if sys.platform == "linux":
        os.sched_setaffinity(0, cores)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    importlib.invalidate_caches()
    # All forks have the server's state of these. Python reseeds its own generator.
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()
