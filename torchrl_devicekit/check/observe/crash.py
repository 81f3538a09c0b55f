"""An exception from a run, with its error code and what its stack frames tell about it."""

from __future__ import annotations

import dis
import re
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, TypeVar

import torch
from torchrl.envs import Compose, EnvBase, Transform

from torchrl_devicekit.check.observe.structure import find_gym_env
from torchrl_devicekit.core.keys import Key
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.testing.device.faults import get_fault
from torchrl_devicekit.testing.device.locations import find_user_line, is_user_code, list_frames, select_user_frames

_Function = TypeVar("_Function", bound=Callable[..., Any])
_POLICY_CODE: set[CodeType] = set()

#: Errors of torch and TorchRL have no code. Each entry gives a code to those of one type whose message matches.
UPSTREAM_MESSAGES: list[tuple[str, type[Exception], str]] = [
    ("float64", TypeError, r"MPS.*float64|float64.*MPS"),
    ("numpy-on-device", TypeError, r"convert \S+ device type tensor to numpy"),
    ("missing-operator", NotImplementedError, r"operator '\S+' is not currently implemented for the MPS device"),
    ("wrong-device", RuntimeError, r"same device|indices should be either on cpu|device type for generator"),
    ("wrong-device", RuntimeError, r"Placeholder storage has not been allocated|Passed CPU tensor to MPS"),
    ("wrong-device", RuntimeError, r"expected on mps|is on cpu but|Input type \(.*\) and weight type"),
    ("absent-device", AssertionError, r"not compiled with \w+ enabled"),
    ("absent-device", RuntimeError, r"not linked with support|no NVIDIA driver|invalid device ordinal"),
    ("unshareable", RuntimeError, r"only available on CPU"),
    ("unsafe-copy", RuntimeError, r"Unaligned blit request"),
    ("unsupported-operation", RuntimeError, r"Adaptive pool MPS|MPS supports tensors with dim|cudnn RNN backward"),
    ("operand-dtype", RuntimeError, r"same dtype|expected (scalar type|m1 and m2)|should be the same"),
    ("operand-dtype", RuntimeError, r"linear for non-float|supported only for Floating types"),
    ("no-statistics", RuntimeError, r'loading state_dict.*transforms\.\d+\.(loc|scale)", whose dim.*Size\(\[0\]\)'),
    ("nested-sampling", RuntimeError, r"rand_action method from the base env"),
]


def mark_as_policy(function: _Function) -> _Function:
    """Mark a function, so that any crash inside it is blamed on the policy."""
    _POLICY_CODE.add(function.__code__)
    return function


class Crash:
    """The event for an exception. ``code`` names its kind, and is ``None`` for one that the user's code raised."""

    def __init__(self, error: BaseException, device: torch.device) -> None:
        self.error, self.device, self.stack = error, device, list_frames(error)
        causes = [error] if error.__cause__ is None else [error, error.__cause__]
        #: ``fault`` is set if the simulated device raised the error, and ``refusal`` if this package did.
        self.fault = next(filter(None, map(get_fault, causes)), None)
        self.refusal = error if isinstance(error, DeviceKitError) else None
        upstream = [cause for cause in causes if _is_library_error(cause)]
        self.upstream_text = " ".join(map(format_message, upstream))
        self.code = self.fault.code if self.fault else self.refusal.code if self.refusal else _match_code(upstream)
        self.found = f"{type(error).__name__}: {format_message(error):.300}".removesuffix(": ")
        self.location = find_user_line(self.stack)
        self.functions = [frame.f_code.co_name for frame, _ in self.stack]
        self.owners = [frame.f_locals.get("self") for frame, _ in self.stack]
        self.in_policy = any(frame.f_code in _POLICY_CODE for frame, _ in self.stack)
        parts = (o for o in self.owners if isinstance(o, (Transform, EnvBase)) and not isinstance(o, Compose))
        #: The innermost transform or env that was running.
        self.running = next(parts, None)
        self.transform = self.running if isinstance(self.running, Transform) else None
        self.gym_env = next((env for o in self.owners if isinstance(o, EnvBase) and (env := find_gym_env(o))), None)
        self.resetting = any(name in ("_reset", "reset") for name in self.functions)
        #: The env that a ``Collector`` was moving to the device, if this happened under one.
        self.moved: EnvBase | None = None

    @property
    def by_user(self) -> bool:
        """Whether the user's code did the work that failed, and did not just put TorchRL's parts together."""
        for entry in select_user_frames(self.stack)[:1]:
            depth = self.stack.index(entry)
            return not any(isinstance(owner, (Transform, EnvBase)) for owner in self.owners[:depth])
        return False

    def iter_variables(self) -> Iterator[object]:
        """Yield the local variables of each frame, from the innermost out to the running transform or env."""
        for frame, _ in self.stack:
            variables = dict(frame.f_locals)
            yield from variables.values()
            is_running = self.running is not None and variables.get("self") is self.running
            if is_running and "_apply" not in frame.f_code.co_name:
                return

    def find_key(self) -> Key | None:
        """Return the key that the running transform was working on, if that can be told."""
        if self.transform is None:
            return None
        for frame, _ in self.stack:
            key = frame.f_locals.get("in_key") if frame.f_locals.get("self") is self.transform else None
            if isinstance(key, (str, tuple)):
                return key
        keys = [*(self.transform.in_keys or ()), *(self.transform.in_keys_inv or ())]
        return keys[0] if len(keys) == 1 else None


def format_message(error: BaseException) -> str:
    """Return an exception's text on one line, or nothing if its ``__str__`` fails."""
    try:
        return " ".join(str(error).split())
    except Exception:
        return ""


def _is_library_error(error: BaseException) -> bool:
    """Whether a library worded the error, and not this package or a ``raise`` or ``assert`` in the user's code."""
    entry = error.__traceback__
    if entry is None or isinstance(error, DeviceKitError):
        return False
    while entry.tb_next is not None:
        entry = entry.tb_next
    code = entry.tb_frame.f_code
    raised_there = dis.opname[code.co_code[entry.tb_lasti]] == "RAISE_VARARGS"
    return not (raised_there and is_user_code(entry.tb_frame.f_globals.get("__name__"), code.co_filename))


def _match_code(errors: list[BaseException]) -> str | None:
    for code, kind, pattern in UPSTREAM_MESSAGES:
        if any(isinstance(error, kind) and re.search(pattern, format_message(error)) for error in errors):
            return code
    return None
