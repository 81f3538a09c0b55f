"""From an exception to a finding: what kind of fault it is, whose, and what to do about it."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.data import Composite
from torchrl.envs import Compose, EnvBase, ObservationNorm, Transform, TransformedEnv

from torchrl_devicekit.check import spaces, static
from torchrl_devicekit.check.anatomy import CASTS, held_gym_env, peel, state_of, tensors
from torchrl_devicekit.check.journal import Journal
from torchrl_devicekit.check.locate import gym_definition, line_of, stack_of, users_frames
from torchrl_devicekit.check.policy import Actor, prepare
from torchrl_devicekit.dtypes import Key
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.flat import as_key, as_path
from torchrl_devicekit.transforms import DeviceCast
from torchrl_devicekit.transforms.chain import is_crossing, leaf_specs, neighbours

_MIXED = re.compile(
    r"same device|indices should be either on cpu|Placeholder storage has not been allocated|expected on mps"
    r"|is on cpu but|Input type \(.*\) and weight type|device type for generator|Passed CPU tensor to MPS",
)
_ABSENT = re.compile(r"not compiled with \w+ enabled|not linked with support|no NVIDIA driver|' is not available")
_UNLOADED = re.compile(r'loading state_dict.*transforms\.\d+\.(loc|scale)", whose dimensions .*Size\(\[0\]\)')
# Findings about a value, which also say why the package then refused it.
_VALUE_CODES = ("dtype-mismatch", "shape-mismatch", "key-mismatch", "out-of-bounds", "overflow", "illegal-action")
_USE_OURS = "Use make_env, or torchrl_devicekit.DeviceCast in place of the stock cast."
_NAME_THE_DEVICE = (
    "The stock DeviceCastTransform does not send inputs back to an env without a device. "
    "Pass device='cpu' to the base env, or use make_env."
)


def _message(error: BaseException) -> str:
    try:
        return " ".join(str(error).split())
    except Exception:
        return ""


class Crash:
    """An exception, with what its frames tell."""

    def __init__(self, error: BaseException) -> None:
        self.error, self.stack = error, stack_of(error)
        self.text = " ".join(_message(part) for part in (error, error.__cause__) if part is not None)
        self.found = f"{type(error).__name__}: {_message(error):.300}".removesuffix(": ")
        self.location = line_of(self.stack)
        self.functions = [frame.f_code.co_name for frame, _ in self.stack]
        self.owners = [frame.f_locals.get("self") for frame, _ in self.stack]
        codes = [frame.f_code for frame, _ in self.stack]
        self.in_policy = Actor.run_policy.__code__ in codes or prepare.__code__ in codes
        doers = (o for o in self.owners if isinstance(o, (Transform, EnvBase)) and not isinstance(o, Compose))
        #: The innermost transform or env that was running.
        self.doer = next(doers, None)
        self.transform = self.doer if isinstance(self.doer, Transform) else None
        self.gym_env = next((env for o in self.owners if isinstance(o, EnvBase) and (env := held_gym_env(o))), None)
        self.resetting = any(name in ("_reset", "reset") for name in self.functions)

    def report(self, journal: Journal, code: str, key: Key | None, found: str, expected: str, fix: str) -> None:
        """Add a finding at the user's line that raised, or else at their method whose result was refused."""
        location = self.location
        if location is None and self.transform is None and (self.resetting or {"step", "_step"} & {*self.functions}):
            location = gym_definition(self.gym_env, "reset" if self.resetting else "step")
        journal.add(
            code, key, found, expected, fix, transform=self.transform, location=location, of_policy=self.in_policy
        )

    @property
    def by_user(self) -> bool:
        """Whether the user's code did the work that failed, and did not just put TorchRL's parts together."""
        for entry in users_frames(self.stack)[:1]:
            depth = self.stack.index(entry)
            return not any(isinstance(owner, (Transform, EnvBase)) for owner in self.owners[:depth])
        return False

    def values(self, name: str | None = None) -> Iterator[Any]:
        """The frames' variables, innermost first, out to the innermost transform or env."""
        for frame, _ in self.stack:
            variables = dict(frame.f_locals)
            yield from variables.values() if name is None else [variables.get(name)]
            if self.doer is not None and variables.get("self") is self.doer and "_apply" not in frame.f_code.co_name:
                return

    def key(self) -> Key | None:
        """The key that a transform was working on."""
        if self.transform is None:
            return None
        for frame, _ in self.stack:
            key = frame.f_locals.get("in_key") if frame.f_locals.get("self") is self.transform else None
            if isinstance(key, (str, tuple)):
                return key
        keys = [*(self.transform.in_keys or ()), *(self.transform.in_keys_inv or ())]
        return keys[0] if len(keys) == 1 else None


