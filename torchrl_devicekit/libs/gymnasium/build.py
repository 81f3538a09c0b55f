"""Builds one Gymnasium env from an id or a function. A child process runs this, so nothing here imports torch."""

from __future__ import annotations

import dataclasses
import functools
import sys
from collections.abc import Mapping
from typing import Any

import gymnasium
from gymnasium import Env
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv

from torchrl_devicekit.core.arguments import require_flag
from torchrl_devicekit.core.libraries import get_library
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.libs.common.batches import make_adapted
from torchrl_devicekit.libs.common.info import ParsedInfoKeys
from torchrl_devicekit.libs.gymnasium.array_env import OLD_API_FIX, GymArrayEnv
from torchrl_devicekit.libs.gymnasium.wrappers import RepeatAction, add_pixels

_EXTRAS = {"mujoco": "torchrl-devicekit[mujoco]"}


@dataclasses.dataclass(frozen=True)
class EnvBuilder:
    """``GymnasiumEnv``'s options for each env, with a method to make one from an id and one to wrap a built one."""

    categorical: bool
    info_keys: ParsedInfoKeys
    frame_skip: int
    #: ``from_pixels`` and ``pixels_only``, where they were given.
    pixels: dict[str, bool]

    def from_id(self, env: str | EnvSpec, kwargs: dict[str, Any]) -> GymArrayEnv:
        """Make the env. The pixel options go to its constructor if that takes them, which only a call can tell."""
        theirs = dict(self.pixels)
        ours: dict[str, bool] = {}
        while True:
            rendering = {"render_mode": "rgb_array"} if ours.get("from_pixels") else {}
            try:
                make = functools.partial(make_gym_env, env, rendering | kwargs | theirs)
                return make_adapted(dataclasses.replace(self, pixels=ours).from_env, make)
            except TypeError as error:
                refused = [name for name in theirs if f"unexpected keyword argument '{name}'" in str(error)]
                if not refused:
                    raise
                ours.update((name, theirs.pop(name)) for name in refused)

    def from_env(self, env: object) -> GymArrayEnv:
        """Wrap an env that is built already."""
        if isinstance(env, VectorEnv):
            raise DeviceKitError("The env function returned a VectorEnv, which is a batch already. Leave out num_envs.")
        if not isinstance(env, gymnasium.Env) or is_envpool(env):
            raise DeviceKitError(_explain_non_env(env), code="not-an-env")
        if isinstance(env.unwrapped, VectorEnv):
            raise DeviceKitError(
                f"{type(env).__name__} wraps one env, but {type(env.unwrapped).__name__} under it is a batch. "
                "Use the wrappers in gymnasium.wrappers.vector."
            )
        env = RepeatAction(env, self.frame_skip) if self.frame_skip > 1 else env
        env = add_pixels(env, self.pixels.get("pixels_only", True)) if self.wants_pixels() else env
        return GymArrayEnv(env, self.categorical, self.info_keys)

    def wants_pixels(self) -> bool:
        """Return whether frames are to be observed. Raise if a pixel option is no flag."""
        for name, value in self.pixels.items():
            require_flag(name, value)
        return bool(self.pixels.get("from_pixels"))


def is_envpool(env: object) -> bool:
    """Return whether ``env`` is one of EnvPool's pools, of any ``env_type``."""
    library = sys.modules.get("envpool.python.envpool")
    return library is not None and isinstance(env, library.EnvPoolMixin)


def refuse_make_kwargs(env: object, make_kwargs: Mapping[str, Any]) -> None:
    """Raise if there are arguments for ``gymnasium.make`` though ``env`` is no id."""
    if make_kwargs:
        raise DeviceKitError(
            f"Got the arguments {sorted(make_kwargs)}, which go to gymnasium.make, but the env is a "
            f"{type(env).__name__}, not an id. Check their spelling, or pass them where the env is built."
        )


def _explain_non_env(found: object) -> str:
    """Return the message for something that was passed or returned in place of an env."""
    if is_envpool(found):
        return (
            f"Got a {type(found).__name__}, expected a pool that is a Gymnasium VectorEnv. Make it with "
            "env_type='gymnasium', in EnvPool 1.2.2 or later."
        )
    if any(get_library(kind) == "gym" for kind in type(found).__mro__):
        return f"Got a {type(found).__name__} of the old gym package, expected Gymnasium. {OLD_API_FIX}"
    return (
        f"Got {found!r:.60} ({type(found).__name__}), expected an env id, a Gymnasium Env or VectorEnv, "
        "a TorchRL env, or a callable that returns one."
    )


def make_gym_env(env: str | EnvSpec, kwargs: dict[str, Any]) -> Env:
    """Call ``gymnasium.make``, with errors that name the fix."""
    name = env if isinstance(env, str) else env.id
    try:
        return gymnasium.make(env, **kwargs)
    except (gymnasium.error.DependencyNotInstalled, ImportError) as error:
        extras = [f" The extra {extra} installs it." for word, extra in _EXTRAS.items() if word in str(error).lower()]
        raise DeviceKitError(f"{name!r} needs a package that is missing: {error}{''.join(extras)}") from error
    except gymnasium.error.Error as error:
        raise DeviceKitError(
            f"Cannot make {name!r}: {error} If another package registers it, write 'package:{name}'."
        ) from error
