"""The table from each type of event to its rules."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeVar

from torchrl_devicekit.check.report import ReportBuilder

_Rule = TypeVar("_Rule", bound=Callable[[ReportBuilder, Any], None])

RULES: defaultdict[type, list[Callable[[ReportBuilder, Any], None]]] = defaultdict(list)


def rule(*kinds: type) -> Callable[[_Rule], _Rule]:
    """Register a function of the report and an event, for events of these types. Rules run in this order."""

    def register(function: _Rule) -> _Rule:
        for kind in kinds:
            RULES[kind].append(function)
        return function

    return register


def apply(report: ReportBuilder, event: object) -> None:
    """Run the rules for ``event``."""
    for function in RULES[type(event)]:
        function(report, event)
