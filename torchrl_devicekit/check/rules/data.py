"""Rules that compare a TorchRL env's data and the policy's actions with their specs, at every step."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torchrl.data import TensorSpec
from torchrl.envs import VecNormV2

from torchrl_devicekit.check.observe.events import ActionsChosen, BatchCollected, EnvMethod, Output, Run
from torchrl_devicekit.check.observe.structure import CASTS
from torchrl_devicekit.check.report import FindingCode, ReportBuilder
from torchrl_devicekit.check.rules.bounds import NAN_FIX, find_outside_spec, has_shape, is_finite
from torchrl_devicekit.check.rules.registry import register_rule
from torchrl_devicekit.check.rules.specs import report_dtype
from torchrl_devicekit.core.arrays import Array, Arrays, describe_first
from torchrl_devicekit.core.dtypes import to_array
from torchrl_devicekit.core.keys import Key

Test = Callable[[torch.Tensor], bool]
_REDECLARE = "Make the spec and the data agree. A transform that changes a key must also transform its spec."


@register_rule(Output)
def check_output(report: ReportBuilder, event: Output) -> None:
    """After a reset or a step, check the set of keys, and each entry's dtype, shape, device and values."""
    run, hook = event.run, event.hook
    entries, specs = _EntryChecker(report, run, hook), run.outputs if hook == "_step" else run.observations
    for key in specs.keys() - event.values.keys():
        expected = f"every key of the specs after {hook[1:]}"
        entries.add("key-mismatch", key, lambda _: False, "no such key in the data", expected, _REDECLARE)
    for key, value in event.values.items():
        if key in specs:
            entries.check_form(key, value, specs[key])
            entries.check_values(key, event.copies, specs[key])
        elif hook == "_step" and key not in run.known:
            entries.check_undeclared(key, value)


@register_rule(BatchCollected)
def check_batch(report: ReportBuilder, event: BatchCollected) -> None:
    """Check the results in a collector's batch, one step at a time."""
    entries, dim = _EntryChecker(report, event.run, "_step"), len(event.run.env.batch_size)
    specs = {key: spec for key, spec in event.run.outputs.items() if key in event.values}
    for key, spec in specs.items():
        entries.check_form(key, event.values[key].select(dim, -1), spec)
    for arrays in zip(*(np.moveaxis(event.copies[key], dim, 0) for key in specs), strict=True):
        step = dict(zip(specs, map(np.asarray, arrays), strict=True))
        for key, spec in specs.items():
            entries.check_values(key, step, spec)


def _fill_padding(run: Run, key: Key, step: Arrays) -> Array:
    """Return an entry with legal values in place of the zeros that pad for absent agents."""
    array, bounds = step[key], run.bounds[key]
    mask = step.get((key[0], "mask")) if isinstance(key, tuple) else None
    if mask is None or bounds is None or array.shape != run.outputs[key].shape:
        return array
    if mask.dtype != bool or array.shape[: mask.ndim] != mask.shape:
        return array
    features = tuple(range(mask.ndim, array.ndim))
    padding = np.expand_dims(~mask & ~array.any(features), features)
    return np.where(padding, np.clip(array, *bounds), array)


class _EntryChecker:
    """Checks single entries, and blames the transform whose ``hook`` made one bad."""

    def __init__(self, report: ReportBuilder, run: Run, hook: EnvMethod) -> None:
        self.report, self.run, self.hook, self._blame = report, run, hook, partial(run.blame, hook)

    def check_form(self, key: Key, value: torch.Tensor, spec: TensorSpec) -> None:
        if value.dtype != spec.dtype:
            found, expected = str(value.dtype), f"{spec.dtype}, as its spec declares"
            self.add("dtype-mismatch", key, lambda t: t.dtype == value.dtype, found, expected, _REDECLARE)
            self._check_dtype(key, value)
        if not has_shape(value, spec):
            found, expected = f"shape {tuple(value.shape)}", f"shape {tuple(spec.shape)}, as its spec declares"
            self.add("shape-mismatch", key, lambda t: t.shape == value.shape, found, expected, _REDECLARE)
        if spec.device is not None and value.device.type != spec.device.type:
            found, expected = f"data on {value.device}", f"{spec.device}, as its spec declares"
            fix = "Create it with device=self.device, or on the device of the tensor that it comes from."
            self.add("wrong-device", key, lambda t: t.device == value.device, found, expected, fix)

    def check_values(self, key: Key, step: Arrays, spec: TensorSpec) -> None:
        array = _fill_padding(self.run, key, step)
        if not is_finite(array):
            culprit = self.run.writes.blame(self.hook, key, lambda t: not is_finite(to_array(t)))
            found = describe_first(array, ~np.isfinite(array))
            if isinstance(culprit, CASTS):
                fix = "Rescale it before the cast, as make_env(normalize_obs=True) does."
                self.report.add("overflow", key, f"{found} after the cast", "a value that fits its dtype", fix)
            elif not self.report.has(["non-finite"], key):
                self.report.add("non-finite", key, found, "finite numbers", NAN_FIX, **self._blame(culprit))
            elif isinstance(culprit, VecNormV2):
                fix = "Use NormalizeObservation, whose statistics survive a NaN."
                found = "one NaN has entered its statistics, so every later value is NaN"
                self.report.add("bad-normaliser", key, found, "finite statistics", fix, transform=culprit)
            return
        problem = find_outside_spec(spec, self.run.bounds[key], array)
        if problem and not self.report.has(["out-of-bounds"], key):
            fix = "Widen the spec, or clip the value. A transform that rescales a key must also transform its spec."

            def is_bad(tensor: torch.Tensor) -> bool:
                return find_outside_spec(spec, self.run.bounds[key], to_array(tensor)) is not None

            self.add("out-of-bounds", key, is_bad, *problem, fix)

    def check_undeclared(self, key: Key, value: torch.Tensor) -> None:
        self._check_dtype(key, value)
        if not (key if isinstance(key, str) else key[-1]).startswith("_"):
            culprit = self.run.writes.blame(self.hook, key, lambda _: True)
            found, fix = "a key that no spec declares", "Add it to the observation spec."
            expected = "a spec for it: batched envs and collectors drop or miss undeclared keys"
            self.report.add("key-mismatch", key, found, expected, fix, severity="warning", **self._blame(culprit))

    def _check_dtype(self, key: Key, value: torch.Tensor) -> None:
        culprit = self.run.writes.blame(self.hook, key, lambda t: t.dtype == value.dtype)
        report_dtype(self.report, self.run.device, key, value.dtype, "data", **self._blame(culprit))

    def add(self, code: FindingCode, key: Key, is_bad: Test, found: str, expected: str, fix: str) -> None:
        culprit = self.run.writes.blame(self.hook, key, is_bad)
        if culprit is not None or not self.report.has([code], key):
            self.report.add(code, key, found, expected, fix, **self._blame(culprit))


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
