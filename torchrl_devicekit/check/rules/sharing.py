"""Rules for memory that is changed after it has been handed over."""

from __future__ import annotations

from torchrl_devicekit.check.observe.events import ActionsUsed, ArraysReread, OutputKept
from torchrl_devicekit.check.report import FindingCode, ReportBuilder, Severity
from torchrl_devicekit.check.rules.registry import register_rule
from torchrl_devicekit.core.arrays import Array, describe_first
from torchrl_devicekit.core.dtypes import to_array

# By code: what was found, what was expected, and the fix.
_OF_ARRAYS = {
    "action-mutated": (
        "the env's step changed its argument",
        "the action as the policy chose it, since the caller may store that very array",
        "Work on a copy: write action = action * k or np.clip(action, ...), not *= or out=.",
    ),
    "reused-buffer": (
        "a value that the env had returned changed later",
        "a new array at each step, since the caller may store it without a copy",
        "Return a copy from reset and step, as in self.state.copy().",
    ),
}
_OF_TENSORS = {
    "action-mutated": (
        "the step changed the stored action",
        "the action as the policy chose it",
        "Work on a copy: write action * k or action.clamp(...), not *= or clamp_.",
    ),
    "reused-buffer": (
        "a tensor that a step had returned changed later",
        "a new tensor at each step, since a rollout stores it without a copy",
        "Return a clone() of the state, or do not update it in place.",
    ),
}


@register_rule(ArraysReread)
def check_arrays_unchanged(report: ReportBuilder, event: ArraysReread) -> None:
    """Report a Gymnasium env that writes into its action, or into what it has returned."""
    severity: Severity = "warning" if event.caller_copies else "error"
    code: FindingCode = "action-mutated" if event.are_actions else "reused-buffer"
    found, expected, fix = _OF_ARRAYS[code]
    for key, value in event.then.items():
        if change := _describe_change(value, event.now.get(key)):
            report.add(code, key, f"{found}: {change}", expected, fix, severity=severity, location=event.location)


@register_rule(ActionsUsed, OutputKept)
def check_tensors_unchanged(report: ReportBuilder, event: ActionsUsed | OutputKept) -> None:
    """Report a TorchRL env or a transform that writes into the stored action, or into an earlier step's tensors."""
    are_actions, writes = isinstance(event, ActionsUsed), event.run.writes
    code: FindingCode = "action-mutated" if are_actions else "reused-buffer"
    found, expected, fix = _OF_TENSORS[code]
    for key, array in event.copies.items():
        change = _describe_change(array, to_array(event.values[key]))
        if change and not report.has([code], key):
            in_place = (w.transform for w in writes.latest.get(("_inv_call", key), ()) if w.before is w.after)
            culprit = next(in_place, None) if are_actions else writes.blame("_step", key, lambda _: False)
            report.add(code, key, f"{found}: {change}", expected, fix, **event.run.blame("_step", culprit))


def _describe_change(old: Array, new: Array | None) -> str | None:
    """Return how an array has changed, or ``None`` if it has not."""
    if new is None or old.shape != new.shape:
        return "it is gone" if new is None else f"its shape {old.shape} became {new.shape}"
    changed = (old != new) & ((old == old) | (new == new))
    return f"{describe_first(old, changed)} became {new[changed].flat[0].item()}" if changed.any() else None
