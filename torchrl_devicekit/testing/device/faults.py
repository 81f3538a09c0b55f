"""Faults that the simulated device finds. They are raised at once, or logged under ``--keep-going``."""

from __future__ import annotations

import json
import os
import threading
import uuid
from collections import Counter
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import Any

from torchrl_devicekit.errors import Code, DeviceKitError
from torchrl_devicekit.testing.device.locations import called_by_autograd, find_running_line

__tracebackhide__ = True


@dataclass(frozen=True)
class Fault:
    """One thing that would go wrong on hardware, at the user's ``file:line``."""

    code: Code
    found: str
    fix: str
    location: str


def get_fault(error: BaseException) -> Fault | None:
    """Return the fault that ``error`` stands for, or ``None`` if the simulated device did not raise it."""
    fault = vars(error).get("fault")
    return fault if isinstance(fault, Fault) else None


class Faults:
    """Raises each fault. If it has a ``log``, it writes the fault there and returns, and the caller repairs it."""

    def __init__(self) -> None:
        self.log: FaultLog | None = None
        self._has_moved_operands = False

    def refuse(
        self, code: Code, error: Exception, fix: str, *, found: str | None = None, repairable: bool = True
    ) -> None:
        """Handle a call that hardware refuses with ``error``. ``found`` is a shorter text for the log."""
        fault = Fault(code, found or f"{type(error).__name__}: {error}", fix, find_running_line())
        self._handle(fault, error, repairable)

    def report(self, code: Code, found: str, fix: str, location: str | None = None) -> None:
        """Handle a call that hardware gets wrong without an error."""
        self._handle(Fault(code, found, fix, location or find_running_line()), DeviceKitError(f"{found} {fix}"), True)

    def _handle(self, fault: Fault, error: Any, repairable: bool) -> None:
        if self.log is not None and not self._is_repeated_by_autograd(fault):
            self.log.add(fault)
            self._has_moved_operands |= fault.code == "wrong-device"
        if self.log is None or not repairable:
            error.code, error.key, error.fault = fault.code, None, fault
            raise error

    def _is_repeated_by_autograd(self, fault: Fault) -> bool:
        """Whether a derivative has met the same host tensor that was reported and moved in the forward pass."""
        return self._has_moved_operands and fault.code == "wrong-device" and called_by_autograd()


class FaultLog:
    """A folder with a file for each process, written as the faults happen, since a worker may be killed.

    A line is a new fault as a JSON list, or the number of an earlier one.
    """

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._pid: int | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return FaultLog, (self.folder,)

    def add(self, fault: Fault) -> None:
        if self._pid != os.getpid():
            self._path = Path(self.folder, uuid.uuid4().hex)
            self._numbers: dict[Fault, int] = {}
            self._lock = threading.Lock()
            self._pid = os.getpid()
        with self._lock, self._path.open("a", encoding="utf-8") as file:
            file.write(f"{json.dumps(self._numbers.get(fault, astuple(fault)))}\n")
            self._numbers.setdefault(fault, len(self._numbers))

    def read(self) -> Counter[Fault]:
        """Return how often each fault has happened, in the order in which each process first met them.

        Faults at the same line with the same fix count as one, which keeps the text of the first.
        """
        counts: Counter[Fault] = Counter()
        firsts: dict[Fault, Fault] = {}
        for path in sorted(Path(self.folder).iterdir(), key=os.path.getmtime):
            known: list[Fault] = []
            with path.open(encoding="utf-8") as file:
                for entry in (json.loads(line) for line in file if line.endswith("\n")):
                    if isinstance(entry, list):
                        fault = Fault(*entry)
                        known.append(firsts.setdefault(replace(fault, found=""), fault))
                    counts[known[-1 if isinstance(entry, list) else entry]] += 1
        return counts
