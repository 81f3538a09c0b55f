"""The rule that turns an exception into a finding: what kind of fault it is, whose it is, and how to fix it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from tensordict import TensorDictBase
from torchrl.data import Composite
from torchrl.envs import Compose, EnvBase, ObservationNorm, Transform, TransformedEnv

from torchrl_devicekit.check.observe.crash import Crash, format_message
from torchrl_devicekit.check.observe.definitions import locate_gym_method
from torchrl_devicekit.check.observe.gym_values import find_env_spaces
from torchrl_devicekit.check.observe.structure import CASTS, find_tensors, iter_state, unwrap
from torchrl_devicekit.check.report import FindingCode, ReportBuilder, Severity
from torchrl_devicekit.check.rules.modules import choose_placement_fix
from torchrl_devicekit.check.rules.registry import register_rule
from torchrl_devicekit.check.rules.specs import DOWNCAST_FIX, KEY_FIX
from torchrl_devicekit.core.keys import Key, as_key, as_path
from torchrl_devicekit.env import DeviceEnv
from torchrl_devicekit.errors import ACTION_FIX, SPACE_FIX
from torchrl_devicekit.testing.device import locations, operators
from torchrl_devicekit.transforms import DeviceCast
from torchrl_devicekit.transforms.chain import find_neighbors, flatten_specs, is_env_cast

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


_PLACE_POLICY = (
    "Put every tensor that the policy uses on the env's device. Pass the module itself, or a function that "
    "builds the policy, and register its constants with register_buffer."
)
_GATHER_STATISTICS = (
    "ObservationNorm needs init_stats on float data before it can step or load a state. "
    "make_env(normalize_obs=True) needs neither."
)
_USE_OURS = "Use make_env, or torchrl_devicekit.DeviceCast in place of the stock cast."
_NAME_THE_DEVICE = (
    "The stock DeviceCastTransform does not send inputs back to an env without a device. "
    "Pass device='cpu' to the base env, or use make_env."
)


@register_rule(Crash)
def explain(report: ReportBuilder, crash: Crash) -> None:
    """Add the finding that a crash amounts to, unless an earlier one says why it happened."""
    try:
        _explain(report, crash)
    except Exception:  # A crash may leave its objects half built, so that reading them fails too.
        _add_crash(report, crash, None)


def _explain(report: ReportBuilder, crash: Crash) -> None:
    """Use the first explanation that applies."""
    add, code = partial(_add, report, crash), crash.code
    if _was_moved(report, crash):
        _explain_moved_env(report, crash)
    elif code == "float64":
        _explain_float64(report, crash)
    elif code == "numpy-on-device":
        fix = "Call .cpu() first, or run the transform on the host: make_env(transforms=[...])."
        if crash.transform is None:
            fix = "Call .cpu() before NumPy sees it, or keep the env on the CPU and give it to make_env."
        add("numpy-on-device", crash.find_key(), "a tensor on the host, the only kind that NumPy can read", fix)
    elif code == "wrong-device" and crash.in_policy:
        add("policy-device", _find_misplaced(crash)[0], f"a policy that is all on {crash.device}", _PLACE_POLICY)
    elif code == "wrong-device":
        add("wrong-device", *_describe_mixed(crash))
    elif code == "absent-device":
        fix = "Take the device from detect_device(), or check the device that the env names."
        add("wrong-device", None, f"an env for {crash.device.type}, the device being checked", fix)
    elif code == "unshareable":
        fix = "Keep the workers on the CPU and cast once outside them, as make_env(num_envs=N, parallel=True) does."
        add("unshareable", None, "host tensors between processes: those of MPS cannot be shared", fix)
    elif code == "missing-operator":
        name = re.findall(r"operator '(\S+)'", crash.upstream_text)[0]
        found, fix = f"MPS lacks the operator '{name}'", operators.format_fix(name)
        add("missing-operator", crash.find_key(), "operators that MPS has", fix, found)
    elif code in _HAZARDS:
        _explain_hazard(report, crash)
    elif isinstance(crash.error, KeyError) and (keys := _find_gym_keys(crash, ("uint16", "uint32", "uint64"))):
        fix = "Build the env with make_env, which converts it to a signed integer."
        for key in keys:
            add("unsupported-dtype", key, "a dtype that TorchRL's wrapper knows", fix)
    elif crash.refusal is not None:
        _explain_refusal(report, crash, crash.refusal.key)
    elif code == "no-statistics" or (isinstance(crash.transform, ObservationNorm) and not crash.transform.initialized):
        add("bad-normaliser", crash.find_key(), "a normaliser that has statistics", _GATHER_STATISTICS)
    elif code == "operand-dtype" and crash.in_policy:
        fix = "Give the policy float32 weights and inputs: make_env downcasts floats, but integers need a .float()."
        add("policy-dtype", None, "inputs in the dtype of the policy's weights", fix)
    elif code in ("operand-dtype", "unsupported-dtype") and crash.fault:
        add("unsupported-dtype", crash.find_key(), f"a dtype that {crash.device.type} can use there", crash.fault.fix)
    elif code == "nested-sampling":
        fix = "Keep one flat TransformedEnv, with append_transform, or sample from env.full_action_spec."
        add("crash", None, "random actions in the outer env's spec", fix, crash.found.partition(" To call")[0])
    elif isinstance(crash.error, KeyError) and isinstance(crash.transform, CASTS):
        add("unknown-key", crash.find_key(), "a key that the env has", KEY_FIX)
    elif not (crash.location is None and report.has(_VALUE_CODES)) and not report.just_found("illegal-action"):
        _add_crash(report, crash, crash.find_key())


def _add(
    report: ReportBuilder, crash: Crash, code: FindingCode, key: Key | None, expected: str, fix: str, found: str = ""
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
    keys = _find_float64_keys(crash) if _moved_float64(report, crash) else []
    key = keys[0] if keys else crash.find_key()
    found = f"env.to(device) moved {type(base).__name__} and every transform off the host. {crash.found}"
    expected = "an env that survives .to(), which a Collector calls for device=, env_device= or max_frames_per_traj="
    fix = "Build the env with make_env, whose .to() leaves the host side alone, or pass none of those arguments."
    severity: Severity = "warning" if any(isinstance(transform, DeviceCast) for transform in transforms) else "error"
    report.add("moved-env", key, found, expected, fix, severity=severity, transform=crash.transform)


def _explain_float64(report: ReportBuilder, crash: Crash) -> None:
    for key in (None,) if crash.in_policy else _find_float64_keys(crash) or (crash.find_key(),):
        known = report.has(["float64"], key) and (key is not None or crash.location is None)
        if not known:
            _add(report, crash, "float64", key, "float32: MPS has no float64", _choose_float64_fix(crash))


def _explain_hazard(report: ReportBuilder, crash: Crash) -> None:
    code = next(code for code in _HAZARDS if code == crash.code)
    expected, fix = _HAZARDS[code]
    if crash.fault is None:
        _add(report, crash, code, crash.find_key(), expected, fix)
    else:  # A corrupted copy shows at a later wait, which may be in any transform.
        report.add(code, None, crash.fault.found, expected, crash.fault.fix, location=crash.fault.location)


def _explain_refusal(report: ReportBuilder, crash: Crash, key: Key | None) -> None:
    if report.just_found("key-mismatch") or (key is not None and report.has([*_VALUE_CODES, "non-finite"], key)):
        return
    if isinstance(crash.transform, CASTS):
        crash.transform = None  # A cast only finds what is wrong with its input.
    expected, fix = _REFUSALS.get(str(crash.code), _REFUSALS["refused"])
    code: FindingCode = "overflow" if crash.code == "overflow" else "refused"
    _add(report, crash, code, key, expected, fix, format_message(crash.error))


def _choose_float64_fix(crash: Crash) -> str:
    """Return the fix for a float64 tensor that reached MPS."""
    fix = DOWNCAST_FIX
    if crash.in_policy:
        fix = "Keep the policy's weights and constants in float32."
    elif crash.by_user:
        fix = "Convert it to float32 before it reaches the device. NumPy's arrays are float64 unless told otherwise."
    elif _skips_inverse_cast(crash):
        fix = _NAME_THE_DEVICE
    elif crash.resetting and crash.running is not None and crash.transform is None and crash.running.batch_size:
        fix = "A partial reset of a stock batch pulls its float64 onto the device. Use make_env(env, num_envs=N)."
    elif "to" in crash.functions and "__init__" in crash.functions and isinstance(crash.running, EnvBase):
        fix = "Wrapping a TransformedEnv again, or passing device=, moves its base env too. " + fix
    return fix


def _find_float64_keys(crash: Crash) -> Sequence[Key]:
    """Return the float64 keys of the data in the crash, or the names of the running transform's float64 state."""
    if state := [name for name, tensor, _ in iter_state(crash.transform) if tensor.dtype == torch.float64]:
        return state
    keys: list[Key] = []
    for value in crash.iter_variables():
        if isinstance(value, (TensorDictBase, Composite)):
            leaves = find_tensors(value) if isinstance(value, TensorDictBase) else flatten_specs(value)
            found = [key for key, leaf in leaves.items() if leaf.dtype == torch.float64]
            keys = found or keys  # The outermost has the whole path.
    paths = [[n for n in as_path(key) if n != "next" and not re.fullmatch(r"full_\w+_spec", n)] for key in keys]
    return list(dict.fromkeys(as_key(tuple(path)) for path in paths)) or _find_gym_keys(crash, ("float64",))


