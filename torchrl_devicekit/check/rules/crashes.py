"""The rule that turns an exception into a finding: what kind of fault it is, whose it is, and how to fix it."""

from __future__ import annotations

import re
from collections.abc import Callable

from torchrl.envs import ObservationNorm, TransformedEnv

from torchrl_devicekit.check.observe.crash import Crash, format_message
from torchrl_devicekit.check.observe.definitions import locate_gym_method
from torchrl_devicekit.check.observe.structure import CASTS, unwrap
from torchrl_devicekit.check.report import FindingCode, ReportBuilder
from torchrl_devicekit.check.rules.device_crashes import (
    choose_float64_fix,
    explain_mixed,
    find_float64_keys,
    find_gym_keys,
    find_misplaced,
)
from torchrl_devicekit.check.rules.registry import register_rule
from torchrl_devicekit.check.rules.specs import KEY_FIX
from torchrl_devicekit.core.keys import Key
from torchrl_devicekit.env import DeviceEnv
from torchrl_devicekit.errors import ACTION_FIX, SPACE_FIX
from torchrl_devicekit.testing.device import operators
from torchrl_devicekit.transforms import DeviceCast
from torchrl_devicekit.transforms.chain import is_env_cast

# Findings about a value, which also say why the package then refused it.
_VALUE_CODES = ("dtype-mismatch", "shape-mismatch", "key-mismatch", "out-of-bounds", "overflow", "illegal-action")

# By the code of the package's own error: what was expected, and the fix. Its message has the particulars.
_REFUSALS: dict[str, tuple[str, str]] = {
    "bad-action": ("an action that fits its spec", ACTION_FIX),
    "bad-key": ("a key that exists, with a name of its own", "Rename it in the env, or correct where it is named."),
    "bad-space": ("a space with a fixed layout in tensors", "Wrap the env to give it one."),
    "bad-value": ("a value that fits what the env declares", SPACE_FIX),
    "gym-api": (
        "(observation, info) from reset, and (observation, reward, terminated, truncated, info) from step",
        "Port the env to Gymnasium's API.",
    ),
    "not-simulated": ("work that the simulated device can imitate", "Check without it, or on real hardware."),
    "overflow": ("a value that fits", "Rescale it before the cast, as make_env(normalize_obs=True) does."),
    "unsupported-dtype": ("a dtype that the device holds", "Convert it on the host, as make_env does."),
    "refused": ("an env that torchrl_devicekit supports", "Change the env, or how it is built, as that message says."),
}
# By the code of a hazard: what was expected, and the fix where hardware raises it and so names none.
_HAZARDS: dict[FindingCode, tuple[str, str]] = {
    "thread-race": ("one thread at a time on MPS", "Have the threads share a lock."),
    "unsafe-copy": ("a copy that the device gets right", "Download it whole with .cpu(), and go on from there."),
    "unsupported-operation": ("a call that this backend's kernel takes", "Do as that message says, or use the CPU."),
}


@register_rule(Crash)
def explain(report: ReportBuilder, crash: Crash) -> None:
    """Add the finding that a crash amounts to, unless an earlier one says why it happened."""
    try:
        next(explainer for applies, explainer in EXPLAINERS if applies(report, crash))(report, crash)
    except Exception:  # A crash may leave its objects half built, so that reading them fails too.
        _add_crash(report, crash, None)


def _add(
    report: ReportBuilder,
    crash: Crash,
    code: FindingCode,
    key: Key | None,
    expected: str,
    fix: str,
    found: str | None = None,
) -> None:
    """Add a finding at the user's line that raised, or else at their ``step`` or ``reset`` whose result was refused."""
    location = crash.location
    if location is None and crash.transform is None and (crash.resetting or {"step", "_step"} & {*crash.functions}):
        location = locate_gym_method(crash.gym_env, "reset" if crash.resetting else "step")
    found = found or crash.found
    report.add(code, key, found, expected, fix, transform=crash.transform, location=location, of_policy=crash.in_policy)


def _add_crash(report: ReportBuilder, crash: Crash, key: Key | None) -> None:
    whose = "policy" if crash.in_policy else "env"
    fix = f"Correct the {whose} at that line." if crash.location else f"Correct how the {whose} is built."
    _add(report, crash, "crash", key, f"no exception from the {whose}", fix)


