"""Rules for TorchRL's own normalisers, which can be wrong without an error."""

from __future__ import annotations

import numpy as np
from torchrl.envs import ObservationNorm

from torchrl_devicekit.check.observe.events import StepsEnded
from torchrl_devicekit.check.report import ReportBuilder
from torchrl_devicekit.check.rules.registry import register_rule
from torchrl_devicekit.core.arrays import describe_first
from torchrl_devicekit.core.dtypes import to_array

_FIX = "Use make_env(normalize_obs=True), or torchrl_devicekit.NormalizeObservation."
_LEAST_STEPS = 40


@register_rule(StepsEnded)
def check_spread(report: ReportBuilder, event: StepsEnded) -> None:
    """Report a ``VecNormV2`` whose output is far narrower than 1."""
    for (transform, key), pairs in event.normalized.items():
        if len(pairs) < _LEAST_STEPS:
            continue
        given, made = map(np.stack, zip(*pairs, strict=True))
        half = len(given) // 2
        with np.errstate(invalid="ignore", over="ignore"):
            spread, late, result = (np.asarray(array.std(0)) for array in (given, given[half:], made[half:]))
            # Only where the input kept its spread, and where that is well above any epsilon.
            wrong = (late > spread / 2) & (late > 1e-2) & (result < 0.1)
        if wrong.any():
            found = f"a standard deviation of {describe_first(result.round(4), wrong)} after normalising"
            expected = "about 1: its variance is wrong for data whose mean is far from 0"
            report.add("bad-normaliser", key, found, expected, _FIX, severity="warning", transform=transform)


@register_rule(StepsEnded)
def check_gain(report: ReportBuilder, event: StepsEnded) -> None:
    """Report an ``ObservationNorm`` that divides by its epsilon."""
    for transform in event.transforms:
        if isinstance(transform, ObservationNorm) and transform.initialized:
            scale = np.abs(to_array(transform.scale))
            with np.errstate(divide="ignore"):
                gain = np.asarray(1 / scale if transform.standard_normal else scale)
            if (extreme := gain >= 0.99 / transform.eps).any():
                found = f"a gain of {describe_first(gain, extreme)}, from an element that was constant in init_stats"
                expected = "a gain of 1 there: the first change in that element will swamp the policy"
                key = transform.in_keys[0]
                report.add("bad-normaliser", key, found, expected, _FIX, severity="warning", transform=transform)