def _find_gym_keys(crash: Crash, dtypes: tuple[str, ...]) -> list[Key]:
    """Return a Gymnasium env's keys that have one of ``dtypes``, if its wrapper crashed while being built."""
    env = crash.gym_env
    if env is None or "__init__" not in crash.functions:
        return []
    return [key for key, space in find_env_spaces(env).items() if str(space.dtype) in dtypes]


def _find_misplaced(crash: Crash) -> tuple[str | None, bool]:
    """Return the name of the module's host tensor that the failed operator used, and whether ``.to()`` moves it."""
    operands = [item for frame, _ in crash.stack[:4] for item in _flatten(list(frame.f_locals.values()))]
    for owner in crash.owners:
        if isinstance(owner, torch.nn.Module) and not isinstance(owner, (Compose, TransformedEnv)):
            for name, tensor, registered in iter_state(owner):
                if tensor.is_cpu and tensor.ndim and any(tensor is operand for operand in operands):
                    return name, registered
            names = {
                name for frame, _ in locations.select_user_frames(crash.stack)[:1] for name in frame.f_code.co_names
            }
            for name, tensor, registered in iter_state(owner):
                if tensor.is_cpu and tensor.ndim and name in names:
                    return name, registered
    return None, False


def _flatten(value: object, depth: int = 3) -> Iterator[object]:
    if isinstance(value, (list, tuple)) and depth:
        for item in value[:16]:
            yield from _flatten(item, depth - 1)
    else:
        yield value


