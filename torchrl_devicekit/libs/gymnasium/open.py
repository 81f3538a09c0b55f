"""From what a user passes for an env to a source of observations."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv

from torchrl_devicekit.core.arguments import MAX_ENVS, MAX_PROCESSES, require_count, require_flag
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.libs.gymnasium.parallel import Parallel
from torchrl_devicekit.libs.gymnasium.sources import OLD_API_FIX, Env, Serial, Source
from torchrl_devicekit.libs.gymnasium.vector import Vector, is_envpool
from torchrl_devicekit.libs.gymnasium.wrappers import FrameSkip, with_pixels

_EXTRAS = {"mujoco": "torchrl-devicekit[mujoco]"}


def require_batch(num_envs: int | None, parallel: bool | int) -> None:
    """Raise unless these two describe a batch that can fit."""
    if _is_count(parallel):
        require_count("parallel", parallel, least=0)
    else:
        require_flag("parallel", parallel)
    if num_envs is not None:
        one_each = parallel and not (_is_count(parallel) and parallel <= MAX_PROCESSES)
        require_count("num_envs", num_envs, most=MAX_PROCESSES if one_each else MAX_ENVS)


def process_count(num_envs: int, parallel: bool | int) -> int:
    """How many processes share the envs: one for each with ``True``, and never more than that."""
    return min(int(parallel), num_envs) if _is_count(parallel) or not parallel else num_envs


def refuse_make_kwargs(env: object, make_kwargs: Mapping[str, Any]) -> None:
    """Raise if there are arguments for ``gymnasium.make`` though ``env`` is no id."""
    if make_kwargs:
        raise DeviceKitError(
            f"Got the arguments {sorted(make_kwargs)}, which go to gymnasium.make, but the env is a "
            f"{type(env).__name__}, not an id. Check their spelling, or pass them where the env is built."
        )


def not_an_env(found: object) -> DeviceKitError:
    """The error for something that was passed or returned in place of an env."""
    if is_envpool(found):
        return DeviceKitError(
            f"Got a {type(found).__name__}, expected a pool that is a Gymnasium VectorEnv. Make it with "
            "env_type='gymnasium', in EnvPool 1.2 or later.",
            code="not-an-env",
        )
    if any(kind.__module__.partition(".")[0] == "gym" for kind in type(found).__mro__):
        return DeviceKitError(
            f"Got a {type(found).__name__} of the old gym package, expected Gymnasium. {OLD_API_FIX}", code="not-an-env"
        )
    return DeviceKitError(
        f"Got {found!r:.60} ({type(found).__name__}), expected an env id, a Gymnasium Env or VectorEnv, "
        "a TorchRL env, or a callable that returns one.",
        code="not-an-env",
    )


def open_source(
    env: Any,
    num_envs: int | None,
    parallel: bool | int,
    frame_skip: int,
    info_names: Sequence[str],
    make_kwargs: Mapping[str, Any],
    pixels: Mapping[str, Any] | None = None,
) -> Source:
    """Make or adopt the envs that ``GymnasiumEnv``'s arguments describe. ``pixels`` holds those given of its two."""
    require_count("frame_skip", frame_skip)
    require_batch(num_envs, parallel)
    if parallel and num_envs is None:
        raise DeviceKitError(f"parallel={parallel} needs num_envs: pass the number of envs, as in num_envs=4.")
    pixels = dict(pixels or {})
    if isinstance(env, (str, EnvSpec)):
        build = functools.partial(_build_from_id, _registered(env), dict(make_kwargs), frame_skip, pixels)
    else:
        refuse_make_kwargs(env, make_kwargs)
        is_function = callable(env) and not isinstance(env, (gymnasium.Env, VectorEnv))
        if not is_function or num_envs is None:
            return _adopt(env() if is_function else env, num_envs, parallel, frame_skip, pixels)
        build = functools.partial(_build, env, frame_skip, pixels)
    if parallel and num_envs is not None:
        return Parallel([build] * num_envs, process_count(num_envs, parallel), info_names)
    return Serial([build() for _ in range(num_envs or 1)])


