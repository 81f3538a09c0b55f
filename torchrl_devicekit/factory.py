"""``make_env``: a correct env for the accelerator, in one call."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable
from typing import Any

import gymnasium
import torch
from gymnasium.vector import VectorEnv
from torchrl.envs import (
    Compose,
    DeviceCastTransform,
    EnvBase,
    ParallelEnv,
    SerialEnv,
    StepCounter,
    Transform,
    TransformedEnv,
)

from torchrl_devicekit.arguments import require_count, require_flag
from torchrl_devicekit.devices import HOST, DeviceLike, host_default, is_host, resolve_device, stay_on_host
from torchrl_devicekit.env import DeviceEnv
from torchrl_devicekit.env.device_env import adopted
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.gym import GymnasiumEnv
from torchrl_devicekit.gym.info import InfoKeys
from torchrl_devicekit.gym.open import refuse_make_kwargs, require_batch
from torchrl_devicekit.transforms import DeviceCast, DoubleToFloat, FloatAction, NormalizeObservation
from torchrl_devicekit.transforms.chain import is_crossing, unnested
from torchrl_devicekit.transforms.frame_skip import FrameSkip


def make_env(
    env: Any,
    *,
    device: DeviceLike = "auto",
    transforms: Iterable[Transform] | Transform = (),
    num_envs: int | None = None,
    parallel: bool = False,
    max_steps: int | None = None,
    normalize_obs: bool = False,
    info_keys: InfoKeys = (),
    seed: int | None = None,
    frame_skip: int = 1,
    categorical_action_encoding: bool = False,
    **make_kwargs: Any,
) -> DeviceEnv:
    """Return a ``TransformedEnv`` that simulates on the host and gives float32 data on ``device``.

    ``env`` is an id, a Gymnasium Env or VectorEnv, a TorchRL env, or a callable that returns one. ``transforms`` run
    on the host at full precision; ``append_transform`` adds to the device side. ``max_steps`` adds a StepCounter.
    ``info_keys`` lists names in ``info``, or maps each to its value for when it is absent. Env ``i`` of a batch is
    seeded with ``seed + i``. Other keywords go to ``gymnasium.make``.

    >>> env = make_env("Pendulum-v1", device="cpu", num_envs=2, normalize_obs=True, seed=0)
    >>> env.rollout(5)["next", "observation"].shape
    torch.Size([2, 5, 3])
    """
    target = resolve_device(device)
    for name, value, least in (("max_steps", max_steps, 1), ("seed", seed, 0)):
        if value is not None:
            require_count(name, value, least)
    require_count("frame_skip", frame_skip)
    require_batch(num_envs, parallel)
    require_flag("normalize_obs", normalize_obs)
    added = adopted(transforms or ())
    with host_default():
        first = None
        if callable(env) and not isinstance(env, (EnvBase, gymnasium.Env, VectorEnv)):
            refuse_make_kwargs(env, make_kwargs)
            first = env()  # Only what it returns tells which library the function is for.
        built = env if first is None else first
        if isinstance(built, EnvBase):
            refuse_make_kwargs(env, make_kwargs)
            _refuse_gymnasium_options(info_keys=info_keys, categorical_action_encoding=categorical_action_encoding)
            given = _torchrl_env(env, first, num_envs, parallel, frame_skip)
            base, before, after = _take_apart(given)
            base = _with_device(base)
            # The outer device, where the env had a cast of its own.
            own = base.device if is_host(given.device) else given.device
            if isinstance(device, str) and device == "auto" and not is_host(own):
                target = own
        else:
            base = GymnasiumEnv(
                env if first is None else _resumed(env, first, num_envs, parallel),
                num_envs=num_envs,
                parallel=parallel,
                info_keys=info_keys,
                frame_skip=frame_skip,
                categorical_action_encoding=categorical_action_encoding,
                reward_dtype=torch.float64,
                **make_kwargs,
            )
            before, after = [], []
        before += added
        if any(isinstance(transform, DeviceCastTransform) for transform in added):
            raise DeviceKitError("transforms holds a device cast, but they run on the host. Pass device= instead.")
        if normalize_obs:
            before.append(NormalizeObservation())
        if max_steps is not None:
            if "step_count" in base.observation_keys and "step_count" not in base.state_keys:
                raise DeviceKitError(
                    "The env's key 'step_count' collides with that of max_steps. Rename it in the env."
                )
            before.append(StepCounter(max_steps))
        cast = DeviceCast(target, base.device or HOST)
        cast.narrows_state = True
        made = DeviceEnv(base, Compose(*before, FloatAction(), DoubleToFloat(portable=True), cast, *after))
        if seed is not None:
            made.set_seed(seed)
        elif isinstance(built, DeviceEnv) and built.base_env is base:
            made.last_seed = built.last_seed
        return made


def _resumed(make: Callable[[], Any], first: Any, num_envs: int | None, parallel: bool) -> Any:
    """What to give ``GymnasiumEnv`` for a function that has been called once already."""
    if num_envs is None or not isinstance(first, gymnasium.Env):
        return first
    if parallel:
        first.close()
        return make
    made = [first]
    return lambda: made.pop() if made else make()


def _torchrl_env(env: Any, first: EnvBase | None, num_envs: int | None, parallel: bool, frame_skip: int) -> EnvBase:
    built = env if first is None else first
    if not parallel and (num_envs is None or built.batch_size == (num_envs,)):
        return _skipping(built, frame_skip)
    if first is None or num_envs is None:
        raise DeviceKitError(
            f"num_envs={num_envs} and parallel={parallel} do not fit a TorchRL env that is built already or has no "
            "count. Pass num_envs and a callable that returns a new env."
        )
    first.close(raise_if_closed=False)
    make = functools.partial(_member, env, frame_skip, parallel, os.getpid())
    if not parallel:
        return SerialEnv(num_envs, make)
    # Spawned, since a forked child of a process that has used an accelerator is not safe.
    return ParallelEnv(num_envs, make, mp_start_method="spawn", device=HOST)


def _member(make: Callable[[], EnvBase], frame_skip: int, parallel: bool, parent: int) -> EnvBase:
    # ParallelEnv also calls this in the parent, to learn the specs.
    if parallel and os.getpid() != parent:
        stay_on_host()
    env = _skipping(make(), frame_skip)
    if parallel and isinstance(env, DeviceEnv):
        env = env.to(HOST)
    if parallel and not is_host(env.device):
        raise DeviceKitError(
            f"The env function builds its env on {env.device}, but workers stay on the host. "
            "Build it on the CPU, or leave out parallel=True."
        )
    return env


def _skipping(env: EnvBase, frame_skip: int) -> EnvBase:
    if frame_skip == 1:
        return env
    if env.batch_size:
        raise DeviceKitError(
            "frame_skip cannot stop one env of a batch at the end of its episode. "
            "Pass a callable that returns one env, with num_envs."
        )
    # Nested, so that the skipped steps pass through the env's own transforms and no clone of them.
    return TransformedEnv(env, FrameSkip(frame_skip), auto_unwrap=False)


def _take_apart(env: EnvBase) -> tuple[EnvBase, list[Transform], list[Transform]]:
    """The base env, and clones of the transforms on each side of any cast: nested envs lose state and samplers."""
    chain: list[Transform] = []
    while type(env) in (TransformedEnv, DeviceEnv):
        chain[:0] = [transform.clone() for transform in unnested(env.transform)]
        env = env.base_env
        if chain and isinstance(chain[0], FrameSkip):
            break  # See _skipping.
    casts = [index for index, transform in enumerate(chain) if is_crossing(transform)]
    if not casts:
        return env, chain, []
    return env, chain[: casts[0]], [t for i, t in enumerate(chain) if i > casts[0] and i not in casts]


def _with_device(env: EnvBase) -> EnvBase:
    """Have an env without a device declare that of its specs: transforms would take torch's default for it."""
    devices = {spec.device for spec in env.specs.values(True, True) if spec is not None} - {None}
    return env.to(devices.pop()) if env.device is None and len(devices) == 1 else env


def _refuse_gymnasium_options(**options: Any) -> None:
    for name, value in options.items():
        if value:
            raise DeviceKitError(
                f"{name} applies to Gymnasium envs, but this is a TorchRL env, which is taken as it is. "
                "Set it where that env is built, or pass the Gymnasium env or its id."
            )
