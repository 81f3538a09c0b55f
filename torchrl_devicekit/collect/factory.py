"""``make_collector``: checks its arguments and picks the collector for them."""

from __future__ import annotations

import inspect
import numbers
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import torch
from torchrl.collectors import BaseCollector, Collector
from torchrl.envs import EnvBase, ExplorationType

from torchrl_devicekit.collect.host.choice import ActOn
from torchrl_devicekit.collect.saving import DeviceCollector
from torchrl_devicekit.collect.workers.env_functions import EnvFunctions
from torchrl_devicekit.collect.workers.group import AsyncWorkerGroup, WorkerGroup
from torchrl_devicekit.collect.workers.pool import BackendStarter
from torchrl_devicekit.collect.workers.ray_actors import RayActors, require_ray
from torchrl_devicekit.compat.torchrl_compat import Policy
from torchrl_devicekit.core.arguments import (
    MAX_FRAMES_PER_BATCH,
    MAX_PROCESSES,
    MAX_RAY_WORKERS,
    require_count,
    require_flag,
    require_one_of,
)
from torchrl_devicekit.core.devices import HOST, is_host, resolve_device
from torchrl_devicekit.env import wrapped
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.processes.children import Processes

EnvFunction = Callable[..., EnvBase]

_DEVICES = ("device", "env_device", "policy_device", "storing_device")
_RAY = ("address", "ray_init_config", "remote_configs")
#: The stock options that the package's loop honours. Any other goes to the stock loop, a future one too.
_HONORED = frozenset(
    {"auto_register_policy_transforms", "compact_obs", "exploration_type", "init_random_frames", "max_frames_per_traj"}
    | {"policy_factory", "post_collect_hook", "postproc", "pre_collect_hook", "replay_buffer", "reset_at_each_iter"}
    | {"set_truncated", "split_trajs", "track_traj_ids", "traj_format", "trajs_per_batch", "trust_policy", *_DEVICES}
    | {"no_cuda_sync", "replay_write_mode", "return_same_td", "track_policy_version", "trajs_per_write", "use_buffers"}
    | {"worker_idx"}
)
_FLAGS = ("compact_obs", "reset_at_each_iter", "return_same_td", "set_truncated", "split_trajs", "track_traj_ids")
_KINDS: dict[str, tuple[Callable[[object], bool], str]] = {
    **dict.fromkeys(
        ("init_random_frames", "max_frames_per_traj", "total_frames"),
        (lambda value: isinstance(value, (numbers.Real, torch.Tensor)), "a number"),
    ),
    **dict.fromkeys(
        ("policy", "policy_factory", "post_collect_hook", "postproc", "pre_collect_hook"),
        (callable, "a module or a function"),
    ),
    "exploration_type": (lambda value: not value or value in list(ExplorationType), "an ExplorationType"),
    "replay_buffer": (lambda value: hasattr(value, "extend"), "a replay buffer"),
}
#: What else switches an option off, beside its default.
_OFF = {"compile_policy": False, "cudagraph_policy": False, "weight_sync_schemes": {}, "weight_recv_schemes": {}}


