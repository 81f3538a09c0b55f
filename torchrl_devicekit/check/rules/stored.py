"""Rules for what is lost between the base env and the stored data: range, precision or the values themselves."""

from __future__ import annotations

import numpy as np
from gymnasium import Space, spaces
from torchrl.envs import DTypeCastTransform, Transform

from torchrl_devicekit.check.observe.events import RunEnded
from torchrl_devicekit.check.observe.structure import CASTS
from torchrl_devicekit.check.report import ReportBuilder, Severity
from torchrl_devicekit.check.rules.registry import register_rule
from torchrl_devicekit.core.arrays import FLOAT32_MAX, Array, describe_first
from torchrl_devicekit.core.keys import Key, as_path
from torchrl_devicekit.transforms import DoubleToFloat

# A change below this share of a value is the env's own rounding error.
_NOISE = 1e-13
# A change of this size is no rounding error in any usual unit.
_SIGNAL = 1e-5


@register_rule(RunEnded)
def check_emitted(report: ReportBuilder, event: RunEnded) -> None:
    """Check each float64 key that reaches a cast before any transform could rescale it."""
    branch, stored = event.branch, event.stored
    for key in event.transitions[0].after if event.transitions else ():
        values = [transition.after[key] for transition in event.transitions if key in transition.after]
        kept = stored[0].get(("next", *as_path(key))) if stored else None
        if not any(value.dtype == np.float64 for value in values) or (kept is not None and kept.dtype == np.float64):
            continue
        transforms = [] if branch is None else branch.transforms
        first = next((t for t in transforms if event.writes.touches(t, key) and not _only_moves(t)), None)
        if (first is None or isinstance(first, CASTS)) and len({value.shape for value in values}) == 1:
            _check_series(report, key, np.stack(values).astype(np.float64), event.location)


def _only_moves(transform: Transform) -> bool:
    return isinstance(transform, CASTS) and not isinstance(transform, (DTypeCastTransform, DoubleToFloat))


def _check_series(report: ReportBuilder, key: Key, series: Array, location: str | None) -> None:
    """Report overflow, and elements most of whose changes vanish. ``series`` has one row a step."""
    with np.errstate(over="ignore", invalid="ignore"):
        single = series.astype(np.float32)
        overflows = np.isinf(single) & np.isfinite(series)
        if overflows.any():
            step = int(np.argwhere(overflows)[0][0])
            found = f"{describe_first(np.asarray(series[step]), overflows[step])}, which float32 turns into inf"
            expected, fix = f"at most {FLOAT32_MAX:.2g}", _format_fix(key, "Rescale")
            report.add("overflow", key, found, expected, fix, location=location)
        double, single = series.reshape(len(series), -1), single.reshape(len(series), -1)
        change = np.abs(np.diff(double, axis=0))
        moved = (change > _NOISE * np.abs(double[1:])) & np.isfinite(single[1:])
        lost = moved & (single[1:] == single[:-1])
        needed = np.maximum(moved.sum(0) / 2, 3)
        serious = (lost & (change >= _SIGNAL)).sum(0) >= needed
        # A value that settles loses its last changes, and that is harmless: small ones count only if all are small.
        flat = np.ptp(single, axis=0) <= 8 * np.spacing(np.abs(single).max(0))
        collapsed = serious if serious.any() else (lost.sum(0) >= np.maximum(needed, len(change) / 2)) & flat
    if collapsed.any():
        element = int(np.flatnonzero(collapsed)[0])
        step = int(np.flatnonzero(lost[:, element])[0])
        index = tuple(int(i) for i in np.unravel_index(element, series.shape[1:]))
        place = f" at index {index[0] if len(index) == 1 else index}" if index else ""
        found = f"{double[step, element]} and {double[step + 1, element]}{place} are one number in float32"
        found += f", which hides {lost[:, element].sum()} of its {moved[:, element].sum()} changes"
        expected, fix = "distinct values that stay distinct", _format_fix(key, "Subtract the offset from")
        severity: Severity = "error" if serious.any() else "warning"
        report.add("precision-loss", key, found, expected, fix, severity=severity, location=location)


