"""What a check returns, and how it reads."""

from __future__ import annotations

import dataclasses
import os
import textwrap
from dataclasses import dataclass
from typing import Any, Literal

Severity = Literal["error", "warning"]

#: Every code that a finding can have. They are stable; docs/check.md explains each.
CODES = (
    *("float64", "unsupported-dtype", "policy-dtype"),
    *("wrong-device", "numpy-on-device", "moved-env", "unshareable", "unsafe-copy", "policy-device"),
    *("missing-operator", "unsupported-operation", "thread-race"),
    *("dtype-mismatch", "shape-mismatch", "key-mismatch", "out-of-bounds"),
    *("non-finite", "overflow", "precision-loss"),
    *("reused-buffer", "action-mutated", "illegal-action", "wrong-data"),
    *("unknown-key", "bad-normaliser", "state-lost", "refused", "crash"),
)


@dataclass(frozen=True)
class Finding:
    """One fault. ``transform`` is a class name, ``location`` is ``file:line``, and ``when`` is its first showing."""

    code: str
    severity: Severity
    key: str | tuple[str, ...] | None
    transform: str | None
    location: str | None
    found: str
    expected: str
    fix: str
    when: str

    def __str__(self) -> str:
        subject = [repr(self.key)] * (self.key is not None) + [f"in {self.transform}"] * (self.transform is not None)
        lines = [f"{self.severity} [{self.code}] {' '.join(subject)}".rstrip() + f" ({self.when})"]
        if self.location:
            lines.append(f"  at:       {self.location.removeprefix(os.getcwd() + os.sep)}")
        for name, text in (("found", self.found), ("expected", self.expected), ("fix", self.fix)):
            first = f"  {name + ':':<10}"
            lines.append(
                textwrap.fill(
                    text,
                    110,
                    initial_indent=first,
                    subsequent_indent=" " * 12,
                    break_long_words=False,
                    break_on_hyphens=False,
                )
            )
        return "\n".join(lines)


@dataclass(frozen=True)
class Report:
    """All that a check found, errors first. ``notes`` say what it could not cover.

    >>> report = Report("Pendulum-v1", "mps", simulated=True, findings=[], steps=400, episodes=2, notes=[])
    >>> report.ok
    True
    """

    env: str
    device: str
    simulated: bool
    findings: list[Finding]
    steps: int
    episodes: int
    notes: list[str]

    @property
    def ok(self) -> bool:
        """Whether no finding is an error."""
        return all(finding.severity != "error" for finding in self.findings)

    def to_dict(self) -> dict[str, Any]:
        """The report as ``json.dumps`` takes it."""
        return {"ok": self.ok, **dataclasses.asdict(self)}

    def __bool__(self) -> bool:
        """``ok``, so that ``assert check_env(...)`` can fail."""
        return self.ok

    def __str__(self) -> str:
        errors = sum(finding.severity == "error" for finding in self.findings)
        place = f"{'simulated' if self.simulated else 'real'} {self.device}"
        verdict = (
            f"{'OK' if self.ok else 'FAILED'} on {place}: {_count(errors, 'error')}, "
            f"{_count(len(self.findings) - errors, 'warning')} in {_count(self.steps, 'step')} and "
            f"{_count(self.episodes, 'episode end')}."
        )
        notes = [
            *self.notes,
            *["A simulated device has the backend's refusals, not its kernels or speed."] * self.simulated,
        ]
        ending = "\n".join([*(f"note: {note}" for note in notes), verdict])
        return "\n\n".join([f"Checked {self.env} on {place}", *map(str, self.findings), ending])


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
