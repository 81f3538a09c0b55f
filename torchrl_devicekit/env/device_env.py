"""``DeviceEnv``: a ``TransformedEnv`` with a host side and a device side."""

from __future__ import annotations

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.envs import Compose, EnvBase, Transform, TransformedEnv

from torchrl_devicekit import upstream
from torchrl_devicekit.arguments import listed
from torchrl_devicekit.devices import HOST, host_default, is_host, resolve_device
from torchrl_devicekit.env import general, state
from torchrl_devicekit.env.lean import LeanPath
from torchrl_devicekit.env.mixed import MixedPath
from torchrl_devicekit.env.pipeline import Pipeline
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.gym import GymnasiumEnv
from torchrl_devicekit.transfer import move_tensordict
from torchrl_devicekit.transforms import DeviceCast, DoubleToFloat
from torchrl_devicekit.transforms.chain import place, unnested

_OWN_ROLLOUT_OPTIONS = {"auto_reset", "break_when_any_done", "return_contiguous", "tensordict", "trust_policy"}


class DeviceEnv(TransformedEnv):
    """What :func:`make_env` returns: one flat Compose, split in two by a ``DeviceCast``.

    ``to`` moves the device side alone, ``append_transform`` adds to that side, and ``insert_transform`` adds to the
    side on which the index falls. While it knows all its transforms, it steps without TorchRL's machinery.
    """

    #: What ``make_env(seed=)`` or ``set_seed`` was last given.
    last_seed: int | None = None

    @property
    def cast(self) -> DeviceCast:
        """The transform that divides the sides."""
        for transform in unnested(self.transform):
            if isinstance(transform, DeviceCast) and transform.whole:
                return transform
        raise DeviceKitError("The env has lost its DeviceCast. Use append_transform or insert_transform to change it.")

    def sides(self) -> tuple[list[Transform], list[Transform]]:
        """The transforms before the cast and after it."""
        chain, cast = list(unnested(self.transform)), self.cast
        index = next(index for index, transform in enumerate(chain) if transform is cast)
        return chain[:index], chain[index + 1 :]

    @property
    def lean(self) -> LeanPath | None:
        """The fast way to step this env as it now is, if there is one."""
        path = self._path()
        return path if type(path) is LeanPath else None

    def to(self, *args: Any, **kwargs: Any) -> DeviceEnv:
        """Move the device side, in place. The simulator and the host side stay where they are."""
        device, dtype = upstream.parse_to(*args, **kwargs)
        if dtype not in (None, torch.float32):
            raise DeviceKitError(f"Asked to convert the env to {dtype}; it gives float32. Append a DTypeCastTransform.")
        if device is not None and resolve_device(device) != self.cast.device:
            self.cast.device = resolve_device(device)
            self.cast.place_state()
            self.empty_cache()
        return self

    def cpu(self) -> DeviceEnv:
        """``to("cpu")``."""
        return self.to(HOST)

    def cuda(self, device: Any = None) -> DeviceEnv:
        """``to("cuda")``."""
        return self.to("cuda" if device is None else device)

    def append_transform(self, transform: Transform | Callable[[TensorDictBase], TensorDictBase]) -> DeviceEnv:
        """Add a transform at the end of the device side."""
        return self.insert_transform(len(self.transform), transform)

    def insert_transform(
        self, index: int, transform: Transform | Callable[[TensorDictBase], TensorDictBase]
    ) -> DeviceEnv:
        """Add a transform before the one at ``index``, on that one's side; before the cast is on the host."""
        size, cast_index = len(self.transform), len(self.sides()[0])
        if not -size <= index <= size:
            raise DeviceKitError(f"Asked to insert a transform at index {index}, expected {-size} to {size}.")
        index = index + size if index < 0 else index
        for offset, part in enumerate(adopted([transform])):
            on_host = index <= cast_index
            place(part, (self.base_env.device or HOST) if on_host else self.cast.device, narrow=not on_host)
            self.transform.insert(index + offset, part)
        self.empty_cache()
        return self

    def set_seed(self, seed: int | None = None, static_seed: bool = False) -> int | None:
        """Seed the base env and note ``seed`` in ``last_seed``; see ``EnvBase.set_seed``."""
        following = super().set_seed(seed, static_seed=static_seed)
        self.last_seed = None if seed is None else int(seed)
        return following

    def reset(self, tensordict: TensorDictBase | None = None, **kwargs: Any) -> TensorDictBase:
        """Start new episodes; see ``EnvBase.reset``. Over Gymnasium it also takes ``seed`` and ``options``."""
        if tensordict is None and not kwargs and (lean := self.lean) is not None:
            return lean.reset()
        return super().reset(tensordict, **kwargs)

    def step(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Take a step; see ``EnvBase.step``."""
        lean = self.lean
        return lean.step(tensordict) if lean is not None and lean.accepts(tensordict) else super().step(tensordict)

    def step_and_maybe_reset(self, tensordict: TensorDictBase) -> tuple[TensorDictBase, TensorDictBase]:
        """Take a step and reset what has ended; see ``EnvBase.step_and_maybe_reset``."""
        lean = self.lean
        if lean is None or not lean.accepts(tensordict):
            return super().step_and_maybe_reset(tensordict)
        if tensordict.device is None:
            tensordict = move_tensordict(tensordict, lean.device)
        return lean.step_and_maybe_reset(tensordict)

    def rollout(self, max_steps: int, policy: Any = None, callback: Any = None, **kwargs: Any) -> TensorDictBase:
        """Run a policy; see ``EnvBase.rollout``."""
        start, auto_reset = kwargs.get("tensordict"), kwargs.get("auto_reset", True)
        usual = callback is None and kwargs.keys() <= _OWN_ROLLOUT_OPTIONS and max_steps > 0
        if not usual or not isinstance(self.base_env, GymnasiumEnv) or (start is None and not auto_reset):
            return super().rollout(max_steps, policy, callback, **kwargs)
        act = (
            self.rand_action if policy is None else upstream.as_policy(policy, self, kwargs.get("trust_policy", False))
        )
        start = self.reset(start) if auto_reset else self.maybe_reset(start)
        if start.device != self.device:
            start = move_tensordict(start, self.device)
        stop = kwargs.get("break_when_any_done") in (None, True)
        if (lean := self.lean) is None:
            steps = general.run(self, act, start, max_steps, stop_at_done=stop, continues=False)[0]
        else:
            steps = move_tensordict(lean.run(act, start, max_steps, stop_at_done=stop, continues=False)[0], self.device)
        return steps.refine_names(..., "time")

    def any_done(self, tensordict: TensorDictBase) -> bool:
        """Whether an episode has ended, from the host's copy of ``done`` while that is still true to it."""
        done = self._on_host(tensordict, "done")
        if done is None:
            return super().any_done(tensordict)
        if not done.any():
            return False
        tensordict.set("_reset", mask := tensordict.get("done").clone())
        self.cast.mirror.remember(mask, done)
        return True

    def rand_action(self, tensordict: TensorDictBase | None = None) -> TensorDictBase:
        """Sample an action, in the base env's own way if it has one (chess knows its legal moves)."""
        if not has_own_sampler(self.base_env):
            return EnvBase.rand_action(self, tensordict)
        given = None if tensordict is None else self.transform.inv(tensordict.exclude(*self.action_keys))
        action = self.base_env.rand_action(given).select(*self.base_env.action_keys)
        action = move_tensordict(DoubleToFloat(portable=True)(action), self.device)
        if not self.full_action_spec.is_in(action):
            raise DeviceKitError(
                f"{type(self.base_env).__name__} samples its own actions, but a transform has changed the action "
                "spec. Pass a policy, such as RandomPolicy(env.full_action_spec)."
            )
        return action if tensordict is None else tensordict.update(action)

    def state_dict(self, *, destination: Any = None, prefix: str = "", keep_vars: bool = False) -> Mapping[str, Any]:
        """A copy of the transforms' state on the host, which loads on any device and with ``weights_only=True``."""
        destination = OrderedDict() if destination is None else destination
        destination.update((prefix + key, value) for key, value in state.save(self).items())
        return destination

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> None:
        """Take a copy of a saved state. If it does not fit, the env keeps the state that it has."""
        state.load(self, state_dict, strict)

    def close(self, *, raise_if_closed: bool = False) -> None:
        """Close the env. Closing again does nothing."""
        if not self.is_closed or not isinstance(self.base_env, GymnasiumEnv):
            super().close(raise_if_closed=raise_if_closed)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in self.__dict__.items() if key not in ("_lean", "_collector")}

    def __repr__(self) -> str:
        before, after = self.sides()
        lines = [
            f"host side ({self.base_env.device or HOST}):",
            *(f"    {part}" for part in (self.base_env, *before)),
            repr(self.cast),
            f"device side ({self.device}):",
            *(f"    {part}" for part in after or ["no transforms"]),
        ]
        body = "\n".join(lines).replace("\n", "\n    ")
        return f"DeviceEnv(\n    {body}\n)"

    def _path(self) -> LeanPath | MixedPath | None:
        known = self.__dict__.get("_lean")
        if known is None or known[0].epoch is not known[1]:
            cast = self.cast
            _ = self.input_spec, self.output_spec  # Whatever is wrong with the specs is reported on every path.
            known = self.__dict__["_lean"] = cast, cast.epoch, self._find_path()
        return known[2]

    def _find_path(self) -> LeanPath | MixedPath | None:
        before, after = self.sides()
        if pipeline := Pipeline.of(self.base_env, [*before, self.cast, *after]):
            return LeanPath(pipeline, self.device, self.cast.mirror)
        if all(map(MixedPath.allows, after)) and (pipeline := Pipeline.of(self.base_env, before)):
            return MixedPath(LeanPath(pipeline, self.cast.device, self.cast.mirror), after)
        return None

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        path = self._path()
        if type(path) is MixedPath and path.front.accepts(tensordict) and tensordict.device is not None:
            return path.step(tensordict)
        with self._default_device():
            return super()._step(tensordict)

    def _reset(self, tensordict: TensorDictBase | None = None, **kwargs: Any) -> TensorDictBase:
        with self._default_device():
            return super()._reset(tensordict, **kwargs)

    def _reset_proc_data(self, tensordict: TensorDictBase | None, tensordict_reset: TensorDictBase) -> TensorDictBase:
        if tensordict is not None and "_reset" in tensordict.keys() and isinstance(self.base_env, GymnasiumEnv):  # noqa: SIM118
            # TorchRL would fill the rows that go on with zeros where the input lacks their key.
            tensordict.update(tensordict_reset.exclude(*tensordict.keys(True, True)))
        done, mask = self._on_host(tensordict_reset, "done"), self._on_host(tensordict, "_reset")
        if done is None or done.any() or (tensordict is not None and (mask is None or not mask.all())):
            return super()._reset_proc_data(tensordict, tensordict_reset)
        # The stock method would read each flag back from the device to learn as much.
        return (
            tensordict_reset
            if tensordict is None
            else tensordict.exclude("_reset", inplace=True).update(tensordict_reset)
        )

    def _on_host(self, tensordict: TensorDictBase | None, key: str) -> torch.Tensor | None:
        value = None if tensordict is None or self.reset_keys != ["_reset"] else tensordict.get(key, None)
        return None if value is None or value.is_cpu else self.cast.mirror.source(value)

    def _default_device(self) -> AbstractContextManager[object]:
        """Keep a default device from the host side, where that does not also keep it from a device side."""
        if upstream.default_device_may_be_set() and is_host(self.base_env.device) and not self.sides()[1]:
            return host_default()
        return contextlib.nullcontext()


def has_own_sampler(env: EnvBase) -> bool:
    """Whether an env draws random actions otherwise than from its spec."""
    while isinstance(env, TransformedEnv):
        env = env.base_env
    return type(env).rand_action is not EnvBase.rand_action


def adopted(transforms: Any) -> list[Transform]:
    """Transforms, callables and Composes of them, as a flat list of transforms that belong to nothing."""
    single = isinstance(transforms, Transform) or callable(transforms)
    result: list[Transform] = []
    for item in [transforms] if single else listed("transforms", transforms, "a Transform or a list of them"):
        if not callable(item) or isinstance(item, type):
            raise DeviceKitError(f"Got {item!r:.60} as a transform, expected a Transform instance or a function.")
        if isinstance(item, Transform) and item.container is not None:
            raise DeviceKitError(f"{item!r:.60} belongs to another env. Pass a new transform, or its clone().")
        result.extend(unnested(item if isinstance(item, Transform) else Compose(item)))
    for transform in result:
        transform.reset_parent()
    return result
