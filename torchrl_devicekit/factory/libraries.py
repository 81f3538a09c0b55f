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

from torchrl_devicekit.core.devices import HOST, is_host
from torchrl_devicekit.core.layers import list_layers
from torchrl_devicekit.core.seeds import Seed
from torchrl_devicekit.env import DeviceEnv
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.libs.common.batches import Maker, list_makers, make_adapted
from torchrl_devicekit.libs.common.info import InfoKeys
from torchrl_devicekit.libs.dm_env import SEED_FIX, DmEnv, is_dm_env
from torchrl_devicekit.libs.gymnasium.build import refuse_make_kwargs
from torchrl_devicekit.libs.gymnasium.env import GymnasiumEnv
from torchrl_devicekit.libs.pettingzoo.array_env import refuse_skipping_turns
from torchrl_devicekit.libs.pettingzoo.env import PettingZooEnv
from torchrl_devicekit.libs.pettingzoo.game import is_pettingzoo, is_turn_based
from torchrl_devicekit.libs.vmas import VmasEnv, is_vmas, is_vmas_wrapper
from torchrl_devicekit.processes.fork_server import register_start_method, require_room
from torchrl_devicekit.processes.gym_registry import dump_registry, load_registry
from torchrl_devicekit.processes.serving import close_at_end, set_up_child
from torchrl_devicekit.state import sub_envs
from torchrl_devicekit.transforms.frame_skip import FrameSkip


@dataclass(frozen=True)
class Request:
    """``make_env``'s arguments for the base env."""

    #: The id or env that was passed, or else the result of the first of ``makers``.
    built: Any
    #: A function for each env, unless an id or an env was passed.
    makers: list[Maker]
    #: Whether they were passed as a list, so that each must be called.
    is_list: bool
    num_envs: int | None
    parallel: bool | int
    frame_skip: int
    info_keys: InfoKeys
    categorical_action_encoding: bool
    seed: Seed
    #: ``from_pixels`` and ``pixels_only``, where they were given.
    pixels: dict[str, Any]
    make_kwargs: dict[str, Any]

    @property
    def shared_options(self) -> dict[str, Any]:
        """The keyword arguments that ``GymnasiumEnv`` and ``PettingZooEnv`` both take."""
        names = "num_envs", "parallel", "info_keys", "frame_skip", "categorical_action_encoding", "seed"
        return {name: getattr(self, name) for name in names}

    def wrap_envs(self, wrap: Callable[[Any], object]) -> Request:
        """Return the same request, with ``wrap`` applied to each env."""
        makers: list[Maker] = [functools.partial(make_adapted, wrap, make) for make in self.makers]
        return dataclasses.replace(self, built=wrap(self.built), makers=makers)

    def take_makers(self) -> list[Maker]:
        """Return a function that builds each env. The first returns ``built``; in parallel, that is closed."""
        built = self.built
        makers = list_makers(self.makers or built, not self.makers, self.num_envs, self.parallel)
        if self.parallel:
            built.close()
            return makers
        return [lambda: built, *makers[1:]]

    def refuse(self, kind: str, *names: str) -> None:
        """Raise if there are pixel options or keywords for ``gymnasium.make``, or if one of ``names`` is set."""
        refuse_make_kwargs(self.built, self.make_kwargs)
        is_set = {name: self.frame_skip > 1 if name == "frame_skip" else getattr(self, name) for name in names}
        for name in [*filter(is_set.get, names), *self.pixels]:
            raise DeviceKitError(
                f"{name} applies to Gymnasium envs, but this is a {kind}. "
                "Set it where that env is built, or pass the Gymnasium env or its id."
            )


Opener = Callable[[Request], EnvBase]

_LIBRARIES: list[tuple[Callable[[object], bool], Opener]] = []


def register_library(knows: Callable[[object], bool]) -> Callable[[Opener], Opener]:
    """Return a decorator for the function that makes the base env, for each env that ``knows`` is true of."""

    def register(opener: Opener) -> Opener:
        _LIBRARIES.append((knows, opener))
        return opener

    return register


def open_env(request: Request) -> EnvBase:
    """Return the base env for a request. What no library knows is left to ``GymnasiumEnv``, to take or to refuse."""
    return next((opener for knows, opener in _LIBRARIES if knows(request.built)), _open_gymnasium)(request)


def _open_gymnasium(request: Request) -> EnvBase:
    is_one = isinstance(request.built, gymnasium.Env) and bool(request.makers)
    is_batch = request.is_list or (is_one and request.num_envs is not None)
    return GymnasiumEnv(
        request.take_makers() if is_batch else request.built,
        reward_dtype=torch.float64,
        **request.shared_options,
        **request.pixels,
        **request.make_kwargs,
    )


@register_library(is_dm_env)
def _open_dm_env(request: Request) -> EnvBase:
    refuse_make_kwargs(request.built, request.make_kwargs)
    wrapped = request.wrap_envs(DmEnv)
    if request.seed is not None and wrapped.built.seeder is None:
        raise DeviceKitError(f"seed is {request.seed}, but {type(request.built).__name__} takes none. {SEED_FIX}")
    return _open_gymnasium(wrapped)


