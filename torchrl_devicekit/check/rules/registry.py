"""The registry of rules, by the type of event that they look at."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeVar

from torchrl_devicekit.check.report import ReportBuilder

_Rule = TypeVar("_Rule", bound=Callable[[ReportBuilder, Any], None])

RULES: defaultdict[type, list[Callable[[ReportBuilder, Any], None]]] = defaultdict(list)


def register_rule(*kinds: type) -> Callable[[_Rule], _Rule]:
    """Return a decorator that registers ``rule(report, event)`` for these event types. Rules run in that order."""

    def register(function: _Rule) -> _Rule:
        for kind in kinds:
            RULES[kind].append(function)
        return function

    return register


def apply_rules(report: ReportBuilder, event: object) -> None:
    """Run the rules for ``event``."""
    for function in RULES[type(event)]:
        function(report, event)
