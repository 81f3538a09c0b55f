"""What the fork server runs as it starts. In any other process, importing this does nothing."""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import signal

_IS_SERVER = "TORCHRL_DEVICEKIT_FORK_SERVER"
#: For the server's environment. A fork cannot use CUDA if an import has asked the CUDA driver for devices.
VARIABLES = {_IS_SERVER: "1", "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}

_MODULES = ("torchrl.envs", "torchrl.objectives", "torchrl_devicekit.factory", "torchrl_devicekit.collect")


def _prepare_server() -> None:
    parent = os.getppid()
    gc.disable()
    for name in _MODULES:
        with contextlib.suppress(ImportError):  # A child that needs the module will report it.
            importlib.import_module(name)
    gc.freeze()  # A collection in a child would write to every object, and so copy the pages that they share.
    gc.enable()
    # The stock server outlives its parent while any fork of that lives. A timer, since a thread makes forking unsafe.
    signal.signal(signal.SIGALRM, lambda *_: os.getppid() == parent or os._exit(1))
    signal.setitimer(signal.ITIMER_REAL, 1, 1)


if os.environ.pop(_IS_SERVER, None):
    _prepare_server()
