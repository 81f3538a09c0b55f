"""Rules for memory that is changed after it has been handed over."""

from __future__ import annotations

from typing import Any

from torchrl_devicekit.check.observe.events import ActionsUsed, ArraysReread, OutputKept
from torchrl_devicekit.check.report import ReportBuilder, Severity
from torchrl_devicekit.check.rules.table import rule
from torchrl_devicekit.dtypes import Key, locate, to_array


@rule(ArraysReread)
def check_arrays_unchanged(report: ReportBuilder, event: ArraysReread) -> None:
    """Report a Gymnasium env that writes into its action, or into what it has returned."""
    severity: Severity = "warning" if event.guarded else "error"
    if event.are_actions:
        code, found = "action-mutated", "the env's step changed its argument"
        expected = "the action as the policy chose it, since the caller may store that very array"
        fix = "Work on a copy: write action = action * k or np.clip(action, ...), not *= or out=."
    else:
        code, found = "reused-buffer", "a value that the env had returned changed later"
        expected = "a new array at each step, since the caller may store it without a copy"
        fix = "Return a copy from reset and step, as in self.state.copy()."
    for key, value in event.then.items():
        if change := _difference(value, event.now.get(key)):
            report.add(code, key, f"{found}: {change}", expected, fix, severity=severity, location=event.location)


@rule(ActionsUsed)
def check_actions_unchanged(report: ReportBuilder, event: ActionsUsed) -> None:
    """Report a TorchRL env or a transform that writes into the stored action."""
    for key, change in _changes(event):
        if not report.has(["action-mutated"], key):
            writes = event.run.writes.latest.get(("_inv_call", key), ())
            culprit = next((write.transform for write in writes if write.before is write.after), None)
            report.add(
                "action-mutated",
                key,
                f"the step changed the stored action: {change}",
                "the action as the policy chose it",
                "Work on a copy: write action * k or action.clamp(...), not *= or clamp_.",
                transform=culprit,
                location=event.run.location("_step", culprit),
            )


@rule(OutputKept)
def check_output_unchanged(report: ReportBuilder, event: OutputKept) -> None:
    """Report a TorchRL env or a transform that writes into an earlier step's tensors."""
    for key, change in _changes(event):
        if not report.has(["reused-buffer"], key):
            culprit = event.run.writes.blame("_step", key, lambda _: False)
            report.add(
                "reused-buffer",
                key,
                f"a tensor that a step had returned changed later: {change}",
                "a new tensor at each step, since a rollout stores it without a copy",
                "Return a clone() of the state, or do not update it in place.",
                transform=culprit,
                location=event.run.location("_step", culprit),
            )


def _changes(event: ActionsUsed | OutputKept) -> list[tuple[Key, str]]:
    changes = {key: _difference(array, to_array(event.values[key])) for key, array in event.copies.items()}
    return [(key, change) for key, change in changes.items() if change]


def _difference(old: Any, new: Any) -> str | None:
    """How an array has changed, if it has."""
    if new is None or old.shape != new.shape:
        return "it is gone" if new is None else f"its shape {old.shape} became {new.shape}"
    changed = (old != new) & ((old == old) | (new == new))
    return f"{locate(old, changed)} became {new[changed].flat[0].item()}" if changed.any() else None
