"""The two hooks through which ``devicekit compare`` counts the frames of our envs and collectors.

That command names a log file in a variable before it starts a script. Only then is its counter loaded, from ``cli``.
"""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable
from typing import Any, TypeVar

LOG_VARIABLE = "TORCHRL_DEVICEKIT_FRAME_LOG"

_Method = TypeVar("_Method", bound=Callable[..., Any])
_log = importlib.import_module("torchrl_devicekit.cli.frame_log") if os.environ.get(LOG_VARIABLE) else None


def count_frames(method: _Method) -> _Method:
    """Decorate a method of an env or a collector that returns a tensordict of new frames, alone or first in a tuple."""
    return method if _log is None else _log.wrap_method(method, os.environ[LOG_VARIABLE])


def restart_clock() -> None:
    """Count all up to the end of the next iteration as start-up, because the script is not yet doing its real work."""
    if _log is not None:
        _log.restart_clock()
