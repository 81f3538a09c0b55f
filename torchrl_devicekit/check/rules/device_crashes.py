"""Whose fault a float64 or a mix of devices is, and its fix, from the frames of the crash."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.data import Composite
from torchrl.envs import Compose, EnvBase, Transform, TransformedEnv

from torchrl_devicekit.check.observe.crash import Crash
from torchrl_devicekit.check.observe.gym_values import env_leaves
from torchrl_devicekit.check.observe.structure import peel, state_of, tensors
from torchrl_devicekit.check.rules.placement import misplaced_state_fix
from torchrl_devicekit.check.rules.specs import NARROW_FIRST
from torchrl_devicekit.core.dtypes import Key
from torchrl_devicekit.core.flat import as_key, as_path
from torchrl_devicekit.testing.device.locations import users_frames
from torchrl_devicekit.transforms import DeviceCast
from torchrl_devicekit.transforms.chain import find_neighbors, is_env_cast, leaf_specs

_USE_OURS = "Use make_env, or torchrl_devicekit.DeviceCast in place of the stock cast."
_NAME_THE_DEVICE = (
    "The stock DeviceCastTransform does not send inputs back to an env without a device. "
    "Pass device='cpu' to the base env, or use make_env."
)


def float64_fix(crash: Crash) -> str:
    """What to do about float64 that reached MPS."""
    fix = NARROW_FIRST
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


def float64_keys(crash: Crash) -> list[Any]:
    """The keys, or the names of a transform's state, that are float64."""
    if state := [name for name, tensor, _ in state_of(crash.transform) if tensor.dtype == torch.float64]:
        return state
    keys: list[Key] = []
    for value in crash.values():
        if isinstance(value, (TensorDictBase, Composite)):
            leaves = tensors(value) if isinstance(value, TensorDictBase) else leaf_specs(value)
            found = [key for key, leaf in leaves.items() if leaf.dtype == torch.float64]
            keys = found or keys  # The outermost has the whole path.
    paths = [[n for n in as_path(key) if n != "next" and not re.fullmatch(r"full_\w+_spec", n)] for key in keys]
    return list(dict.fromkeys(as_key(tuple(path)) for path in paths)) or gym_keys(crash, ("float64",))


def gym_keys(crash: Crash, dtypes: tuple[str, ...]) -> list[Key]:
    """The keys with one of these dtypes in a Gymnasium env whose wrapper crashed as it was built."""
    env = crash.gym_env
    if env is None or "__init__" not in crash.functions:
        return []
    return [key for key, space in env_leaves(env).items() if str(space.dtype) in dtypes]


def misplaced(crash: Crash) -> tuple[str | None, bool]:
    """The host tensor of the running object that the failed operator was given, and whether ``.to()`` moves it."""
    operands = [item for frame, _ in crash.stack[:4] for item in _flat(list(frame.f_locals.values()))]
    for owner in crash.owners:
        if isinstance(owner, torch.nn.Module) and not isinstance(owner, (Compose, TransformedEnv)):
            for name, tensor, registered in state_of(owner):
                if tensor.is_cpu and tensor.ndim and any(tensor is operand for operand in operands):
                    return name, registered
            names = {name for frame, _ in users_frames(crash.stack)[:1] for name in frame.f_code.co_names}
            for name, tensor, registered in state_of(owner):
                if tensor.is_cpu and tensor.ndim and name in names:
                    return name, registered
    return None, False


def _flat(value: Any, depth: int = 3) -> Iterator[Any]:
    if isinstance(value, (list, tuple)) and depth:
        for item in value[:16]:
            yield from _flat(item, depth - 1)
    else:
        yield value


def explain_mixed(crash: Crash) -> tuple[Key | None, str, str]:
    """The key, what was expected and the fix, for tensors that met on two devices."""
    transform = crash.transform
    _, before, after = (None, [], []) if transform is None else find_neighbors(transform)
    stock_before, stock_after = ([t for t in side if _is_stock_crossing(t)] for side in (before, after))
    name, registered = misplaced(crash)
    outer = [o for o in crash.owners if isinstance(o, TransformedEnv)]
    casts = [t for env in outer for t in peel(env)[1] if _is_stock_crossing(t)]
    if crash.resetting and casts and not stock_before:
        expected = "the reset mask on the host: the stock DeviceCastTransform does not send it back"
        return "_reset", expected, _USE_OURS
    if name is not None and not stock_after:
        return name, "state on the device of its data", misplaced_state_fix(registered and transform is not None)
    if _skips_inverse_cast(crash):
        return crash.key(), "inputs on the host", _NAME_THE_DEVICE
    for state, tensor, kept in state_of(transform) if stock_before or stock_after else ():
        if kept and tensor.ndim and tensor.is_cpu == bool(stock_before):
            return state, "state on the device of its data", misplaced_state_fix(registered=True)
    if stock_before and not crash.by_user:
        expected = "its input on the device: after a stock DeviceCastTransform, a transform gets the host's copy"
        return crash.key(), expected, _USE_OURS
    fix = "Create new tensors on the data's device, as torch.zeros_like(x) or device=x.device do."
    if not crash.by_user and crash.running is not None:
        fix = (
            f"{type(crash.running).__name__} holds something that .to() does not move. "
            "Keep it on the host, as make_env(env, transforms=[...]) does."
        )
    return crash.key(), "all operands on one device", fix


def _skips_inverse_cast(crash: Crash) -> bool:
    """Whether a step failed in an env whose stock cast leaves its inputs on the device."""
    envs = (peel(owner) for owner in crash.owners if isinstance(owner, TransformedEnv))
    return "_step" in crash.functions and any(
        base.device is None and any(map(_is_stock_crossing, chain)) for base, chain in envs
    )


def _is_stock_crossing(transform: Transform) -> bool:
    return is_env_cast(transform) and not isinstance(transform, DeviceCast)