def _describe_mixed(crash: Crash) -> tuple[Key | None, str, str]:
    """Return the key, what was expected and the fix, for a crash in which tensors of two devices met."""
    transform = crash.transform
    _, before, after = (None, [], []) if transform is None else find_neighbors(transform)
    stock_before, stock_after = ([t for t in side if _is_stock_device_cast(t)] for side in (before, after))
    name, registered = _find_misplaced(crash)
    outer = [o for o in crash.owners if isinstance(o, TransformedEnv)]
    casts = [t for env in outer for t in unwrap(env)[1] if _is_stock_device_cast(t)]
    if crash.resetting and casts and not stock_before:
        expected = "the reset mask on the host: the stock DeviceCastTransform does not send it back"
        return "_reset", expected, _USE_OURS
    if name is not None and not stock_after:
        return name, "state on the device of its data", choose_placement_fix(registered and transform is not None)
    if _skips_inverse_cast(crash):
        return crash.find_key(), "inputs on the host", _NAME_THE_DEVICE
    for state, tensor, kept in iter_state(transform) if stock_before or stock_after else ():
        if kept and tensor.ndim and tensor.is_cpu == bool(stock_before):
            return state, "state on the device of its data", choose_placement_fix(registered=True)
    if stock_before and not crash.by_user:
        expected = "its input on the device: after a stock DeviceCastTransform, a transform gets the host's copy"
        return crash.find_key(), expected, _USE_OURS
    fix = "Create new tensors on the data's device, as torch.zeros_like(x) or device=x.device do."
    if not crash.by_user and crash.running is not None:
        fix = (
            f"{type(crash.running).__name__} holds something that .to() does not move. "
            "Keep it on the host, as make_env(env, transforms=[...]) does."
        )
    return crash.find_key(), "all operands on one device", fix


def _skips_inverse_cast(crash: Crash) -> bool:
    """Whether a step failed in an env whose stock cast leaves its inputs on the device."""
    envs = (unwrap(owner) for owner in crash.owners if isinstance(owner, TransformedEnv))
    return "_step" in crash.functions and any(
        base.device is None and any(map(_is_stock_device_cast, transforms)) for base, transforms in envs
    )


def _is_stock_device_cast(transform: Transform) -> bool:
    return is_env_cast(transform) and not isinstance(transform, DeviceCast)
