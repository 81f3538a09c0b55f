"""Rules that need no step: a TorchRL env's specs, and the state and keys of its transforms."""

from __future__ import annotations

import torch
from torchrl.data import Bounded, TensorSpec, Unbounded
from torchrl.envs import DeviceCastTransform, DTypeCastTransform, EnvBase, Transform, TransformedEnv

from torchrl_devicekit.check.anatomy import peel, sides, state_of
from torchrl_devicekit.check.journal import Journal
from torchrl_devicekit.check.locate import definition
from torchrl_devicekit.devices import supported_dtypes
from torchrl_devicekit.dtypes import SIGNED, Key
from torchrl_devicekit.env import DeviceEnv
from torchrl_devicekit.transforms.chain import is_crossing, leaf_specs

NARROW_FIRST = (
    "Build the env with make_env, which narrows on the host and then moves. "
    "By hand: keep the base env on the CPU, and put a DoubleToFloat without keys before the device cast."
)
CORRECT_THE_KEY = "Correct the key, or move the cast after the transform that adds it."
_DOUBLES = (torch.float64, torch.complex128)


def all_specs(env: EnvBase) -> dict[Key, TensorSpec]:
    """Every leaf spec of an env."""
    return leaf_specs(
        env.full_observation_spec, env.full_action_spec, env.full_reward_spec, env.full_done_spec, env.full_state_spec
    )


def report_dtype(
    journal: Journal,
    device: torch.device,
    key: Key,
    dtype: torch.dtype,
    what: str,
    transform: object,
    location: str | None,
) -> None:
    """Report a dtype that ``device`` lacks, or that a learner cannot compute with."""
    held = dtype in supported_dtypes(device)
    if dtype in _DOUBLES:
        why = "a float32 policy cannot take it, and MPS cannot hold it" if held else f"{device.type} has no float64"
        fix = (
            NARROW_FIRST
            if transform is None
            else "Have the transform produce float32, or put a DoubleToFloat after it."
        )
        journal.add(
            "float64",
            key,
            f"{dtype} in the {what}",
            f"torch.float32: {why}",
            fix,
            severity="warning" if held else "error",
            transform=transform,
            location=location,
        )
    elif dtype in SIGNED or not held:
        journal.add(
            "unsupported-dtype",
            key,
            f"{dtype} in the {what}, which {'few operators take' if held else f'{device.type} lacks'}",
            str(SIGNED.get(dtype, torch.float32)),
            "Convert it on the host, as make_env does.",
            severity="warning" if held else "error",
            transform=transform,
            location=location,
        )


def check_specs(journal: Journal, env: EnvBase, device: torch.device) -> None:
    """Report dtypes that the device or a float policy cannot use."""
    location = definition(peel(env)[0], ("__init__",))
    actions, observations = leaf_specs(env.full_action_spec), leaf_specs(env.full_observation_spec)
    for key, spec in all_specs(env).items():
        dtype = spec.dtype
        if not isinstance(dtype, torch.dtype):
            continue
        if dtype in (*_DOUBLES, *SIGNED) or dtype not in supported_dtypes(device):
            culprit = _introducer(env, key, dtype)
            report_dtype(journal, device, key, dtype, "spec", culprit, location if culprit is None else None)
        whole = key in actions and isinstance(spec, (Bounded, Unbounded)) and not dtype.is_floating_point
        half = dtype in (torch.float16, torch.bfloat16) and (key in actions or key in observations)
        if half or (whole and dtype != torch.bool):
            journal.add(
                "policy-dtype",
                key,
                f"{dtype} in the spec" + (": a plain cast turns 0.9 into 0" if whole else ""),
                "torch.float32, which is what a policy computes in",
                "Build the env with make_env" + (", or add FloatAction." if key in actions else ", or cast it."),
                severity="error" if dtype.itemsize <= 2 else "warning",
                location=location,
            )


def check_state(journal: Journal, env: EnvBase, device: torch.device) -> None:
    """Report what transforms hold in float64 or on the other side of a cast, whether or not it has been used yet."""
    crosses = isinstance(env, DeviceEnv) or any(map(is_crossing, peel(env)[1]))
    for transform, side in sides(env):
        for name, tensor, registered in state_of(transform):
            # Without a cast, every transform goes to the device along with the env.
            if tensor.dtype in _DOUBLES and (side.type != "cpu" or not crosses):
                if tensor.dtype not in supported_dtypes(device) and (registered or tensor.ndim):
                    journal.add(
                        "float64",
                        name,
                        f"state in {tensor.dtype}",
                        f"torch.float32: {device.type} has no float64",
                        "Keep the state in float32, or run the transform on the host: make_env(transforms=[...]).",
                        severity="error" if registered else "warning",
                        transform=transform,
                    )
            elif tensor.device.type != side.type and tensor.ndim and (registered or tensor.is_floating_point()):
                journal.add(
                    "wrong-device",
                    name,
                    f"state on {tensor.device}",
                    f"{side}, where its data is",
                    misplaced_state_fix(registered),
                    severity="warning",
                    transform=transform,
                )


def misplaced_state_fix(registered: bool) -> str:
    """How to get a transform's tensor to its data."""
    if registered:
        return (
            "A stock TransformedEnv places a transform without regard to which side of the cast it is on. "
            "Use make_env: its transforms= run on the host, and append_transform adds on the device."
        )
    return "Register it with register_buffer, so that it moves with its module, or create it on the data's device."


def check_keys(journal: Journal, env: EnvBase) -> None:
    """Report keys that a stock cast is given and silently ignores."""
    for transform in peel(env)[1]:
        if isinstance(transform, (DTypeCastTransform, DeviceCastTransform)) and transform.parent is not None:
            known = all_specs(transform.parent)
            for key in (*(transform.in_keys or ()), *(transform.in_keys_inv or ())):
                if key not in known:
                    found, expected = "a key that no spec before it has", f"one of {list(known)}"
                    journal.add(
                        "unknown-key", key, found, expected, CORRECT_THE_KEY, severity="warning", transform=transform
                    )


def check_saved_state(journal: Journal, env: EnvBase) -> None:
    """Report transforms whose state a checkpoint would lack, as happens to those of a nested ``TransformedEnv``."""
    inner = peel(env.base_env)[1] if isinstance(env, TransformedEnv) and not isinstance(env, DeviceEnv) else []
    holders = [(transform, name, tensor) for transform in inner for name, tensor, kept in state_of(transform) if kept]
    if not holders:
        return
    saved = [value for value in env.state_dict().values() if isinstance(value, torch.Tensor)]
    lost: dict[Transform, list[str]] = {}
    for transform, name, tensor in holders:
        if not any(value.shape == tensor.shape and torch.equal(value.cpu(), tensor.cpu()) for value in saved):
            lost.setdefault(transform, []).append(name)
    for transform, names in lost.items():
        found, expected = f"env.state_dict() leaves out {', '.join(names)}", "all state in a checkpoint"
        fix = "Keep one flat TransformedEnv: use append_transform instead of wrapping it again."
        journal.add("state-lost", None, found, expected, fix, severity="warning", transform=transform)


def _introducer(env: EnvBase, key: Key, dtype: torch.dtype) -> Transform | None:
    """The last transform before which ``key`` did not have ``dtype``."""
    for transform in reversed(peel(env)[1]):
        before = None if transform.parent is None else all_specs(transform.parent).get(key)
        if before is None or before.dtype != dtype:
            return transform
    return None
