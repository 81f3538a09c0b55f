"""Builds the env to check from whatever the user passed: an id, an env or a function."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

import gymnasium
import torch
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv
from torchrl.envs import EnvBase

from torchrl_devicekit.check.observe.definitions import locate_definition
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.factory.make import make_env
from torchrl_devicekit.libs.gymnasium.build import make_gym_env

GYM = (gymnasium.Env, VectorEnv)


class BadCall(BaseException):
    """Carries the caller's mistake past the handlers that turn exceptions into findings."""

    def __init__(self, error: DeviceKitError) -> None:
        self.error = error


class Subject:
    """What is being checked: its ``name``, the user's line that builds it, and the envs built so far."""

    def __init__(self, env: object) -> None:
        self.given = env
        self._built: list[Any] = []
        self._takes_device = False
        self.location: str | None = None
        if isinstance(env, (str, EnvSpec)):
            self.name = env if isinstance(env, str) else env.id
        elif isinstance(env, GYM):
            self.name = getattr(env.spec, "id", None) or type(env.unwrapped).__name__
        elif isinstance(env, EnvBase):
            self.name = type(env).__name__
        elif callable(env):
            named = env.func if isinstance(env, functools.partial) else env
            self.name = getattr(named, "__name__", type(named).__name__)
            self.location = locate_definition(env, ("__init__", "__call__"))
            self._takes_device = _takes_device(env, self.name)
        else:
            self.name = type(getattr(env, "unwrapped", env)).__name__

    def build(self, device: torch.device) -> object:
        """Return an env of any library. A TorchRL env that the user built is copied, since a check moves it."""
        env = self.given
        if isinstance(env, (str, EnvSpec)):
            try:
                env = make_gym_env(env, {})
            except DeviceKitError as error:
                raise BadCall(error) from None
        elif isinstance(env, EnvBase):
            env = _copy(env)
        elif isinstance(env, GYM) or not callable(env):
            return env
        else:
            env = env(device=device) if self._takes_device else env()
            if isinstance(env, str) or (callable(env) and not isinstance(env, (*GYM, EnvBase))):
                raise self._make_bad_return(env)
        self._built.append(env)
        return env

    def wrap(self, env: object, device: torch.device) -> EnvBase:
        """Return ``make_env(env)``. If ``make_env`` knows no such kind of env, the call was bad."""
        try:
            return make_env(env, device=device)
        except DeviceKitError as error:
            if error.code != "not-an-env":
                raise
            raise (BadCall(error) if env is self.given else self._make_bad_return(env)) from None

    def _make_bad_return(self, found: object) -> BadCall:
        message = f"{self.name} returned {found!r:.60}, expected an env that make_env takes."
        return BadCall(DeviceKitError(message, code="not-an-env"))

    def close(self) -> None:
        """Close the envs that were built here. Errors are ignored, since an env that has crashed may fail to close."""
        while self._built:
            with contextlib.suppress(Exception):
                self._built.pop().close()


def _takes_device(function: Callable[..., object], name: str) -> bool:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return False
    required = [p.name for p in parameters if p.default is p.empty and p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
    if required not in ([], ["device"]):
        raise DeviceKitError(
            f"{name} needs the arguments {required}, expected none or just 'device'. "
            "Wrap it in a function that passes them."
        )
    return bool(required)


def _copy(env: EnvBase) -> EnvBase:
    try:
        return copy.deepcopy(env)
    except Exception as error:
        message = f"A check works on a copy of a TorchRL env, and this one cannot be copied ({error!r:.80})."
        raise BadCall(DeviceKitError(f"{message} Pass a function that builds it.")) from None
