"""The builder to which rules add their findings while a check runs."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator

from torchrl_devicekit.check.observe.definitions import locate_definition
from torchrl_devicekit.check.report.result import Finding, FindingCode, Severity
from torchrl_devicekit.core.keys import Key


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
