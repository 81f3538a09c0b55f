"""``devicekit check``."""

from __future__ import annotations

import argparse
import contextlib
import ctypes
import dataclasses
import functools
import importlib
import json
import os
import re
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from torchrl_devicekit.errors import DeviceKitError


def main(arguments: argparse.Namespace) -> int:
    """Print the report, and return 0 if it is ok and 1 if not."""
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    with _redirect_stdout():
        from torchrl_devicekit.check import check_env
        from torchrl_devicekit.check.runner.isolation import isolate

        # The user's module is imported with the device in place: it may pick one, or build on it, as it loads.
        with isolate(arguments.device):
            env = _find_env(arguments.env)
            policy = None if arguments.policy is None else _import_attribute(arguments.policy)
            report = check_env(env, device=arguments.device, policy=policy, steps=arguments.steps)
        report = dataclasses.replace(report, env=arguments.env)
    print(json.dumps(report.to_dict(), indent=2) if arguments.json else report)
    return 0 if report.ok else 1


def _find_env(name: str) -> object:
    """Return the env function or the id that ``name`` means. An id may follow the module that registers it."""
    import gymnasium

    path, colon, rest = name.rpartition(":")
    if not colon:
        if name.endswith(".py"):
            raise DeviceKitError(f"{name!r} is a file. Name the function in it that returns the env: {name}:make_env.")
        return name
    module = _import_module(path)
    registered = any(rest in (spec.id, spec.name) for spec in gymnasium.registry.values())
    is_id = not re.fullmatch(r"[\w.]*", rest) or (registered and not hasattr(module, rest))
    return rest if is_id else _import_attribute(name)


def _import_attribute(name: str) -> Any:
    path, colon, rest = name.rpartition(":")
    if not colon:
        raise DeviceKitError(f"Got {name!r}, expected module:name.")
    module = _import_module(path)
    try:
        return functools.reduce(getattr, rest.split("."), module)
    except AttributeError:
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        raise DeviceKitError(f"{path} has no attribute {rest!r}. It defines: {', '.join(own) or 'nothing'}.") from None


def _import_module(path: str) -> ModuleType:
    name = path
    if path.endswith(".py"):
        if not os.path.isfile(path):
            raise DeviceKitError(f"Cannot import {path!r}: there is no such file.")
        folder, name = os.path.split(os.path.abspath(path.removesuffix(".py")))
        sys.path.insert(0, folder)
    try:
        return importlib.import_module(name)
    except (Exception, SystemExit) as error:
        from torchrl_devicekit.testing.device.locations import find_user_line, list_frames

        line = find_user_line(list_frames(error))
        place = f" (at {line})" if line else ""
        raise DeviceKitError(f"Cannot import {path!r}: {type(error).__name__}: {error}{place}") from None


@contextlib.contextmanager
def _redirect_stdout() -> Iterator[None]:
    """Send stdout to stderr. Its file descriptor goes too, since envs print from C and from their workers."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        if os.name == "posix":
            ctypes.CDLL(None).fflush(None)
        os.dup2(saved, 1)
        os.close(saved)
