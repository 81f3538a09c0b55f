"""Rules for what transforms and policies hold: where their tensors are, what is saved, and their statistics."""

from __future__ import annotations

import numpy as np
import torch
from torchrl.envs import ObservationNorm, Transform, TransformedEnv

from torchrl_devicekit.check.observe.events import EnvBuilt, EnvEvent, EnvRan, FellBack, PolicyBuilt, StepsEnded
from torchrl_devicekit.check.observe.structure import iter_placements, iter_state, unwrap
from torchrl_devicekit.check.report import ReportBuilder, Severity
from torchrl_devicekit.check.rules.registry import register_rule
from torchrl_devicekit.check.rules.specs import DOUBLES
from torchrl_devicekit.core.arrays import describe_first
from torchrl_devicekit.core.devices import is_host, supported_dtypes
from torchrl_devicekit.core.dtypes import to_array
from torchrl_devicekit.env import DeviceEnv
from torchrl_devicekit.transforms.chain import is_env_cast


@register_rule(EnvBuilt, EnvRan)
def check_state(report: ReportBuilder, event: EnvEvent) -> None:
    """Report a transform's tensors that are float64 or on the wrong device, even if they have not been used yet."""
    env, device = event.env, event.device
    has_cast = isinstance(env, DeviceEnv) or any(map(is_env_cast, unwrap(env)[1]))
    for transform, side in iter_placements(env):
        for name, tensor, registered in iter_state(transform):
            # Without a cast, every transform goes to the device along with the env.
            if tensor.dtype in DOUBLES and (side.type != "cpu" or not has_cast):
                if tensor.dtype not in supported_dtypes(device) and (registered or tensor.ndim):
                    found, expected = f"state in {tensor.dtype}", f"torch.float32: {device.type} has no float64"
                    fix = "Keep the state in float32, or run the transform on the host: make_env(transforms=[...])."
                    severity: Severity = "error" if registered else "warning"
                    report.add("float64", name, found, expected, fix, severity=severity, transform=transform)
            elif tensor.device.type != side.type and tensor.ndim and (registered or tensor.is_floating_point()):
                found, expected = f"state on {tensor.device}", f"{side}, where its data is"
                fix = choose_placement_fix(registered)
                report.add("wrong-device", name, found, expected, fix, severity="warning", transform=transform)


def choose_placement_fix(registered: bool) -> str:
    """Return the fix for a transform's tensor that is not on the device of its data."""
    if registered:
        return (
            "A stock TransformedEnv places a transform without regard to which side of the cast it is on. "
            "Use make_env: its transforms= run on the host, and append_transform adds on the device."
        )
    return "Register it with register_buffer, so that it moves with its module, or create it on the data's device."


@register_rule(EnvRan)
def check_saved_state(report: ReportBuilder, event: EnvRan) -> None:
    """Report transforms whose state a checkpoint would lack, as happens to those of a nested ``TransformedEnv``."""
    env = event.env
    inner = unwrap(env.base_env)[1] if isinstance(env, TransformedEnv) and not isinstance(env, DeviceEnv) else []
    buffers = [(transform, name, tensor) for transform in inner for name, tensor, kept in iter_state(transform) if kept]
    if not buffers:
        return
    saved = [value for value in env.state_dict().values() if isinstance(value, torch.Tensor)]
    lost: dict[Transform, list[str]] = {}
    for transform, name, tensor in buffers:
        if not any(value.shape == tensor.shape and torch.equal(value.cpu(), tensor.cpu()) for value in saved):
            lost.setdefault(transform, []).append(name)
    for transform, names in lost.items():
        found, expected = f"env.state_dict() leaves out {', '.join(names)}", "all state in a checkpoint"
        fix = "Keep one flat TransformedEnv: use append_transform instead of wrapping it again."
        report.add("state-lost", None, found, expected, fix, severity="warning", transform=transform)


@register_rule(PolicyBuilt)
def check_policy(report: ReportBuilder, event: PolicyBuilt) -> None:
    """Report a policy's parameters and buffers that are not on the device."""
    state = [(name, tensor) for name, tensor, registered in iter_state(event.module) if registered]
    away = [(name, tensor) for name, tensor in state if tensor.device.type != event.device.type]
    # A policy that is on the host together with its env is in the right place: a Collector moves both.
    if not away or (is_host(event.env.device) and len(away) == len(state) and away[0][1].is_cpu):
        return
    fix = "Move it with policy.to(env.device)."
    if not event.placeable:
        fix += " A moved copy was checked; to check your own placement, pass a function that builds the policy."
    found = f"{len(away)} of the policy's {len(state)} parameters and buffers are on {away[0][1].device}"
    expected = f"{event.device}, where the env's data is"
    severity: Severity = "error" if event.placeable else "warning"
    report.add("policy-device", away[0][0], found, expected, fix, severity=severity, of_policy=True)


@register_rule(FellBack)
def report_fallback(report: ReportBuilder, event: FellBack) -> None:
    """Warn of an operator that runs on the CPU."""
    found = f"MPS lacks the operator '{event.operator}', and falls back to the CPU with two copies and a wait"
    fix = "Use another operator, or keep this work on the host: make_env(transforms=[...])."
    expected = "operators that MPS has"
    report.add("missing-operator", None, found, expected, fix, severity="warning", location=event.location)


_USE_OURS = "Use make_env(normalize_obs=True), or torchrl_devicekit.NormalizeObservation."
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
            report.add("bad-normaliser", key, found, expected, _USE_OURS, severity="warning", transform=transform)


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
                report.add("bad-normaliser", key, found, expected, _USE_OURS, severity="warning", transform=transform)