@contextlib.contextmanager
def reporting(journal: Journal, device: torch.device, when: str) -> Iterator[list[Crash]]:
    """Turn an exception in the block into a finding. Yields a list that then holds it."""
    journal.when = when
    crashes: list[Crash] = []
    try:
        yield crashes
    except (Exception, SystemExit) as error:
        crashes.append(Crash(error))
        explain(journal, device, crashes[0])


def explain(journal: Journal, device: torch.device, crash: Crash) -> None:
    """Add the finding that a crash amounts to, unless an earlier one says why it happened."""
    try:
        _explain(journal, device, crash)
    except Exception:  # A crash may leave its objects half built, so that reading them fails too.
        _explain_plainly(journal, crash, None)


def _explain(journal: Journal, device: torch.device, crash: Crash) -> None:
    def add(code: str, key: Key | None, expected: str, fix: str, found: str = crash.found) -> None:
        crash.report(journal, code, key, found, expected, fix)

    text = crash.text
    if "MPS" in text and "float64" in text:
        _explain_float64(journal, crash)
    elif re.search(r"convert \S+ device type tensor to numpy", text):
        fix = "Call .cpu() first, or run the transform on the host: make_env(transforms=[...])."
        if crash.transform is None:
            fix = "Call .cpu() before NumPy sees it, or keep the env on the CPU and give it to make_env."
        add("numpy-on-device", crash.key(), "a tensor on the host, the only kind that NumPy can read", fix)
    elif _MIXED.search(text) and crash.in_policy:
        fix = (
            "Put every tensor that the policy uses on the env's device. Pass the module itself, or a function that "
            "builds the policy, and register its constants with register_buffer."
        )
        add("policy-device", _misplaced(crash)[0], f"a policy that is all on {device}", fix)
    elif _MIXED.search(text):
        add("wrong-device", *_explain_mixed(crash))
    elif _ABSENT.search(text):
        fix = "Take the device from detect_device(), or check the device that the env names."
        add("wrong-device", None, f"an env for {device.type}, the device being checked", fix)
    elif "only available on CPU" in text:
        fix = "Keep the workers on the CPU and cast once outside them, as make_env(num_envs=N, parallel=True) does."
        add("unshareable", None, "host tensors between processes: those of MPS cannot be shared", fix)
    elif "non_blocking upload" in text:
        line = re.search(r"upload at (.+?:\d+)", text)
        fix = "Keep the source alive and unchanged until a synchronize(), or drop non_blocking=True."
        found, expected = "the source of a non_blocking upload was changed or freed", "an intact source until a wait"
        journal.add("unsafe-copy", None, found, expected, fix, location=line[1] if line else None)
    elif isinstance(crash.error, KeyError) and (wide := _gym_keys(crash, ("uint16", "uint32", "uint64"))):
        for key in wide:
            fix = "Build the env with make_env, which carries it as a signed integer."
            add("unsupported-dtype", key, "a dtype that TorchRL's wrapper knows", fix)
    elif isinstance(crash.error, DeviceKitError):
        _explain_refusal(journal, crash)
    elif (isinstance(crash.transform, ObservationNorm) and not crash.transform.initialized) or _UNLOADED.search(text):
        fix = (
            "ObservationNorm needs init_stats on float data before it can step or load a state. "
            "make_env(normalize_obs=True) needs neither."
        )
        add("bad-normaliser", crash.key(), "a normaliser that has statistics", fix)
    elif re.search(r"same dtype|expected (scalar type|m1 and m2)|should be the same", text) and crash.in_policy:
        fix = "Give the policy float32 weights and inputs: make_env narrows floats, but integers need a .float()."
        add("policy-dtype", None, "inputs in the dtype of the policy's weights", fix)
    elif "rand_action method from the base env" in text:
        fix = "Keep one flat TransformedEnv, with append_transform, or sample from env.full_action_spec."
        add("crash", None, "random actions in the outer env's spec", fix, crash.found.partition(" To call")[0])
    elif isinstance(crash.error, KeyError) and isinstance(crash.transform, CASTS):
        add("unknown-key", crash.key(), "a key that the env has", static.CORRECT_THE_KEY)
    elif not (crash.location is None and journal.has(_VALUE_CODES)) and not journal.just_found("illegal-action"):
        _explain_plainly(journal, crash, crash.key())


