"""Works out from a crash's frames which key was float64 or on the wrong device, and which fix applies."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

import torch
from tensordict import TensorDictBase
from torchrl.data import Composite
from torchrl.envs import Compose, EnvBase, Transform, TransformedEnv

from torchrl_devicekit.check.observe.crash import Crash
from torchrl_devicekit.check.observe.gym_values import find_env_spaces
from torchrl_devicekit.check.observe.structure import find_tensors, iter_state, unwrap
from torchrl_devicekit.check.rules.modules import choose_placement_fix
from torchrl_devicekit.check.rules.specs import DOWNCAST_FIX
from torchrl_devicekit.core.keys import Key, as_key, as_path
from torchrl_devicekit.testing.device.locations import select_user_frames
from torchrl_devicekit.transforms import DeviceCast
from torchrl_devicekit.transforms.chain import find_neighbors, flatten_specs, is_env_cast

_USE_OURS = "Use make_env, or torchrl_devicekit.DeviceCast in place of the stock cast."
_NAME_THE_DEVICE = (
    "The stock DeviceCastTransform does not send inputs back to an env without a device. "
    "Pass device='cpu' to the base env, or use make_env."
)


def choose_float64_fix(crash: Crash) -> str:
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


def find_float64_keys(crash: Crash) -> Sequence[Key]:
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
    return list(dict.fromkeys(as_key(tuple(path)) for path in paths)) or find_gym_keys(crash, ("float64",))


def find_gym_keys(crash: Crash, dtypes: tuple[str, ...]) -> list[Key]:
    """Return a Gymnasium env's keys that have one of ``dtypes``, if its wrapper crashed while being built."""
    env = crash.gym_env
    if env is None or "__init__" not in crash.functions:
        return []
    return [key for key, space in find_env_spaces(env).items() if str(space.dtype) in dtypes]


def find_misplaced(crash: Crash) -> tuple[str | None, bool]:
    """Return the name of the module's host tensor that the failed operator used, and whether ``.to()`` moves it."""
    operands = [item for frame, _ in crash.stack[:4] for item in _flatten(list(frame.f_locals.values()))]
    for owner in crash.owners:
        if isinstance(owner, torch.nn.Module) and not isinstance(owner, (Compose, TransformedEnv)):
            for name, tensor, registered in iter_state(owner):
                if tensor.is_cpu and tensor.ndim and any(tensor is operand for operand in operands):
                    return name, registered
            names = {name for frame, _ in select_user_frames(crash.stack)[:1] for name in frame.f_code.co_names}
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


def explain_mixed(crash: Crash) -> tuple[Key | None, str, str]:
    """Return the key, what was expected and the fix, for a crash in which tensors of two devices met."""
    transform = crash.transform
    _, before, after = (None, [], []) if transform is None else find_neighbors(transform)
    stock_before, stock_after = ([t for t in side if _is_stock_device_cast(t)] for side in (before, after))
    name, registered = find_misplaced(crash)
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
