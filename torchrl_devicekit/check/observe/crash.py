"""An exception from a run: its code, and what its frames tell."""

from __future__ import annotations

import dis
import re
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, TypeVar

import torch
from torchrl.envs import Compose, EnvBase, Transform

from torchrl_devicekit.check.observe.structure import wrapped_gym_env
from torchrl_devicekit.core.dtypes import Key
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.testing.device.faults import fault_of
from torchrl_devicekit.testing.device.locations import is_users, line_of, stack_of, users_frames

_Function = TypeVar("_Function", bound=Callable[..., Any])
_POLICY_CODE: set[CodeType] = set()

#: What torch and TorchRL raise has no code, so it gets one here: the code, the type, and a pattern in the message.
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


def runs_the_policy(function: _Function) -> _Function:
    """Mark a function whose crashes are the policy's."""
    _POLICY_CODE.add(function.__code__)
    return function


class Crash:
    """The event for an exception. ``code`` is its own or that of its upstream message, and ``None`` for a user's."""

    def __init__(self, error: BaseException, device: torch.device) -> None:
        self.error, self.device, self.stack = error, device, stack_of(error)
        causes = [error] if error.__cause__ is None else [error, error.__cause__]
        #: What the simulated device objected to, and the package's own error, if it is either.
        self.fault = next(filter(None, map(fault_of, causes)), None)
        self.refusal = error if isinstance(error, DeviceKitError) else None
        upstream = [cause for cause in causes if _is_upstreams(cause)]
        self.upstream_text = " ".join(map(message, upstream))
        self.code = self.fault.code if self.fault else self.refusal.code if self.refusal else _code_of(upstream)
        self.found = f"{type(error).__name__}: {message(error):.300}".removesuffix(": ")
        self.location = line_of(self.stack)
        self.functions = [frame.f_code.co_name for frame, _ in self.stack]
        self.owners = [frame.f_locals.get("self") for frame, _ in self.stack]
        self.in_policy = any(frame.f_code in _POLICY_CODE for frame, _ in self.stack)
        parts = (o for o in self.owners if isinstance(o, (Transform, EnvBase)) and not isinstance(o, Compose))
        #: The innermost transform or env that was running.
        self.running = next(parts, None)
        self.transform = self.running if isinstance(self.running, Transform) else None
        self.gym_env = next((env for o in self.owners if isinstance(o, EnvBase) and (env := wrapped_gym_env(o))), None)
        self.resetting = any(name in ("_reset", "reset") for name in self.functions)
        #: The env that a ``Collector`` was moving to the device, if this happened under one.
        self.moved: EnvBase | None = None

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
            if (
                self.running is not None
                and variables.get("self") is self.running
                and "_apply" not in frame.f_code.co_name
            ):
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


def message(error: BaseException) -> str:
    """An exception's text on one line, even if it cannot be printed."""
    try:
        return " ".join(str(error).split())
    except Exception:
        return ""


def _is_upstreams(error: BaseException) -> bool:
    """Whether the words are a library's: not the package's, nor those of a ``raise`` or ``assert`` of the user's."""
    entry = error.__traceback__
    if entry is None or isinstance(error, DeviceKitError):
        return False
    while entry.tb_next is not None:
        entry = entry.tb_next
    code = entry.tb_frame.f_code
    raised_there = dis.opname[code.co_code[entry.tb_lasti]] == "RAISE_VARARGS"
    return not (raised_there and is_users(entry.tb_frame.f_globals.get("__name__"), code.co_filename))


def _code_of(errors: list[BaseException]) -> str | None:
    for code, kind, pattern in UPSTREAM_MESSAGES:
        if any(isinstance(error, kind) and re.search(pattern, message(error)) for error in errors):
            return code
    return None