def _moved_float64(report: ReportBuilder, crash: Crash) -> bool:
    is_dtype = crash.code in ("float64", "unsupported-dtype") or "float64" in crash.upstream_text
    return is_dtype and not crash.by_user and not report.has(["float64"])


def _was_moved(report: ReportBuilder, crash: Crash) -> bool:
    """Whether the crash happened because ``env.to(device)`` also moved the parts that belong on the host."""
    if crash.in_policy or not isinstance(crash.moved, TransformedEnv) or isinstance(crash.moved, DeviceEnv):
        return False
    transforms = unwrap(crash.moved)[1]
    return (
        crash.code not in ("missing-operator", *_HAZARDS)
        and any(isinstance(transform, CASTS) for transform in transforms)
        and (_moved_float64(report, crash) or any(map(is_env_cast, transforms)) or crash.refusal is not None)
    )


def _explain_moved_env(report: ReportBuilder, crash: Crash) -> None:
    base, transforms = unwrap(crash.moved)
    keys = find_float64_keys(crash) if _moved_float64(report, crash) else []
    report.add(
        "moved-env",
        keys[0] if keys else crash.find_key(),
        f"env.to(device) moved {type(base).__name__} and every transform off the host. {crash.found}",
        "an env that survives .to(), which a Collector calls for device=, env_device= or max_frames_per_traj=",
        "Build the env with make_env, whose .to() leaves the host side alone, or pass none of those arguments.",
        severity="warning" if any(isinstance(transform, DeviceCast) for transform in transforms) else "error",
        transform=crash.transform,
    )


def _explain_float64(report: ReportBuilder, crash: Crash) -> None:
    for key in (None,) if crash.in_policy else find_float64_keys(crash) or (crash.find_key(),):
        known = report.has(["float64"], key) and (key is not None or crash.location is None)
        if not known:
            _add(report, crash, "float64", key, "float32: MPS has no float64", choose_float64_fix(crash))


def _explain_numpy(report: ReportBuilder, crash: Crash) -> None:
    fix = "Call .cpu() first, or run the transform on the host: make_env(transforms=[...])."
    if crash.transform is None:
        fix = "Call .cpu() before NumPy sees it, or keep the env on the CPU and give it to make_env."
    expected = "a tensor on the host, the only kind that NumPy can read"
    _add(report, crash, "numpy-on-device", crash.find_key(), expected, fix)


def _explain_wrong_device(report: ReportBuilder, crash: Crash) -> None:
    if not crash.in_policy:
        _add(report, crash, "wrong-device", *explain_mixed(crash))
        return
    fix = (
        "Put every tensor that the policy uses on the env's device. Pass the module itself, or a function that "
        "builds the policy, and register its constants with register_buffer."
    )
    _add(report, crash, "policy-device", find_misplaced(crash)[0], f"a policy that is all on {crash.device}", fix)


def _explain_absent_device(report: ReportBuilder, crash: Crash) -> None:
    fix = "Take the device from detect_device(), or check the device that the env names."
    _add(report, crash, "wrong-device", None, f"an env for {crash.device.type}, the device being checked", fix)


def _explain_unshareable(report: ReportBuilder, crash: Crash) -> None:
    fix = "Keep the workers on the CPU and cast once outside them, as make_env(num_envs=N, parallel=True) does."
    _add(report, crash, "unshareable", None, "host tensors between processes: those of MPS cannot be shared", fix)


def _explain_missing_operator(report: ReportBuilder, crash: Crash) -> None:
    name = re.findall(r"operator '(\S+)'", crash.upstream_text)[0]
    found, fix = f"MPS lacks the operator '{name}'", operators.format_fix(name)
    _add(report, crash, "missing-operator", crash.find_key(), "operators that MPS has", fix, found)


def _explain_hazard(report: ReportBuilder, crash: Crash) -> None:
    code = next(code for code in _HAZARDS if code == crash.code)
    expected, fix = _HAZARDS[code]
    if crash.fault is None:
        _add(report, crash, code, crash.find_key(), expected, fix)
    else:  # A corrupted copy shows at a later wait, which may be in any transform.
        report.add(code, None, crash.fault.found, expected, crash.fault.fix, location=crash.fault.location)


def _find_wide_integers(crash: Crash) -> list[Key]:
    return find_gym_keys(crash, ("uint16", "uint32", "uint64")) if isinstance(crash.error, KeyError) else []


