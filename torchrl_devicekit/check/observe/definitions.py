"""Where the user defined a function or a method."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Sequence

from torchrl_devicekit.libs.common.layers import list_gym_layers
from torchrl_devicekit.testing.device.locations import is_user_code

_TRANSFORM_HOOKS = ("_apply_transform", "_call", "_step", "_inv_apply_transform", "_inv_call", "_reset", "forward")


def locate_definition(thing: object, methods: Sequence[str] = _TRANSFORM_HOOKS) -> str | None:
    """Return the ``file:line`` of a user's function, or of the first of an object's ``methods`` that the user wrote."""
    while isinstance(thing, functools.partial):
        thing = thing.func
    candidates: list[object]
    if inspect.isroutine(thing):
        candidates = [thing]
    else:
        cls = thing if isinstance(thing, type) else type(thing)
        candidates = [getattr(cls, name, None) for name in methods]
        # TorchRL and Gymnasium both wrap a user's function in an object of their own.
        attributes = {} if isinstance(thing, type) else getattr(thing, "__dict__", {})
        candidates += [value for value in attributes.values() if inspect.isfunction(value)]
    for candidate in candidates:
        function = inspect.unwrap(candidate) if callable(candidate) else None
        code = getattr(function, "__code__", None)
        if code is not None and is_user_code(function.__module__, code.co_filename):
            return f"{code.co_filename}:{code.co_firstlineno}"
    return None


def locate_gym_method(env: object, method: str = "step") -> str | None:
    """Return the ``file:line`` of the outermost ``method`` that the user wrote in a Gymnasium env or its wrappers."""
    *wrappers, base = list_gym_layers(env)
    found = (locate_definition(wrapper, ("observation", "reward", "action", method)) for wrapper in wrappers)
    return next(filter(None, found), None) or locate_definition(base, (method,))
