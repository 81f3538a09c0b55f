"""The rule that finds float64 values which overflow or lose their changes in float32."""

from __future__ import annotations

import numpy as np
from torchrl.envs import DTypeCastTransform, Transform

from torchrl_devicekit.check.observe.events import RunEnded
from torchrl_devicekit.check.observe.structure import CASTS
from torchrl_devicekit.check.report import ReportBuilder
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
            report.add(
                "overflow", key, found, f"at most {FLOAT32_MAX:.2g}", _format_fix(key, "Rescale"), location=location
            )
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
        report.add(
            "precision-loss",
            key,
            f"{double[step, element]} and {double[step + 1, element]}{place} are one number in float32, "
            f"which hides {lost[:, element].sum()} of its {moved[:, element].sum()} changes",
            "distinct values that stay distinct",
            _format_fix(key, "Subtract the offset from"),
            severity="error" if serious.any() else "warning",
            location=location,
        )


def _format_fix(key: Key, verb: str) -> str:
    other = "in a transform before the cast" if key == "reward" else "pass normalize_obs=True to make_env"
    return f"{verb} it in the env, or {other}."
