"""Which file and line are the user's."""

from __future__ import annotations

import functools
import inspect
import sys
import traceback
from collections.abc import Sequence
from types import FrameType
from typing import Any

_LIBRARIES = frozenset({"torch", "tensordict", "torchrl", "torchrl_devicekit", "gymnasium", "numpy", "pyvers"})
_TRANSFORM_HOOKS = ("_apply_transform", "_call", "_step", "_inv_apply_transform", "_inv_call", "_reset", "forward")

Stack = list[tuple[FrameType, int]]


def is_users(module: str | None, filename: str) -> bool:
    """Whether code is neither the standard library's nor that of a library which stands between a user and torch."""
    package = (module or "").partition(".")[0]
    # A user's file may be named like a module of the standard library, such as ``test`` or ``code``.
    standard = package in sys.stdlib_module_names and filename.startswith((sys.base_prefix, "<frozen"))
    return package not in _LIBRARIES and not standard


def stack_of(error: BaseException) -> Stack:
    """The frames that ``error`` passed through, innermost first, and before them those of its cause."""
    frames = list(traceback.walk_tb(error.__traceback__))[::-1]
    return frames if error.__cause__ in (None, error) else [*stack_of(error.__cause__), *frames]


def users_frames(stack: Stack) -> Stack:
    """The user's frames, innermost first, with those of installed packages last."""
    frames = [entry for entry in stack if is_users(entry[0].f_globals.get("__name__"), entry[0].f_code.co_filename)]
    return sorted(frames, key=lambda entry: "site-packages" in entry[0].f_code.co_filename)


def line_of(stack: Stack) -> str | None:
    """The user's line in a stack."""
    return next((f"{frame.f_code.co_filename}:{line}" for frame, line in users_frames(stack)), None)


def definition(thing: Any, methods: Sequence[str] = _TRANSFORM_HOOKS) -> str | None:
    """Where the user defined a function, or the first of an object's ``methods`` that is theirs."""
    while isinstance(thing, functools.partial):
        thing = thing.func
    candidates: list[Any]
    if inspect.isroutine(thing):
        candidates = [thing]
    else:
        cls = thing if isinstance(thing, type) else type(thing)
        candidates = [getattr(cls, name, None) for name in methods]
        # TorchRL and Gymnasium both wrap a user's function in an object of their own.
        held = {} if isinstance(thing, type) else getattr(thing, "__dict__", {})
        candidates += [value for value in held.values() if inspect.isfunction(value)]
    for candidate in candidates:
        function = inspect.unwrap(candidate) if callable(candidate) else None
        code = getattr(function, "__code__", None)
        if code is not None and is_users(function.__module__, code.co_filename):
            return f"{code.co_filename}:{code.co_firstlineno}"
    return None


def gym_definition(env: Any, method: str = "step") -> str | None:
    """The user's ``method`` nearest the outside of a Gymnasium env and its wrappers."""
    layer = env
    while layer is not None:
        if found := definition(
            layer, ("observation", "reward", "action", method) if layer is not env.unwrapped else (method,)
        ):
            return found
        layer = None if layer is env.unwrapped else getattr(layer, "env", None)
    return None
