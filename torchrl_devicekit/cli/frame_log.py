"""The log of frames that a script writes under ``devicekit compare``. ``core.frame_counter`` calls in here."""

from __future__ import annotations

import functools
import json
import multiprocessing
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from torchrl_devicekit.core.host_only import stays_on_host

_SECONDS_BETWEEN_ENTRIES = 0.02


@dataclass
class Entry:
    """One line of the log, as JSON. It is written as a call begins, so the time between two spans whole iterations."""

    #: By ``time.monotonic``, which all processes share.
    time: float
    #: The frames that this thread has made since its last entry, by the type of their env's device.
    frames: dict[str, int]
    #: Whether all up to here is start-up.
    is_startup: bool
    threads: int
    #: Whether a child process wrote it, such as one of a stock ``ParallelEnv``.
    is_child: bool = False


class _Tally(threading.local):
    """What one thread has not yet written."""

    def __init__(self) -> None:
        self.frames: Counter[str] = Counter()
        self.written_at = 0.0
        self.is_in_call = self.has_startup = False
        #: How many of the coming calls have start-up before them.
        self.startup_calls = 0


_tally = _Tally()
_known_lines: set[tuple[str, int]] = set()


def wrap_method(method: Callable[..., Any], path: str) -> Callable[..., Any]:
    """Return ``method``, counting its frames in the log at ``path``.

    Only the outermost such call counts, so each frame counts once. Our child processes count nothing: their frames
    count when the learner gets them.
    """

    @functools.wraps(method)
    def counting(owner: Any, *args: Any, **kwargs: Any) -> Any:
        if _tally.is_in_call or stays_on_host():
            return method(owner, *args, **kwargs)
        caller = sys._getframe(1)
        _begin_call(path, (caller.f_code.co_filename, caller.f_lineno))
        _tally.is_in_call = True
        try:
            result = method(owner, *args, **kwargs)
        finally:
            _tally.is_in_call = False
        env: Any = owner if isinstance(owner, torch.nn.Module) else owner.env  # An env is a module.
        device: torch.device | None = env.device
        _tally.frames[device.type if device else "cpu"] += (result[0] if type(result) is tuple else result).numel()
        return result

    return counting


def restart_clock() -> None:
    """Count all up to the end of the next iteration as start-up, because the script is not yet doing its real work."""
    _tally.startup_calls = 2


def read_log(log: Path) -> list[Entry]:
    """Return the entries that have been written whole, in the order of their times."""
    lines = log.read_text(encoding="utf-8").split("\n")[:-1]
    return sorted((Entry(**json.loads(line)) for line in lines), key=lambda entry: entry.time)


def _begin_call(path: str, line: tuple[str, int]) -> None:
    if line not in _known_lines:  # A loop's first iteration builds caches and optimiser state.
        _known_lines.add(line)
        restart_clock()
    if _tally.startup_calls:
        _tally.startup_calls -= 1
        _tally.has_startup = True
    if (now := time.monotonic()) - _tally.written_at >= _SECONDS_BETWEEN_ENTRIES:
        is_child = multiprocessing.parent_process() is not None
        entry = Entry(now, dict(_tally.frames), _tally.has_startup, torch.get_num_threads(), is_child)
        with open(path, "a", encoding="utf-8") as log:
            log.write(f"{json.dumps(asdict(entry))}\n")
        _tally.frames.clear()
        _tally.written_at, _tally.has_startup = now, False