def _explain_plainly(journal: Journal, crash: Crash, key: Key | None) -> None:
    whose = "policy" if crash.in_policy else "env"
    fix = f"Correct the {whose} at that line." if crash.location else f"Correct how the {whose} is built."
    expected = f"no exception from the {whose}"
    crash.report(journal, "crash", key, crash.found, expected, fix)


def explain_move(journal: Journal, env: EnvBase, crash: Crash) -> bool:
    """Report a crash that comes of ``.to()`` taking an env's host side along. Return whether it was one."""
    base, chain = peel(env)
    if (
        crash.in_policy
        or not isinstance(env, TransformedEnv)
        or not any(isinstance(transform, CASTS) for transform in chain)
    ):
        return False
    wide = "float64" in crash.text and not crash.by_user and not journal.has(["float64"])
    if not wide and not any(map(is_crossing, chain)) and not isinstance(crash.error, DeviceKitError):
        return False
    keys = _float64_keys(crash) if wide else []
    journal.add(
        "moved-env",
        keys[0] if keys else crash.key(),
        f"env.to(device) moved {type(base).__name__} and every transform off the host. {crash.found}",
        "an env that survives .to(), which a Collector calls for device=, env_device= or max_frames_per_traj=",
        "Build the env with make_env, whose .to() leaves the host side alone, or pass none of those arguments.",
        severity="warning" if any(isinstance(transform, DeviceCast) for transform in chain) else "error",
        transform=crash.transform,
    )
    return True


def _explain_float64(journal: Journal, crash: Crash) -> None:
    fix = static.NARROW_FIRST
    if crash.in_policy:
        fix = "Keep the policy's weights and constants in float32."
    elif crash.by_user:
        fix = "Convert it to float32 before it reaches the device. NumPy's arrays are float64 unless told otherwise."
    elif _skips_inverse_cast(crash):
        fix = _NAME_THE_DEVICE
    elif crash.resetting and crash.doer is not None and crash.transform is None and crash.doer.batch_size:
        fix = "A partial reset of a stock batch pulls its float64 onto the device. Use make_env(env, num_envs=N)."
    elif "to" in crash.functions and "__init__" in crash.functions and isinstance(crash.doer, EnvBase):
        fix = "Wrapping a TransformedEnv again, or passing device=, moves its base env too. " + fix
    keys = [None] if crash.in_policy else _float64_keys(crash) or [crash.key()]
    for key in keys:
        if key is None and crash.location is None and journal.has(["float64"]):
            continue
        if key is None or not journal.has(["float64"], key):
            expected = "float32: MPS has no float64"
            crash.report(journal, "float64", key, crash.found, expected, fix)


