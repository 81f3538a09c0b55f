"""Rules for what a Gymnasium env declares, emits and receives."""

from __future__ import annotations

import numpy as np
from gymnasium import spaces

from torchrl_devicekit.check.observe.events import GymEnvMismatched, GymEnvReceived, GymEnvReturned, SpacesDeclared
from torchrl_devicekit.check.observe.gym_values import find_numeric_spaces
from torchrl_devicekit.check.report import ReportBuilder, Severity
from torchrl_devicekit.check.rules.bounds import NAN_FIX, find_outside_space, is_finite
from torchrl_devicekit.check.rules.registry import register_rule
from torchrl_devicekit.core.arrays import REDECLARE, Array, describe_first
from torchrl_devicekit.core.keys import Key
from torchrl_devicekit.errors import SPACE_FIX


@register_rule(SpacesDeclared)
def check_declared(report: ReportBuilder, event: SpacesDeclared) -> None:
    """Warn of dtypes that a float32 policy cannot use unless ``make_env`` converts them."""
    for name, space in (("action", event.actions), ("observation", event.observations)):
        for key, leaf in find_numeric_spaces(space, name).items():
            dtype = np.dtype(leaf.dtype)
            if isinstance(leaf, spaces.Box) and (dtype == np.float16 or (name == "action" and dtype.kind in "iu")):
                found = f"a Box of {dtype}" + (": a plain cast turns 0.9 into 0" if dtype.kind in "iu" else "")
                expected = "float32, which is what a policy computes in"
                fix = "Declare float32 and convert in the env, or use make_env, which converts safely."
                report.add("policy-dtype", key, found, expected, fix, severity="warning", location=event.location)


@register_rule(GymEnvReceived)
def check_received(report: ReportBuilder, event: GymEnvReceived) -> None:
    """Report an action that reaches the base env outside its space."""
    for key, value in event.values.items():
        space = event.spaces[key]
        if value.shape == space.shape and (problem := find_outside_space(space, value)):
            fix = "The wrapper or a transform misreads the action space. Build the env with make_env."
            report.add("illegal-action", key, f"the base env received {problem[0]}", problem[1], fix)


@register_rule(GymEnvMismatched)
def report_mismatch(report: ReportBuilder, event: GymEnvMismatched) -> None:
    """Report a value that lacks the structure of its space."""
    mismatch = event.mismatch
    report.add(mismatch.code, mismatch.key, mismatch.found, mismatch.expected, SPACE_FIX, location=event.location)


@register_rule(GymEnvReturned)
def check_returned(report: ReportBuilder, event: GymEnvReturned) -> None:
    """Compare each returned value with its space. One without a space must only be finite."""
    for key, value in event.values.items():
        if key in event.spaces:
            _check_observation(report, event, key)
        else:
            _check_finite(report, key, value, event.location)


def _check_observation(report: ReportBuilder, event: GymEnvReturned, key: Key) -> None:
    space, value, location = event.spaces[key], event.values[key], event.location
    shape, dtype = space.shape or (), np.dtype(space.dtype)
    if value.shape != shape:
        harmless = [size for size in value.shape if size != 1] == [size for size in shape if size != 1]
        severity: Severity = "warning" if harmless else "error"
        found, expected = f"shape {value.shape}", f"shape {shape}, as its space declares"
        report.add("shape-mismatch", key, found, expected, SPACE_FIX, severity=severity, location=location)
        if not harmless:
            return
        value = value.reshape(shape)
    finite = _check_finite(report, key, value, location)
    fractional = dtype.kind != "f" and value.dtype.kind == "f" and finite and bool((value != np.rint(value)).any())
    if fractional or (isinstance(space, spaces.Box) and value.dtype != dtype and key in event.typed):
        example = f" such as {describe_first(value, value != np.rint(value))}" if fractional else ""
        found, expected = f"{value.dtype}{example}", f"{dtype}, as its space declares"
        severity = "error" if fractional else "warning"
        report.add("dtype-mismatch", key, found, expected, REDECLARE, severity=severity, location=location)
    if finite and (problem := find_outside_space(space, value)):
        report.add("out-of-bounds", key, *problem, "Widen the space, or clip the value in the env.", location=location)


def _check_finite(report: ReportBuilder, key: Key, value: Array, location: str | None) -> bool:
    """Report NaN and inf, and return whether there is none."""
    if is_finite(value):
        return True
    found = describe_first(value, ~np.isfinite(value))
    report.add("non-finite", key, found, "finite numbers", NAN_FIX, location=location)
    return False
