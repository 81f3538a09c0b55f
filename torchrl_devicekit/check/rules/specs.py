"""Rules that need no step: a TorchRL env's specs, and the keys of its casts."""

from __future__ import annotations

from typing import Any

import torch
from torchrl.data import Bounded, TensorSpec, Unbounded
from torchrl.envs import DeviceCastTransform, DTypeCastTransform, EnvBase, Transform

from torchrl_devicekit.check.observe.definitions import locate_definition
from torchrl_devicekit.check.observe.events import EnvBuilt
from torchrl_devicekit.check.observe.structure import unwrap
from torchrl_devicekit.check.report import ReportBuilder, Severity
from torchrl_devicekit.check.rules.registry import register_rule
from torchrl_devicekit.core.devices import supported_dtypes
from torchrl_devicekit.core.dtypes import SIGNED
from torchrl_devicekit.core.keys import Key
from torchrl_devicekit.transforms.chain import flatten_specs

DOWNCAST_FIX = (
    "Build the env with make_env, which downcasts on the host and then moves. "
    "By hand: keep the base env on the CPU, and put a DoubleToFloat without keys before the device cast."
)
_TRANSFORM_FIX = "Have the transform produce float32, or put a DoubleToFloat after it."
KEY_FIX = "Correct the key, or move the cast after the transform that adds it."
DOUBLES = (torch.float64, torch.complex128)


def list_all_specs(env: EnvBase) -> dict[Key, TensorSpec]:
    """Return every leaf spec of an env."""
    return flatten_specs(
        env.full_observation_spec, env.full_action_spec, env.full_reward_spec, env.full_done_spec, env.full_state_spec
    )


def report_dtype(
    report: ReportBuilder, device: torch.device, key: Key, dtype: torch.dtype, what: str, **blame: Any
) -> None:
    """Report a dtype that ``device`` lacks, or a learner cannot use. ``blame`` has a ``transform`` and ``location``."""
    held = dtype in supported_dtypes(device)
    severity: Severity = "warning" if held else "error"
    if dtype in DOUBLES:
        why = "a float32 policy cannot take it, and MPS cannot hold it" if held else f"{device.type} has no float64"
        fix = DOWNCAST_FIX if blame["transform"] is None else _TRANSFORM_FIX
        report.add("float64", key, f"{dtype} in the {what}", f"torch.float32: {why}", fix, severity=severity, **blame)
    elif dtype in SIGNED or not held:
        found = f"{dtype} in the {what}, which {'few operators take' if held else f'{device.type} lacks'}"
        expected, fix = str(SIGNED.get(dtype, torch.float32)), "Convert it on the host, as make_env does."
        report.add("unsupported-dtype", key, found, expected, fix, severity=severity, **blame)


@register_rule(EnvBuilt)
def check_specs(report: ReportBuilder, event: EnvBuilt) -> None:
    """Report dtypes that the device or a float policy cannot use."""
    env, device = event.env, event.device
    location = locate_definition(unwrap(env)[0], ("__init__",))
    actions, observations = flatten_specs(env.full_action_spec), flatten_specs(env.full_observation_spec)
    for key, spec in list_all_specs(env).items():
        dtype = spec.dtype
        if not isinstance(dtype, torch.dtype):
            continue
        if dtype in (*DOUBLES, *SIGNED) or dtype not in supported_dtypes(device):
            culprit = _find_introducer(env, key, dtype)
            line = location if culprit is None else None
            report_dtype(report, device, key, dtype, "spec", transform=culprit, location=line)
        whole = key in actions and isinstance(spec, (Bounded, Unbounded)) and not dtype.is_floating_point
        half = dtype in (torch.float16, torch.bfloat16) and (key in actions or key in observations)
        if half or (whole and dtype != torch.bool):
            found = f"{dtype} in the spec" + (": a plain cast turns 0.9 into 0" if whole else "")
            expected = "torch.float32, which is what a policy computes in"
            fix = "Build the env with make_env" + (", or add FloatAction." if key in actions else ", or cast it.")
            severity: Severity = "error" if dtype.itemsize <= 2 else "warning"
            report.add("policy-dtype", key, found, expected, fix, severity=severity, location=location)


@register_rule(EnvBuilt)
def check_keys(report: ReportBuilder, event: EnvBuilt) -> None:
    """Report keys that a stock cast is given and silently ignores."""
    for transform in unwrap(event.env)[1]:
        if isinstance(transform, (DTypeCastTransform, DeviceCastTransform)) and transform.parent is not None:
            known = list_all_specs(transform.parent)
            for key in (*(transform.in_keys or ()), *(transform.in_keys_inv or ())):
                if key not in known:
                    found, expected = "a key that no spec before it has", f"one of {list(known)}"
                    report.add("unknown-key", key, found, expected, KEY_FIX, severity="warning", transform=transform)


def _find_introducer(env: EnvBase, key: Key, dtype: torch.dtype) -> Transform | None:
    """Return the transform that gave ``key`` its ``dtype``, or ``None`` if the base env did."""
    for transform in reversed(unwrap(env)[1]):
        before = None if transform.parent is None else list_all_specs(transform.parent).get(key)
        if before is None or before.dtype != dtype:
            return transform
    return None