def _format_fix(key: Key, verb: str) -> str:
    other = "in a transform before the cast" if key == "reward" else "pass normalize_obs=True to make_env"
    return f"{verb} it in the env, or {other}."


# A finding with one of these codes already says why a stored value differs.
_CAUSES = ("reused-buffer", "action-mutated", "illegal-action", "overflow", "dtype-mismatch", "non-finite")


@register_rule(RunEnded)
def check_stored(report: ReportBuilder, event: RunEnded) -> None:
    """Compare each key that only casts have touched. Other transforms change values on purpose."""
    branch, stored = event.branch, event.stored
    are_aligned = bool(stored) and len(event.transitions) in (len(stored), len(stored) + 1)
    if branch is None or event.env_index is None or not are_aligned:
        if stored:
            report.note("The env's steps do not match the base env's one for one, so their data was not compared.")
        return
    for part in ("action", "after", "before"):
        for key in getattr(event.transitions[0], part):
            writers = [transform for transform in branch.transforms if event.writes.touches(transform, key)]
            if report.has(_CAUSES, key) or not all(isinstance(transform, CASTS) for transform in writers):
                continue
            name = ("next", *as_path(key)) if part == "after" else key
            for step, (transition, step_data) in enumerate(zip(event.transitions, stored, strict=False), 1):
                truth, value = getattr(transition, part).get(key), step_data.get(name)
                if truth is None or value is None or value.ndim < len(event.env_index):
                    continue
                own = np.asarray(value[event.env_index])
                if problem := _find_disagreement(own, truth, event.spaces.get(key), part == "action"):
                    cast = next((transform for transform in writers if isinstance(transform, DTypeCastTransform)), None)
                    _report(report, key, part, step, problem, cast if truth.dtype != value.dtype else None)
                    break


def _report(report: ReportBuilder, key: Key, part: str, step: int, problem: tuple[str, str], cast: object) -> None:
    if part == "action":
        found, expected = f"the base env received {problem[1]} at step {step}", f"the stored action, {problem[0]}"
        fix = "A plain cast truncates and wraps around. Use FloatAction, which rounds and clamps, as make_env does."
    else:
        found, expected = f"{problem[0]} was stored at step {step}", f"what the base env emitted, {problem[1]}"
        fix = "Cast it to a dtype that holds its values."
    if cast is None:
        fix = "Something between the base env and the policy writes into this key. Copy it first, or use make_env."
    report.add("wrong-data", key, found, expected, fix, transform=cast)


def _find_disagreement(stored: Array, truth: Array, space: Space | None, is_action: bool) -> tuple[str, str] | None:
    """Return the first stored value that differs from the true one by more than rounding, and that true one."""
    if isinstance(space, (spaces.Discrete, spaces.MultiDiscrete)):
        sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
        if stored.size == sizes.sum() != sizes.size:
            stored = np.array([part.argmax() for part in np.split(stored.ravel(), np.cumsum(sizes)[:-1])])
        if stored.size == truth.size and (stored.ravel() == truth.ravel() - np.ravel(space.start)).all():
            return None
    if stored.size != truth.size or "c" in (stored.dtype.kind, truth.dtype.kind):
        return None
    stored = stored.reshape(truth.shape)
    value = stored.astype(np.float64)
    if is_action and truth.dtype.kind != "f":
        if isinstance(space, spaces.Box):
            value = np.clip(value, space.low, space.high) if space.shape == value.shape else value
        wrong = np.abs(value - truth) > 0.5 + 1e-6 * np.abs(value)
    else:
        floats = [np.finfo(array.dtype) for array in (stored, truth) if array.dtype.kind == "f"]
        relative, absolute = max([0, *(f.eps for f in floats)]), max([0, *(f.tiny for f in floats)])
        wrong = ~np.isclose(value, truth.astype(np.float64), rtol=float(relative), atol=float(absolute), equal_nan=True)
    return (describe_first(stored, wrong), str(truth[wrong].flat[0].item())) if wrong.any() else None
