"""The report that a check returns, and its text."""

from __future__ import annotations

import dataclasses
import os
import textwrap
from dataclasses import dataclass
from typing import Any, Literal, get_args

Severity = Literal["error", "warning"]

#: Every code that a finding can have. They are stable; docs/check.md explains each.
FindingCode = Literal[
    "float64", "unsupported-dtype", "policy-dtype",
    "wrong-device", "numpy-on-device", "moved-env", "unshareable", "unsafe-copy", "policy-device",
    "missing-operator", "unsupported-operation", "thread-race",
    "dtype-mismatch", "shape-mismatch", "key-mismatch", "out-of-bounds",
    "non-finite", "overflow", "precision-loss",
    "reused-buffer", "action-mutated", "illegal-action", "wrong-data",
    "unknown-key", "bad-normaliser", "state-lost", "refused", "crash",
]  # fmt: skip
CODES: tuple[FindingCode, ...] = get_args(FindingCode)


@dataclass(frozen=True)
class Finding:
    """One fault that a check found.

    Args:
        code: The kind of fault, one of ``CODES``.
        severity: ``"error"`` if it crashes or corrupts data on this device, ``"warning"`` if it works here but is a
            hazard.
        key: The tensordict key or the name of the state at fault, or ``None``.
        transform: The class name of the transform at fault, or ``None``.
        location: The user's ``file:line``, or ``None`` if no code of theirs is involved.
        found: What happened. This text and the next two may change between releases.
        expected: What should have happened.
        fix: What to do about it.
        when: Where in the check it first showed, such as ``"at step 16"``.
    """

    code: FindingCode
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
        wrapper = textwrap.TextWrapper(110, subsequent_indent=" " * 12, break_long_words=False, break_on_hyphens=False)
        for name, text in (("found", self.found), ("expected", self.expected), ("fix", self.fix)):
            wrapper.initial_indent = f"  {name + ':':<10}"
            lines.append(wrapper.fill(text))
        return "\n".join(lines)


@dataclass(frozen=True)
class Report:
    """What ``check_env`` found. It is true if no finding is an error, and ``str`` gives its text.

    Args:
        env: The name of what was checked.
        device: The device that it was checked on.
        simulated: Whether that device was simulated.
        findings: The faults, errors first and then warnings. One that shows at every step is listed once.
        steps: The number of steps taken, in all runs.
        episodes: The number of episode ends seen, in all runs.
        notes: What the check could not cover.

    Example:
        >>> Report("Pendulum-v1", "mps", simulated=True, findings=[], steps=400, episodes=2, notes=[]).ok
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
        """Return the fields and ``ok`` as a dict that ``json.dumps`` takes."""
        return {"ok": self.ok, **dataclasses.asdict(self)}

    def __bool__(self) -> bool:
        """Return ``ok``, so that ``assert check_env(...)`` can fail."""
        return self.ok

    def __str__(self) -> str:
        errors = sum(finding.severity == "error" for finding in self.findings)
        place = f"{'simulated' if self.simulated else 'real'} {self.device}"
        found = f"{_format_count(errors, 'error')}, {_format_count(len(self.findings) - errors, 'warning')}"
        length = f"{_format_count(self.steps, 'step')} and {_format_count(self.episodes, 'episode end')}"
        verdict = f"{'OK' if self.ok else 'FAILED'} on {place}: {found} in {length}."
        notes = list(self.notes)
        if self.simulated:
            notes.append("A simulated device has the backend's refusals, not its kernels or speed.")
        ending = "\n".join([*(f"note: {note}" for note in notes), verdict])
        return "\n\n".join([f"Checked {self.env} on {place}", *map(str, self.findings), ending])


def _format_count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
