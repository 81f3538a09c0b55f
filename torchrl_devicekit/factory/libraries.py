"""From an env of any library, or a function that builds one, to the TorchRL env under ``make_env``'s transforms."""

from __future__ import annotations

import dataclasses
import functools
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np
import torch
from torchrl.envs import EnvBase, ParallelEnv, PettingZooWrapper, SerialEnv, TransformedEnv

from torchrl_devicekit.core.devices import HOST, is_host, stay_on_host
from torchrl_devicekit.env import DeviceEnv, sub_envs
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.libs.common.info import InfoKeys
from torchrl_devicekit.libs.dm_env import SEED_FIX, DmEnv, is_dm_env
from torchrl_devicekit.libs.gymnasium import GymnasiumEnv
from torchrl_devicekit.libs.gymnasium.open import refuse_make_kwargs
from torchrl_devicekit.libs.pettingzoo import PettingZooEnv, is_pettingzoo, is_turn_based
from torchrl_devicekit.libs.pettingzoo.table import refuse_skipping_turns
from torchrl_devicekit.libs.vmas import VmasEnv, is_vmas, is_vmas_wrapper
from torchrl_devicekit.transforms.frame_skip import FrameSkip


@dataclass(frozen=True)
class Request:
    """``make_env``'s arguments for the simulator."""

    #: The id or env that was passed, or else the first result of ``make``.
    built: Any
    make: Callable[[], Any] | None
    num_envs: int | None
    parallel: bool | int
    frame_skip: int
    info_keys: InfoKeys
    categorical_action_encoding: bool
    seed: int | None
    #: ``from_pixels`` and ``pixels_only``, where they were given.
    pixels: dict[str, Any]
    make_kwargs: dict[str, Any]

    def wrapped(self, wrap: Callable[[Any], Any]) -> Request:
        """The same request for envs in ``wrap``."""
        make = None if self.make is None else functools.partial(_make_wrapped, self.make, wrap)
        return dataclasses.replace(self, built=wrap(self.built), make=make)

    def resumed(self) -> Any:
        """The one env, or for a batch a function that builds each, and does not waste the one that is built."""
        make = self.make
        if make is None or self.num_envs is None:
            return self.built
        if self.parallel:
            self.built.close()
            return make
        return functools.partial(_first_then, [self.built], make)

    def refuse(self, family: str, *names: str) -> None:
        """Raise if there are pixel options or keywords for ``gymnasium.make``, or if one of ``names`` is set."""
        refuse_make_kwargs(self.built, self.make_kwargs)
        for name in [*(name for name in names if getattr(self, name)), *self.pixels]:
            raise DeviceKitError(
                f"{name} applies to Gymnasium envs, but this is a {family}. "
                "Set it where that env is built, or pass the Gymnasium env or its id."
            )


def open_env(request: Request) -> EnvBase:
    """The TorchRL env for a request. What no family knows is left to ``GymnasiumEnv``, to take or to refuse."""
    return next((opener for knows, opener in _FAMILIES if knows(request.built)), _open_gymnasium)(request)


def _open_gymnasium(request: Request) -> EnvBase:
    return GymnasiumEnv(
        request.resumed() if isinstance(request.built, gymnasium.Env) else request.built,
        num_envs=request.num_envs,
        parallel=request.parallel,
        info_keys=request.info_keys,
        frame_skip=request.frame_skip,
        categorical_action_encoding=request.categorical_action_encoding,
        reward_dtype=torch.float64,
        **request.pixels,
        **request.make_kwargs,
    )


def _open_dm_env(request: Request) -> EnvBase:
    refuse_make_kwargs(request.built, request.make_kwargs)
    wrapped = request.wrapped(DmEnv)
    if request.seed is not None and wrapped.built.seeder is None:
        raise DeviceKitError(f"seed is {request.seed}, but {type(request.built).__name__} takes none. {SEED_FIX}")
    return _open_gymnasium(wrapped)


def _open_pettingzoo(request: Request) -> EnvBase:
    request.refuse("PettingZoo env")
    return PettingZooEnv(
        request.resumed(),
        num_envs=request.num_envs,
        parallel=request.parallel,
        info_keys=request.info_keys,
        frame_skip=request.frame_skip,
        categorical_action_encoding=request.categorical_action_encoding,
    )


