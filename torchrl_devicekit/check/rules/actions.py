"""The rule that compares the policy's actions with their specs."""

from __future__ import annotations

import numpy as np

from torchrl_devicekit.check.observe.events import ActionsChosen
from torchrl_devicekit.check.report import ReportBuilder
from torchrl_devicekit.check.rules.bounds import find_outside_spec, has_shape, is_finite
from torchrl_devicekit.check.rules.registry import register_rule
from torchrl_devicekit.core.arrays import describe_first
from torchrl_devicekit.core.keys import Key


@register_rule(ActionsChosen)
def check_actions(report: ReportBuilder, event: ActionsChosen) -> None:
    """Report an action that is missing, misshapen, NaN, out of bounds or of another dtype."""
    run = event.run

    def report_illegal(key: Key, found: str, expected: str, fix: str) -> None:
        if run.sampled:
            found = f"the action spec's own sample: {found}"
            fix = "Give the spec finite bounds that float32 can hold, or use make_env, whose specs sample legally."
        if run.sampled or not report.has(["non-finite"]):
            report.add("illegal-action", key, found, expected, fix, of_policy=not run.sampled)

    for key, spec in run.actions.items():
        if key not in event.values:
            report_illegal(key, "the policy did not write it", f"the keys {list(run.actions)}", "Add it to out_keys.")
            continue
        value, array = event.values[key], event.copies[key]
        if not has_shape(value, spec):
            found, expected = f"shape {tuple(value.shape)}", f"shape {tuple(spec.shape)}"
            report_illegal(key, found, expected, "Size the policy's output from env.action_spec.")
        elif not is_finite(array):
            fix = "The policy has diverged or was given a NaN: check its inputs and weights."
            report_illegal(key, describe_first(array, ~np.isfinite(array)), "finite numbers", fix)
        elif problem := find_outside_spec(spec, run.bounds[key], array):
            fix = "Bound the policy's output, as TanhNormal, OneHotCategorical or safe=True do."
            report_illegal(key, *problem, fix)
        elif value.dtype != spec.dtype and value.is_floating_point():
            found, expected = f"the policy wrote {value.dtype}", f"{spec.dtype}, as the spec declares"
            fix = "Make the policy produce the spec's dtype, or let make_env convert it."
            report.add("dtype-mismatch", key, found, expected, fix, severity="warning", of_policy=not run.sampled)
