"""An env's twin on the host: the same simulator and host transforms, with no crossing after them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torchrl.envs as stock
from tensordict import TensorDictBase
from torch import nn
from torchrl.envs import Compose, EnvBase, Transform, TransformedEnv

from torchrl_devicekit.collect.host_copy import HostCopy, tensors_of
from torchrl_devicekit.devices import HOST, host_default, is_host
from torchrl_devicekit.env import DeviceEnv
from torchrl_devicekit.transforms import DeviceCast
from torchrl_devicekit.transforms.chain import unnested

#: Device-side transforms that a host copy can stand in for: they are cheap, and hold no state but their buffers.
PORTABLE = (
    *(stock.ActionMask, stock.CatFrames, stock.CatTensors, stock.ClipTransform, stock.FlattenObservation),
    *(stock.InitTracker, stock.ObservationNorm, stock.RewardClipping, stock.RewardScaling, stock.RewardSum),
    *(stock.StepCounter, stock.TargetReturn, stock.TensorDictPrimer, stock.TimeMaxPool),
)


def obstacle(env: EnvBase) -> str | None:
    """Why ``env`` has no twin, or ``None`` if it has one."""
    core, after = _core(env)
    if core is None:
        return "the env was not made by make_env"
    if not is_host(core.base_env.device):
        return f"the simulator runs on {core.base_env.device}"
    unknown = [type(transform).__name__ for transform in after if type(transform) not in PORTABLE]
    return f"{unknown[0]} runs on the device side" if unknown else None


class Twin:
    """Gives the twin of an env for which :func:`obstacle` finds none. Stepping the twin steps the env."""

    def __init__(self, env: EnvBase) -> None:
        self._env = env
        self._kept: tuple[object, DeviceEnv] | None = None

    @contextmanager
    def __call__(self) -> Iterator[DeviceEnv]:
        """The twin of the env as it now is. What it changes in device-side buffers reaches the env at the end."""
        core, after = _core(self._env)
        assert core is not None
        with host_default():
            if self._kept is not None and self._kept[0] is core.cast.epoch:
                yield self._kept[1]
                return
            copy = HostCopy(nn.ModuleList(transform.clone() for transform in after))
            # ActionMask writes into the specs of the env that holds it.
            before = [t.clone() if type(t) is stock.ActionMask else _Borrowed(t) for t in core.sides()[0]]
            twin = DeviceEnv(core.base_env, Compose(*before, DeviceCast(HOST), *copy.value))
            self._kept = None if any(map(tensors_of, after)) else (core.cast.epoch, twin)
            yield twin
        copy.write_back(core.device)


def resume(twin: DeviceEnv, start: TensorDictBase) -> None:
    """Prepare ``twin`` to step from ``start``, which it may not have made itself."""
    for transform in unnested(twin.transform):
        if type(transform) is stock.ActionMask:
            transform._call(start)  # Masks the spec.


class _Borrowed(Compose):
    """Runs a transform that stays its own env's. A clone would not share all of its state."""

    def __init__(self, transform: Transform) -> None:
        super().__init__()
        self.transforms.append(transform)

    def set_container(self, container: Transform | EnvBase) -> None:
        Transform.set_container(self, container)

    def reset_parent(self) -> None:
        Transform.reset_parent(self)

    def empty_cache(self) -> None:
        Transform.empty_cache(self)

    def to(self, *args: Any, **kwargs: Any) -> _Borrowed:
        return self

    def train(self, mode: bool = True) -> _Borrowed:
        return self


def _core(env: EnvBase) -> tuple[DeviceEnv | None, list[Transform]]:
    """The ``DeviceEnv`` within ``env``, which ``max_frames_per_traj`` wraps, and all transforms after its cast."""
    outer: list[Transform] = []
    while type(env) is TransformedEnv:
        outer[:0], env = unnested(env.transform), env.base_env
    return (env, [*env.sides()[1], *outer]) if isinstance(env, DeviceEnv) else (None, [])