def make_collector(
    env: EnvBase | EnvFunction | Sequence[EnvFunction] | None = None,
    policy: Policy | None = None,
    *,
    frames_per_batch: int,
    total_frames: int = -1,
    act_on: ActOn = "auto",
    workers: int = 0,
    backend: Literal["local", "ray"] | None = "local",
    sync: bool = True,
    resumable: bool = False,
    create_env_fn: EnvBase | EnvFunction | Sequence[EnvFunction] | None = None,
    **collector_kwargs: Any,
) -> BaseCollector:
    """Return a TorchRL collector whose batches have the stock keys and values, on the env's device.

    Args:
        env: An env from ``make_env``, or a function that returns one. With ``workers`` it must be a function, or a
            list with a function for each. Without them, any other TorchRL env works too.
        policy: What the stock ``Collector`` takes. ``None`` acts at random, within action masks.
        frames_per_batch: The frames in a batch, over all envs. It must fit in memory.
        total_frames: The frames after which it stops, or -1 for no end.
        act_on: Where the policy acts. With ``"cpu"`` a CPU copy of it acts, and a batch goes to the device in one
            transfer. ``"auto"`` chooses that for a small policy whose calls rebind none of its attributes, and
            ``"device"`` for any other. The collector's ``act_on`` and ``act_on_reason`` tell the outcome.
        workers: The number of worker processes, each of which builds the env's host side.
        backend: ``"local"`` or ``None`` for processes on this machine, or ``"ray"`` for Ray actors.
        sync: Whether a batch has a row from every worker. Otherwise it is one worker's, as soon as that is ready, and
            the workers go on while the learner learns.
        resumable: Whether ``state_dict()`` also holds the running episodes. A collector that is built anew and loads
            it then gives the batches of the unbroken run, bit for bit.
        create_env_fn: The stock name for ``env``.
        **collector_kwargs: The stock ``Collector``'s options. ``init_random_frames`` counts frames, also for a batch
            of envs, ``policy_device`` sets ``act_on``, and ``create_env_kwargs`` may be a list, with the keywords for
            each worker. ``backend="ray"`` also takes ``address``, ``ray_init_config`` and ``remote_configs``.

    Returns:
        A ``Collector``. For an option that only the stock loop has, it is the stock class itself, with a warning.
        Those are ``compile_policy``, ``cudagraph_policy``, ``interruptor``, ``extend_buffer=False``, and the options
        for weight updaters and schemes.

    Raises:
        DeviceKitError: If an argument is unknown, of the wrong kind, or contradicts another.

    Example:
        >>> from torchrl_devicekit import make_env
        >>> env = make_env("Pendulum-v1", device="cpu")
        >>> [batch.shape for batch in make_collector(env, None, frames_per_batch=10, total_frames=20)]
        [torch.Size([10]), torch.Size([10])]
    """
    if (env is None) == (create_env_fn is None):
        raise DeviceKitError("make_collector needs one env: pass env, or create_env_fn, which is its stock name.")
    env = create_env_fn if env is None else env
    if isinstance(env, (list, tuple)) and len(env) == 1:
        env = env[0]
    require_one_of("act_on", act_on, ("auto", "cpu", "device"))
    backend = "local" if backend is None else backend
    require_one_of("backend", backend, ("local", "ray"))
    require_flag("resumable", resumable)
    require_flag("sync", sync)
    if is_async := sync is not None and not sync:
        _require_async_allowed(workers, resumable)
    require_count("frames_per_batch", frames_per_batch, most=MAX_FRAMES_PER_BATCH)
    require_count("workers", workers, least=0, most=MAX_RAY_WORKERS if backend == "ray" else MAX_PROCESSES)
    pool = _choose_backend(
        backend, workers, {name: collector_kwargs.pop(name) for name in _RAY if name in collector_kwargs}
    )
    make_kwargs = collector_kwargs.pop("create_env_kwargs", None) or {}
    options = _select_given(collector_kwargs)
    if isinstance(name := options.get("exploration_type"), str):  # Hydra configs have "RANDOM".
        options["exploration_type"] = ExplorationType.__members__.get(name.upper(), name)
    _check_options({**options, "policy": policy, "total_frames": total_frames})
    lacking = sorted(options.keys() - _HONORED)
    if workers or not lacking:
        act_on = _apply_policy_device(act_on, options)
    if workers:
        _refuse_with_workers(act_on, lacking)
    if resumable and lacking:
        raise DeviceKitError(f"A resumable collector has no {', '.join(lacking)}. Leave one of them out.")
    options.update(frames_per_batch=frames_per_batch, total_frames=total_frames)
    kind = AsyncWorkerGroup if is_async else WorkerGroup
    group = kind(EnvFunctions(env, make_kwargs, workers), workers, pool) if workers else None
    built = _build(env, make_kwargs) if group is None else group.device_env
    if resumable:
        _require_resumable(built, options)
    if policy is None and "policy_factory" in options:
        policy = options.pop("policy_factory")()
    if not lacking:
        return DeviceCollector(built, policy, act_on=act_on, resumable=resumable, workers=group, **options)
    warnings.warn(
        f"Only the stock Collector has {', '.join(lacking)}, so it is used: it is slower, and the policy acts where it "
        "lives. Pass policy_device='cpu' for its own host copy.",
        stacklevel=2,
    )
    return Collector(built, policy, **options)


