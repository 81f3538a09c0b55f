"""``make_env``: a correct env for the accelerator, in one call."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import gymnasium
from gymnasium.vector import VectorEnv
from torchrl.envs import Compose, DeviceCastTransform, EnvBase, StepCounter, Transform

from torchrl_devicekit.core.arguments import require_count, require_flag
from torchrl_devicekit.core.devices import HOST, DeviceLike, host_default, is_host, resolve_device
from torchrl_devicekit.core.seeds import Seed, parse_seed
from torchrl_devicekit.env import DeviceEnv
from torchrl_devicekit.env.device_env import flatten_transforms
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.factory.handover import Handover
from torchrl_devicekit.factory.libraries import Request, open_env
from torchrl_devicekit.libs.common.batches import count_functions, require_batch
from torchrl_devicekit.libs.common.info import InfoKeys
from torchrl_devicekit.libs.gymnasium.build import refuse_make_kwargs
from torchrl_devicekit.transforms import DeviceCast, DoubleToFloat, FloatAction, NormalizeObservation


def make_env(
    env: object,
    *,
    device: DeviceLike = "auto",
    transforms: Iterable[Transform] | Transform = (),
    num_envs: int | None = None,
    parallel: bool | int = False,
    max_steps: int | None = None,
    normalize_obs: bool = False,
    info_keys: InfoKeys = (),
    seed: Seed = None,
    frame_skip: int = 1,
    categorical_action_encoding: bool = False,
    from_pixels: bool | None = None,
    pixels_only: bool | None = None,
    **make_kwargs: Any,
) -> DeviceEnv:
    """Return a ``TransformedEnv`` that simulates on the host and gives float32 data on ``device``.

    A TorchRL env remains ``env.base_env``, with its own seeding, frame skip and info readers, and stays on an
    accelerator if it is on one. Its transform objects are the ones that run. The new env gets a clone of one that an
    earlier ``make_env`` has, and of one that follows a device cast if the device differs. Adding a transform to one of
    the two envs, or assigning to the stock env's ``transform``, leaves the other as it is. A pickle or a deep copy of
    the stock env includes the new env.

    An id such as ``"package:Id-v0"`` imports that package first. A batch has at most 100,000 envs, all of one library.
    A TorchRL batch takes a list of seeds only if it is a ``SerialEnv`` or was built here. A TorchRL env with a
    ``rand_action`` of its own keeps it, and judges its discrete actions itself. The new env can be pickled and copied
    if its simulator can. ``help(GymnasiumEnv)`` has more on pixels, ``info`` and vector envs.

    Args:
        env: A Gymnasium id, an env of Gymnasium, PettingZoo, dm_env, VMAS, EnvPool or TorchRL, a function that
            returns one, or a list with a function for each env of a batch.
        device: Where the data goes. ``"auto"`` is the device that ``detect_device`` returns.
        transforms: Transforms that run on the host, at full precision. ``append_transform`` adds to the device side.
        num_envs: Makes a batch of that many envs, from an id or a function.
        parallel: ``True`` steps each env of the batch in a process of its own. A number shares the envs among that
            many processes.
        max_steps: Adds a ``StepCounter`` that truncates episodes at that length.
        normalize_obs: Whether to add a ``NormalizeObservation`` after ``transforms``.
        info_keys: The names in ``info`` to put in the data, or a dict from each name to its value when it is absent.
        seed: Seeds the next reset. Env ``i`` of a batch gets ``seed + i``, or its own seed from a list.
        frame_skip: How many times each action is repeated. The rewards are summed.
        categorical_action_encoding: Whether discrete spaces are indices from 0, and not one-hot vectors.
        from_pixels: Whether to add rendered frames as ``"pixels"``, as TorchRL's ``GymEnv`` does.
        pixels_only: Whether those frames replace the other observations.
        **make_kwargs: Keywords for ``gymnasium.make``.

    Raises:
        DeviceKitError: If the device is absent, an argument does not suit the env, or a space has no layout in tensors.

    Example:
        >>> env = make_env("Pendulum-v1", device="cpu", num_envs=2, normalize_obs=True, seed=0)
        >>> env.rollout(5)["next", "observation"].shape
        torch.Size([2, 5, 3])
    """
    target = resolve_device(device)
    if max_steps is not None:
        require_count("max_steps", max_steps)
    if isinstance(env, (list, tuple)):
        num_envs = count_functions(env, num_envs)
    require_count("frame_skip", frame_skip)
    require_batch(num_envs, parallel)
    seed = parse_seed(seed)
    require_flag("normalize_obs", normalize_obs)
    require_flag("categorical_action_encoding", categorical_action_encoding)
    added = flatten_transforms(transforms or ())
    if any(isinstance(transform, DeviceCastTransform) for transform in added):
        raise DeviceKitError("transforms holds a device cast, but they run on the host. Pass device= instead.")
    pixels = {"from_pixels": from_pixels, "pixels_only": pixels_only}
    with host_default():
        makers = list(env) if isinstance(env, (list, tuple)) else []
        if callable(env) and not isinstance(env, (EnvBase, gymnasium.Env, VectorEnv)):
            makers = [env] * (num_envs or 1)
        if makers:
            refuse_make_kwargs(env, make_kwargs)
        built = makers[0]() if makers else env  # Only what a function returns tells which library it is for.
        request = Request(
            built,
            makers,
            is_list=isinstance(env, (list, tuple)),
            num_envs=num_envs,
            parallel=parallel,
            frame_skip=frame_skip,
            info_keys=info_keys,
            categorical_action_encoding=categorical_action_encoding,
            seed=seed,
            pixels={name: value for name, value in pixels.items() if value is not None},
            make_kwargs=make_kwargs,
        )
        given = open_env(request)
        handover = Handover(given)
        base = handover.base
        # The outer device, where the env had a cast of its own.
        own = base.device if is_host(given.device) else given.device
        if isinstance(device, str) and device == "auto" and not is_host(own):
            target = own
        if normalize_obs:
            added.append(NormalizeObservation())
        if max_steps is not None:
            if "step_count" in base.observation_keys and "step_count" not in base.state_keys:
                raise DeviceKitError(
                    "The env's key 'step_count' collides with that of max_steps. Rename it in the env.",
                    code="bad-key",
                    key="step_count",
                )
            added.append(StepCounter(max_steps))
        before, after = handover.take(target)
        before += added
        if before and isinstance(before[0], Compose):
            before.insert(0, Transform())  # TorchRL finds no parent for what is in a Compose that comes first.
        cast = DeviceCast(target, base.device or HOST)
        cast.narrows_state = True
        made = DeviceEnv(base, Compose(*before, FloatAction(), DoubleToFloat(portable=True), cast, *after))
        handover.finish(made)
        if seed is not None:
            made.set_seed(seed)
        elif isinstance(built, DeviceEnv) and built.base_env is base:
            made.last_seed = built.last_seed
        return made
