"""Where the rules write while a check runs."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator

from torchrl_devicekit.check.observe.definitions import definition
from torchrl_devicekit.check.report.result import Finding, Severity
from torchrl_devicekit.core.dtypes import Key


class ReportBuilder:
    """Keeps the first finding of each kind: a fault that shows at every step is still one fault."""

    def __init__(self, home: str | None) -> None:
        #: The user's line to name when none is nearer: where the env is built.
        self.home = home
        #: The same for the policy's faults.
        self.policy_home: str | None = None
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
        code: str,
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
        """Record a finding, unless one as severe is there for the same code, key and transform."""
        if severity == "error":
            self._last_seen[code] = self.when
        name = None if transform is None else type(transform).__name__
        identity = (code, key, name, location if key is None else None)
        known = self._findings.get(identity)
        if known is None or (known.severity, severity) == ("warning", "error"):
            location = location or (self.policy_home if of_policy else definition(transform) or self.home)
            self._findings[identity] = Finding(code, severity, key, name, location, found, expected, fix, self.when)

    def has(self, codes: Iterable[str], key: Key | None = None, severity: Severity | None = "error") -> bool:
        """Whether there is a finding with one of ``codes``. ``None`` matches any key or severity."""
        return any(
            finding.code in codes and key in (None, finding.key) and severity in (None, finding.severity)
            for finding in self._findings.values()
        )

    def just_found(self, code: str) -> bool:
        """Whether an error with ``code`` has shown at this very point of the check."""
        return self._last_seen.get(code) == self.when

    @contextlib.contextmanager
    def at(self, when: str) -> Iterator[None]:
        """Date the block's findings ``when``, and then go back to the point that the check had reached."""
        reached, self.when = self.when, when
        try:
            yield
        finally:
            self.when = reached

    def note(self, text: str) -> None:
        """Record something that is no fault."""
        if text not in self.notes:
            self.notes.append(text)