def _float64_keys(crash: Crash) -> list[Any]:
    if state := [name for name, tensor, _ in state_of(crash.transform) if tensor.dtype == torch.float64]:
        return state
    keys: list[Key] = []
    for value in crash.values():
        if isinstance(value, (TensorDictBase, Composite)):
            leaves = tensors(value) if isinstance(value, TensorDictBase) else leaf_specs(value)
            found = [key for key, leaf in leaves.items() if leaf.dtype == torch.float64]
            keys = found or keys  # The outermost has the whole path.
    paths = [[n for n in as_path(key) if n != "next" and not re.fullmatch(r"full_\w+_spec", n)] for key in keys]
    return list(dict.fromkeys(as_key(tuple(path)) for path in paths)) or _gym_keys(crash, ("float64",))


def _gym_keys(crash: Crash, dtypes: tuple[str, ...]) -> list[Key]:
    env = crash.gym_env
    if env is None or "__init__" not in crash.functions:
        return []
    return [key for key, space in spaces.env_leaves(env).items() if str(space.dtype) in dtypes]


def _misplaced(crash: Crash) -> tuple[str | None, bool]:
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


def _explain_mixed(crash: Crash) -> tuple[Key | None, str, str]:
    """The key, what was expected and the fix, for tensors that met on two devices."""
    transform = crash.transform
    _, before, after = (None, [], []) if transform is None else neighbours(transform)
    stock_before, stock_after = ([t for t in side if _is_stock_crossing(t)] for side in (before, after))
    name, registered = _misplaced(crash)
    outer = [o for o in crash.owners if isinstance(o, TransformedEnv)]
    casts = [t for env in outer for t in peel(env)[1] if _is_stock_crossing(t)]
    if crash.resetting and casts and not stock_before:
        expected = "the reset mask on the host: the stock DeviceCastTransform does not send it back"
        return "_reset", expected, _USE_OURS
    if name is not None and not stock_after:
        return name, "state on the device of its data", static.misplaced_state_fix(registered and transform is not None)
    if _skips_inverse_cast(crash):
        return crash.key(), "inputs on the host", _NAME_THE_DEVICE
    for state, tensor, kept in state_of(transform) if stock_before or stock_after else ():
        if kept and tensor.ndim and tensor.is_cpu == bool(stock_before):
            return state, "state on the device of its data", static.misplaced_state_fix(registered=True)
    if stock_before and not crash.by_user:
        expected = "its input on the device: after a stock DeviceCastTransform, a transform gets the host's copy"
        return crash.key(), expected, _USE_OURS
    fix = "Create new tensors on the data's device, as torch.zeros_like(x) or device=x.device do."
    if not crash.by_user and crash.doer is not None:
        fix = (
            f"{type(crash.doer).__name__} holds something that .to() does not move. "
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
    return is_crossing(transform) and not isinstance(transform, DeviceCast)


def _explain_refusal(journal: Journal, crash: Crash) -> None:
    """The package's own errors are a fault and then a fix, and start with the key if there is one."""
    message = _message(crash.error)
    key = next(
        (value for value in crash.values("key") if isinstance(value, (str, tuple)) and repr(value) in message), None
    )
    found, _, fix = message.partition(". ")
    found, *wanted = re.split("[,;] expected ", found.removesuffix("."), maxsplit=1)
    expected = "".join(wanted)
    if not expected and fix.startswith("Expected "):
        expected, _, fix = fix.removeprefix("Expected ").removesuffix(".").partition(". ")
    if journal.just_found("key-mismatch") or (key is not None and journal.has([*_VALUE_CODES, "non-finite"], key)):
        return
    code = "overflow" if "overflows" in found else "refused"
    expected = expected or ("a value that fits" if code == "overflow" else "an env that torchrl_devicekit can carry")
    crash.report(journal, code, key, found, expected, fix or "Change the env to give what is expected.")