def _choose_backend(backend: str, workers: int, ray_options: dict[str, Any]) -> BackendStarter:
    if backend == "local":
        if ray_options:
            raise DeviceKitError(f"{', '.join(ray_options)} is for Ray, but backend is 'local'. Pass backend='ray'.")
        return Processes
    require_ray()
    if not workers:
        raise DeviceKitError("backend='ray' needs workers: pass the number of Ray actors, as in workers=2.")
    return partial(RayActors, **ray_options)


def _select_given(kwargs: dict[str, Any]) -> dict[str, Any]:
    """The stock options that are not at their defaults, with devices as tensors report them."""
    stock = inspect.signature(Collector.__init__).parameters
    if unknown := sorted(kwargs.keys() - stock.keys()):
        raise DeviceKitError(f"make_collector got {', '.join(unknown)}, which Collector does not take. Check the name.")
    given = {name: value for name, value in kwargs.items() if value is not stock[name].default}
    given = {name: value for name, value in given.items() if name not in _OFF or value != _OFF[name]}
    if given.get("replay_buffer") is None:
        given.pop("extend_buffer", None)
    return {name: resolve_device(value) if name in _DEVICES else value for name, value in given.items()}


def _check_options(options: dict[str, Any]) -> None:
    """The stock class takes these as they come, and fails on them later or never."""
    for name, value in options.items():
        if name in _FLAGS:
            require_flag(name, value)
        elif value is not None and name in _KINDS and not _KINDS[name][0](value):
            raise DeviceKitError(f"{name} is {value!r:.60}, expected {_KINDS[name][1]}.")


def _apply_policy_device(act_on: ActOn, options: dict[str, Any]) -> ActOn:
    """``policy_device`` says where the policy acts, and so does ``device="cpu"``."""
    device: torch.device | None = options.get("policy_device")
    if device is None:
        return "cpu" if act_on == "auto" and options.get("device") == HOST else act_on
    meant: ActOn = "cpu" if is_host(device) else "device"
    if act_on not in ("auto", meant):
        raise DeviceKitError(f"act_on={act_on!r} contradicts policy_device={str(device)!r}. Leave one of them out.")
    return meant


def _refuse_with_workers(act_on: str, lacking: list[str]) -> None:
    if act_on == "device":
        raise DeviceKitError("Workers stay on the host, so the policy cannot act on the device. Pass act_on='cpu'.")
    if lacking:
        raise DeviceKitError(f"A collector with workers has no {', '.join(lacking)}. Leave it out, or pass workers=0.")


def _require_async_allowed(workers: int, resumable: bool) -> None:
    if not workers:
        raise DeviceKitError("sync=False lets workers collect while the learner learns, but workers is 0. Pass some.")
    if resumable:
        raise DeviceKitError(
            "With sync=False the order of the batches depends on timing, so no run can be resumed exactly. Leave out "
            "resumable=True: the state still has the counters, weights and statistics."
        )


def _require_resumable(env: EnvBase, options: dict[str, Any]) -> None:
    if wrapped.find_device_env(env) is None:
        raise DeviceKitError(f"resumable=True needs an env from make_env, not a {type(env).__name__}. Pass it through.")
    if options.get("trajs_per_batch") is not None or options.get("replay_write_mode") == "trajectory":
        raise DeviceKitError(
            "resumable=True does not save the unfinished trajectories that trajs_per_batch and "
            "replay_write_mode='trajectory' hold back. Collect by frames, or leave resumable out."
        )


def _build(given: object, make_kwargs: object) -> EnvBase:
    if isinstance(given, EnvBase) and make_kwargs:
        raise DeviceKitError("create_env_kwargs is for an env function, but the env is built already. Leave it out.")
    env = given if isinstance(given, EnvBase) else EnvFunctions(given, make_kwargs, 0).get_maker(0)()
    if not isinstance(env, EnvBase):
        raise DeviceKitError(
            f"Got {env!r:.60} ({type(env).__name__}), expected a TorchRL env or a function that returns one. "
            "Pass it through make_env first."
        )
    return env