@register_library(is_pettingzoo)
def _open_pettingzoo(request: Request) -> EnvBase:
    request.refuse("PettingZoo env")
    return PettingZooEnv(request.take_makers(), **request.shared_options)


@register_library(is_vmas)
def _open_vmas(request: Request) -> EnvBase:
    request.refuse("VMAS env, which carries all of its info", "info_keys")
    is_own_batch = not request.is_list and request.num_envs in (None, request.built.num_envs)
    if request.parallel or not is_own_batch or request.frame_skip > 1:
        raise DeviceKitError(
            f"num_envs={request.num_envs}, parallel={request.parallel} and frame_skip={request.frame_skip} do not fit "
            f"a VMAS env, which steps its {request.built.num_envs} envs as one. Leave them out: give num_envs to "
            "vmas.make_env, and for more processes use make_collector's workers."
        )
    return VmasEnv(request.built, request.categorical_action_encoding)


@register_library(is_vmas_wrapper)
def _refuse_vmas_wrapper(request: Request) -> EnvBase:
    raise DeviceKitError(
        f"Got VMAS's {type(request.built).__name__}, which gives a list of rewards where Gymnasium has one. "
        "Pass what vmas.make_env returns without wrapper=."
    )


@register_library(lambda env: isinstance(env, EnvBase))
def _open_torchrl(request: Request) -> EnvBase:
    request.refuse("TorchRL env, which is taken as it is", "info_keys", "categorical_action_encoding")
    built, num_envs, parallel = request.built, request.num_envs, request.parallel
    if not parallel and not request.is_list and (num_envs is None or built.batch_size == (num_envs,)):
        return _add_frame_skip(built, request.frame_skip)
    if not request.makers or num_envs is None:
        raise DeviceKitError(
            f"num_envs={num_envs} and parallel={parallel} do not fit a TorchRL env that is built already or has no "
            "count. Pass num_envs and a callable that returns a new env."
        )
    built.close(raise_if_closed=False)
    child = (os.getpid(), dump_registry()) if parallel else None
    makers = [functools.partial(_make_sub_env, make, request.frame_skip, child) for make in request.makers]
    make = makers if request.is_list else makers[0]  # From a list, TorchRL builds every env once more for its specs.
    if not parallel:
        return SerialEnv(num_envs, make)
    if not isinstance(parallel, (bool, np.bool_)) and parallel < num_envs:
        warnings.warn(
            f"parallel={parallel}, but TorchRL envs cannot share a process: each of the {num_envs} gets its own. "
            "Pass parallel=True, or use make_collector's workers over a serial batch.",
            stacklevel=4,
        )
    require_room(num_envs)
    # Daemonic, so that the program's exit ends them if the env was never closed.
    batch = ParallelEnv(num_envs, make, mp_start_method=register_start_method(), device=HOST, daemon=True)
    return sub_envs.send_tasks(batch)


def _make_sub_env(make: Callable[[], EnvBase], frame_skip: int, child: tuple[int, dict[str, bytes]] | None) -> EnvBase:
    """Build one env of a stock batch. For a ``ParallelEnv``, ``child`` has the parent's process id and registry."""
    if child is None:
        return _add_frame_skip(make(), frame_skip)
    parent, registry = child
    in_child = os.getpid() != parent  # ParallelEnv also calls this in the parent, to learn the specs.
    if in_child:
        set_up_child()
        load_registry(registry)
    env = _add_frame_skip(make(), frame_skip)
    if isinstance(env, DeviceEnv):
        env = env.to(HOST)
    if not is_host(env.device):
        raise DeviceKitError(
            f"The env function builds its env on {env.device}, but workers stay on the host. "
            "Build it on the CPU, or leave out parallel=True."
        )
    if in_child:
        sub_envs.take_tasks(env)
        close = close_at_end(env.close)  # TorchRL's worker closes it only when it is asked to.
        vars(env)["close"] = lambda **options: close()
    return env


def _add_frame_skip(env: EnvBase, frame_skip: int) -> EnvBase:
    if frame_skip == 1:
        return env
    if env.batch_size:
        raise DeviceKitError(
            "frame_skip cannot stop one env of a batch at the end of its episode. "
            "Pass a callable that returns one env, with num_envs."
        )
    if _takes_turns(list_layers(env)[-1]):
        refuse_skipping_turns(frame_skip)
    # Nested, so that the skipped steps pass through the env's own transforms and no clone of them.
    return TransformedEnv(env, FrameSkip(frame_skip), auto_unwrap=False)


def _takes_turns(env: EnvBase) -> bool:
    if isinstance(env, PettingZooWrapper):
        return not env.parallel
    return isinstance(env, PettingZooEnv) and is_turn_based(env.pettingzoo_env)