def _explain_wide_integers(report: ReportBuilder, crash: Crash) -> None:
    fix = "Build the env with make_env, which converts it to a signed integer."
    for key in _find_wide_integers(crash):
        _add(report, crash, "unsupported-dtype", key, "a dtype that TorchRL's wrapper knows", fix)


def _explain_refusal(report: ReportBuilder, crash: Crash) -> None:
    key = crash.refusal.key if crash.refusal is not None else None
    if report.just_found("key-mismatch") or (key is not None and report.has([*_VALUE_CODES, "non-finite"], key)):
        return
    if isinstance(crash.transform, CASTS):
        crash.transform = None  # A cast only finds what is wrong with its input.
    expected, fix = _REFUSALS.get(str(crash.code), _REFUSALS["refused"])
    code: FindingCode = "overflow" if crash.code == "overflow" else "refused"
    _add(report, crash, code, key, expected, fix, format_message(crash.error))


def _explain_dtype(report: ReportBuilder, crash: Crash) -> None:
    fix = crash.fault.fix if crash.fault else "Convert it to float32."
    _add(report, crash, "unsupported-dtype", crash.find_key(), f"a dtype that {crash.device.type} can use there", fix)


def _lacks_statistics(report: ReportBuilder, crash: Crash) -> bool:
    unready = isinstance(crash.transform, ObservationNorm) and not crash.transform.initialized
    return unready or crash.code == "no-statistics"


def _explain_no_statistics(report: ReportBuilder, crash: Crash) -> None:
    fix = (
        "ObservationNorm needs init_stats on float data before it can step or load a state. "
        "make_env(normalize_obs=True) needs neither."
    )
    _add(report, crash, "bad-normaliser", crash.find_key(), "a normaliser that has statistics", fix)


def _explain_policy_dtype(report: ReportBuilder, crash: Crash) -> None:
    fix = "Give the policy float32 weights and inputs: make_env downcasts floats, but integers need a .float()."
    _add(report, crash, "policy-dtype", None, "inputs in the dtype of the policy's weights", fix)


def _explain_nested_sampling(report: ReportBuilder, crash: Crash) -> None:
    fix = "Keep one flat TransformedEnv, with append_transform, or sample from env.full_action_spec."
    found = crash.found.partition(" To call")[0]
    _add(report, crash, "crash", None, "random actions in the outer env's spec", fix, found)


def _explain_unknown_key(report: ReportBuilder, crash: Crash) -> None:
    _add(report, crash, "unknown-key", crash.find_key(), "a key that the env has", KEY_FIX)


def _explain_other(report: ReportBuilder, crash: Crash) -> None:
    if not (crash.location is None and report.has(_VALUE_CODES)) and not report.just_found("illegal-action"):
        _add_crash(report, crash, crash.find_key())


def _has_code(*codes: str) -> Callable[[ReportBuilder, Crash], bool]:
    return lambda _, crash: crash.code in codes


#: When each explanation applies. The first that does is used.
EXPLAINERS: list[tuple[Callable[[ReportBuilder, Crash], object], Callable[[ReportBuilder, Crash], None]]] = [
    (_was_moved, _explain_moved_env),
    (_has_code("float64"), _explain_float64),
    (_has_code("numpy-on-device"), _explain_numpy),
    (_has_code("wrong-device"), _explain_wrong_device),
    (_has_code("absent-device"), _explain_absent_device),
    (_has_code("unshareable"), _explain_unshareable),
    (_has_code("missing-operator"), _explain_missing_operator),
    (_has_code(*_HAZARDS), _explain_hazard),
    (lambda _, crash: _find_wide_integers(crash), _explain_wide_integers),
    (lambda _, crash: crash.refusal is not None, _explain_refusal),
    (_lacks_statistics, _explain_no_statistics),
    (lambda _, crash: crash.code == "operand-dtype" and crash.in_policy, _explain_policy_dtype),
    (lambda _, crash: crash.code in ("operand-dtype", "unsupported-dtype") and crash.fault, _explain_dtype),
    (_has_code("nested-sampling"), _explain_nested_sampling),
    (lambda _, crash: isinstance(crash.error, KeyError) and isinstance(crash.transform, CASTS), _explain_unknown_key),
    (lambda _, crash: True, _explain_other),
]
