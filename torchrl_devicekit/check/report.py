"""The report that a check returns, and the builder to which rules add their findings."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, get_args

from torchrl_devicekit.check.observe.definitions import locate_definition
from torchrl_devicekit.core.keys import Key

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


class ReportBuilder:
    """Collects findings. It keeps the first of each kind, since a fault that shows at every step is one fault."""

    def __init__(self, env_location: str | None) -> None:
        #: The ``file:line`` where the user builds the env. A finding that has no nearer line gets this one.
        self.env_location = env_location
        #: Where the user defines the policy, for findings about it.
        self.policy_location: str | None = None
        #: The point that the check has reached, in words. Each new finding is stamped with it.
        self.when = "while building the env"
        self.steps = 0
        self.episodes = 0
        self.notes: list[str] = []
        self._findings: dict[tuple[object, ...], Finding] = {}
        self._last_seen: dict[str, str] = {}

    @property
    def findings(self) -> list[Finding]:
        """Errors first, each group in the order that it was found."""
        return sorted(self._findings.values(), key=lambda finding: finding.severity != "error")

    def add(
        self,
        code: FindingCode,
        key: Key | None,
        found: str,
        expected: str,
        fix: str,
        *,
        severity: Severity = "error",
        transform: object = None,
        location: str | None = None,
        of_policy: bool = False,
    ) -> None:
        """Record a finding, unless one as severe is there for the same code, key and transform.

        The arguments are the fields of ``Finding``, except that ``transform`` is the object itself. Without a
        ``location``, the finding points at the transform or the env, or with ``of_policy`` at the policy.
        """
        if severity == "error":
            self._last_seen[code] = self.when
        name = None if transform is None else type(transform).__name__
        identity = (code, key, name, location if key is None else None)
        known = self._findings.get(identity)
        if known is None or (known.severity, severity) == ("warning", "error"):
            location = location or (
                self.policy_location if of_policy else locate_definition(transform) or self.env_location
            )
            self._findings[identity] = Finding(code, severity, key, name, location, found, expected, fix, self.when)

    def has(self, codes: Iterable[str], key: Key | None = None) -> bool:
        """Whether there is an error with one of ``codes``, for ``key`` if that is given."""
        errors = (finding for finding in self._findings.values() if finding.severity == "error")
        return any(finding.code in codes and key in (None, finding.key) for finding in errors)

    def just_found(self, code: FindingCode) -> bool:
        """Whether an error with ``code`` has shown at this very point of the check."""
        return self._last_seen.get(code) == self.when

    @contextlib.contextmanager
    def stamp(self, when: str) -> Iterator[None]:
        """Stamp the block's findings with ``when``, and then go back to the point that the check had reached."""
        reached, self.when = self.when, when
        try:
            yield
        finally:
            self.when = reached

    def note(self, text: str) -> None:
        """Add a remark that is not a fault, such as something that could not be checked."""
        if text not in self.notes:
            self.notes.append(text)