def _adopt(env: Any, num_envs: int | None, parallel: bool | int, frame_skip: int, pixels: Mapping[str, Any]) -> Source:
    size = env.num_envs if isinstance(env, VectorEnv) else 1
    if parallel or num_envs not in (None, size):
        raise DeviceKitError(
            f"num_envs={num_envs}{f' with parallel={parallel}' if parallel else ''} needs envs of its own, but got one "
            f"{type(env).__name__} that is built already. Pass an id, or a callable that returns a new Env."
        )
    if not isinstance(env, VectorEnv):
        return Serial([_wrapped(env, frame_skip, pixels)])
    fix = "Pass an id or a callable that returns an Env, with num_envs."
    if frame_skip > 1:
        raise DeviceKitError(f"frame_skip cannot stop one sub-env of a VectorEnv at the end of its episode. {fix}")
    if _wants_pixels(pixels):
        raise DeviceKitError(f"from_pixels cannot render a sub-env of a VectorEnv before its autoreset. {fix}")
    return Vector(env)


def _is_count(parallel: Any) -> bool:
    return hasattr(parallel, "__index__") and not isinstance(parallel, (bool, np.bool_))


def _registered(env: str | EnvSpec) -> str | EnvSpec:
    """The registry's entry, where there is one: a worker's registry lacks what this process added."""
    return gymnasium.registry.get(env, env) if isinstance(env, str) else env


def _make(env: str | EnvSpec, kwargs: dict[str, Any]) -> Env:
    name = env if isinstance(env, str) else env.id
    try:
        # By name where possible: given a spec, gymnasium.make skips what it does for names, such as its warnings.
        return gymnasium.make(name if name in gymnasium.registry and _registered(name) is env else env, **kwargs)
    except (gymnasium.error.DependencyNotInstalled, ImportError) as error:
        extras = [f" The extra {extra} installs it." for word, extra in _EXTRAS.items() if word in str(error).lower()]
        raise DeviceKitError(f"{name!r} needs a package that is missing: {error}{''.join(extras)}") from error
    except gymnasium.error.Error as error:
        raise DeviceKitError(
            f"Cannot make {name!r}: {error} If another package registers it, write 'package:{name}'."
        ) from error


def _build_from_id(env: str | EnvSpec, kwargs: dict[str, Any], frame_skip: int, pixels: Mapping[str, Any]) -> Env:
    """The pixel arguments are the constructor's if it takes them. Behind ``**kwargs``, only a call can tell."""
    theirs = dict(pixels)
    ours: dict[str, Any] = {}
    while True:
        rendering = {"render_mode": "rgb_array"} if ours.get("from_pixels") else {}
        try:
            return _wrapped(_make(env, rendering | kwargs | theirs), frame_skip, ours)
        except TypeError as error:
            refused = [name for name in theirs if f"unexpected keyword argument '{name}'" in str(error)]
            if not refused:
                raise
            ours.update((name, theirs.pop(name)) for name in refused)


def _build(make: Callable[[], Any], frame_skip: int, pixels: Mapping[str, Any]) -> Env:
    return _wrapped(make(), frame_skip, pixels)


def _wrapped(env: Any, frame_skip: int, pixels: Mapping[str, Any]) -> Env:
    if isinstance(env, VectorEnv):
        raise DeviceKitError("The env function returned a VectorEnv, which is a batch already. Leave out num_envs.")
    if not isinstance(env, gymnasium.Env) or is_envpool(env):
        raise not_an_env(env)
    if isinstance(env.unwrapped, VectorEnv):
        raise DeviceKitError(
            f"{type(env).__name__} wraps one env, but {type(env.unwrapped).__name__} under it is a batch. "
            "Use the wrappers in gymnasium.wrappers.vector."
        )
    env = FrameSkip(env, frame_skip) if frame_skip > 1 else env
    return with_pixels(env, pixels.get("pixels_only", True)) if _wants_pixels(pixels) else env


def _wants_pixels(pixels: Mapping[str, Any]) -> bool:
    for name, value in pixels.items():
        require_flag(name, value)
    return bool(pixels.get("from_pixels"))