def _open_vmas(request: Request) -> EnvBase:
    request.refuse("VMAS env, which carries all of its info", "info_keys")
    if request.parallel or request.num_envs not in (None, request.built.num_envs) or request.frame_skip > 1:
        raise DeviceKitError(
            f"num_envs={request.num_envs}, parallel={request.parallel} and frame_skip={request.frame_skip} do not fit "
            f"a VMAS env, which steps its {request.built.num_envs} envs as one. Leave them out: give num_envs to "
            "vmas.make_env, and for more processes use make_collector's workers."
        )
    return VmasEnv(request.built, request.categorical_action_encoding)


def _refuse_vmas_wrapper(request: Request) -> EnvBase:
    raise DeviceKitError(
        f"Got VMAS's {type(request.built).__name__}, which gives a list of rewards where Gymnasium has one. "
        "Pass what vmas.make_env returns without wrapper=."
    )


def _is_torchrl(env: object) -> bool:
    return isinstance(env, EnvBase)


def _open_torchrl(request: Request) -> EnvBase:
    request.refuse("TorchRL env, which is taken as it is", "info_keys", "categorical_action_encoding")
    built, num_envs, parallel = request.built, request.num_envs, request.parallel
    if not parallel and (num_envs is None or built.batch_size == (num_envs,)):
        return _skipping(built, request.frame_skip)
    if request.make is None or num_envs is None:
        raise DeviceKitError(
            f"num_envs={num_envs} and parallel={parallel} do not fit a TorchRL env that is built already or has no "
            "count. Pass num_envs and a callable that returns a new env."
        )
    built.close(raise_if_closed=False)
    make = functools.partial(_member, request.make, request.frame_skip, bool(parallel), os.getpid())
    if not parallel:
        return SerialEnv(num_envs, make)
    if not isinstance(parallel, (bool, np.bool_)) and parallel < num_envs:
        warnings.warn(
            f"parallel={parallel}, but TorchRL envs cannot share a process: each of the {num_envs} gets its own. "
            "Pass parallel=True, or use make_collector's workers over a serial batch.",
            stacklevel=4,
        )
    # Spawned, since a forked child of a process that has used an accelerator is not safe.
    return sub_envs.send_tasks(ParallelEnv(num_envs, make, mp_start_method="spawn", device=HOST))


_FAMILIES: list[tuple[Callable[[object], bool], Callable[[Request], EnvBase]]] = [
    (_is_torchrl, _open_torchrl),
    (is_pettingzoo, _open_pettingzoo),
    (is_dm_env, _open_dm_env),
    (is_vmas, _open_vmas),
    (is_vmas_wrapper, _refuse_vmas_wrapper),
]


def _make_wrapped(make: Callable[[], Any], wrap: Callable[[Any], Any]) -> Any:
    return wrap(make())


def _first_then(made: list[Any], make: Callable[[], Any]) -> Any:
    return made.pop() if made else make()


def _member(make: Callable[[], EnvBase], frame_skip: int, parallel: bool, parent: int) -> EnvBase:
    # ParallelEnv also calls this in the parent, to learn the specs.
    in_worker = parallel and os.getpid() != parent
    if in_worker:
        stay_on_host()
    env = _skipping(make(), frame_skip)
    if parallel and isinstance(env, DeviceEnv):
        env = env.to(HOST)
    if parallel and not is_host(env.device):
        raise DeviceKitError(
            f"The env function builds its env on {env.device}, but workers stay on the host. "
            "Build it on the CPU, or leave out parallel=True."
        )
    if in_worker:
        sub_envs.take_tasks(env)
    return env


def _skipping(env: EnvBase, frame_skip: int) -> EnvBase:
    if frame_skip == 1:
        return env
    if env.batch_size:
        raise DeviceKitError(
            "frame_skip cannot stop one env of a batch at the end of its episode. "
            "Pass a callable that returns one env, with num_envs."
        )
    if _takes_turns(sub_envs.unwrap(env)):
        refuse_skipping_turns(frame_skip)
    # Nested, so that the skipped steps pass through the env's own transforms and no clone of them.
    return TransformedEnv(env, FrameSkip(frame_skip), auto_unwrap=False)


def _takes_turns(env: EnvBase) -> bool:
    if isinstance(env, PettingZooWrapper):
        return not env.parallel
    return isinstance(env, PettingZooEnv) and is_turn_based(env.pettingzoo_env)
