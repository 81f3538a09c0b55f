"""``DeviceEnv``: a ``TransformedEnv`` with a host side and a device side."""

from __future__ import annotations

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.envs import Compose, EnvBase, Transform, TransformedEnv

from torchrl_devicekit.compat import tensordict_compat, torch_compat, torchrl_compat
from torchrl_devicekit.compat.torchrl_compat import Policy
from torchrl_devicekit.core.arguments import require_list
from torchrl_devicekit.core.devices import HOST, DeviceLike, host_default, is_host, resolve_device
from torchrl_devicekit.core.frame_counter import count_frames
from torchrl_devicekit.core.layers import advance_step_version
from torchrl_devicekit.core.seeds import Seed, parse_seed
from torchrl_devicekit.core.transfer import iter_tensors
from torchrl_devicekit.engine import Placement, Stepper
from torchrl_devicekit.engine.nan_inputs import name_nan_inputs
from torchrl_devicekit.engine.placement import Guard
from torchrl_devicekit.env import sampling, stepping
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.libs.common.attributes import is_new_attribute, refuse_assignment
from torchrl_devicekit.libs.common.host_env import HostEnv
from torchrl_devicekit.state import env_state, statistics, sub_envs, wrapper_statistics
from torchrl_devicekit.state.snapshot import restore_on_error
from torchrl_devicekit.stock.outer import InnerEnv, accept_float32, warn_of_lost_action
from torchrl_devicekit.transforms import DeviceCast
from torchrl_devicekit.transforms.chain import iter_transforms, move_state

#: The host-side transforms, and the device-side ones.
Sides = tuple[list[Transform], list[Transform]]

_OWN_ROLLOUT_OPTIONS = {"auto_reset", "break_when_any_done", "return_contiguous", "tensordict", "trust_policy"}
_UNPICKLED = ("_collector", "_sampler", "_stepper", sub_envs.WORKER_POOL)


class DeviceEnv(InnerEnv):
    """What :func:`make_env` returns: one flat Compose, split in two by a ``DeviceCast``.

    ``to`` moves the device side alone, ``append_transform`` adds to that side, and ``insert_transform`` adds to the
    side on which the index falls. ``print(env)`` marks the parts that have no fast path.

    A stock ``TransformedEnv`` around this env lists only its own transforms; ours are in ``base_env.transform``. If its
    transforms have state, their entries keep their stock names and ours start with ``base_env.``. If they have none,
    each of the two envs loads the other's state. A state with the wrapper's entries alone loads, with a warning if our
    transforms have state. A stock ``DoubleToFloat`` that names its keys, and so would refuse float32, is replaced by
    ours, unless it is added with ``env.transform.append``. A stock ``Collector`` over this env saves our transforms'
    state too.

    Args:
        *args: Those of ``TransformedEnv``. Call ``make_env`` to get one.
        **kwargs: Likewise.
    """

    #: What ``make_env(seed=)`` or ``set_seed`` was last given.
    last_seed: int | list[int] | None = None

    @property
    def cast(self) -> DeviceCast:
        """The transform that divides the sides."""
        known = self.__dict__.get("_stepper")
        if known is not None and known.cast.epoch is known.epoch:
            return known.cast
        for transform in iter_transforms(self.transform):
            if isinstance(transform, DeviceCast) and transform.whole:
                return transform
        raise DeviceKitError("The env has lost its DeviceCast. Use append_transform or insert_transform to change it.")

    def sides(self) -> tuple[list[Transform], list[Transform]]:
        """Return the host-side transforms, which come before the cast, and the device-side ones."""
        chain, cast = list(iter_transforms(self.transform, by_hooks=True)), self.cast
        index = next(index for index, transform in enumerate(chain) if transform is cast)
        return chain[:index], chain[index + 1 :]

    @property
    def stepper(self) -> Stepper | None:
        """The engine's stepper for this env as it now is, or ``None`` if TorchRL must step it."""
        return get_cached_stepper(self, self, self.sides, None)

    @property
    def lean(self) -> Stepper | None:
        """The stepper, if every part has a fast path."""
        stepper = self.stepper
        return None if stepper is None or self._list_fallbacks(stepper) else stepper

    def to(self, *args: Any, **kwargs: Any) -> DeviceEnv:
        """Move the device side, in place. The base env and the host side stay where they are.

        Args:
            *args: A device, as for ``nn.Module.to``. A dtype other than float32 is an error.
            **kwargs: The same by name.
        """
        device, dtype = torch_compat.parse_to(*args, **kwargs)
        if dtype not in (None, torch.float32):
            raise DeviceKitError(f"Asked to convert the env to {dtype}; it gives float32. Append a DTypeCastTransform.")
        if device is not None and resolve_device(device) != self.cast.device:
            self.cast.device = resolve_device(device)
            self.cast.place_state()
            self.empty_cache()
        return self

    def cpu(self) -> DeviceEnv:
        """Move the device side to the CPU."""
        return self.to(HOST)

    def cuda(self, device: DeviceLike | None = None) -> DeviceEnv:
        """Move the device side to CUDA.

        Args:
            device: The GPU, or ``None`` for the current one.
        """
        return self.to("cuda" if device is None else device)

    def append_transform(self, transform: Transform | Callable[[TensorDictBase], TensorDictBase]) -> DeviceEnv:
        """Add a transform at the end of the device side, and return this env.

        Args:
            transform: A transform, a ``Compose``, or a function from a tensordict to a tensordict.
        """
        return self.insert_transform(len(self.transform), transform)

    def insert_transform(
        self, index: int, transform: Transform | Callable[[TensorDictBase], TensorDictBase]
    ) -> DeviceEnv:
        """Insert a transform, and return this env.

        Args:
            index: Its position in ``env.transform``. Up to the cast's position it runs on the host.
            transform: A transform, a ``Compose``, or a function from a tensordict to a tensordict.
        """
        size, cast_index = len(self.transform), len(self.sides()[0])
        if not -size <= index <= size:
            raise DeviceKitError(f"Asked to insert a transform at index {index}, expected {-size} to {size}.")
        index = index + size if index < 0 else index
        for offset, part in enumerate(flatten_transforms([transform])):
            on_host = index <= cast_index
            part = part if on_host else accept_float32(part)
            move_state(part, (self.base_env.device or HOST) if on_host else self.cast.device, to_float32=not on_host)
            self.transform.insert(index + offset, part)
        self.empty_cache()
        return self

    def train(self, mode: bool = True) -> DeviceEnv:
        """Set the mode of all transforms, and return this env.

        Args:
            mode: Whether the normalisers gather statistics.
        """
        if isinstance(self.base_env, TransformedEnv):
            self.base_env.train(mode)
        return super().train(mode)

    def eval(self) -> DeviceEnv:
        """Freeze the normalisers' statistics, and return this env."""
        return self.train(False)

    def set_seed(self, seed: Seed = None, static_seed: bool = False) -> int | None:
        """Seed the next reset, note the seed in ``last_seed``, and return a seed for another env.

        Args:
            seed: The seed. Env ``i`` of a batch gets ``seed + i``. A list has a seed for each env.
            static_seed: Whether all envs of a batch get the same seed.
        """
        following = sub_envs.set_seed(self.base_env, seed, static_seed)
        self.last_seed = parse_seed(seed)
        return following

    def reset(self, tensordict: TensorDictBase | None = None, **kwargs: Any) -> TensorDictBase:
        """Start new episodes, and return their first data.

        Args:
            tensordict: State to start from, or a ``"_reset"`` mask of the envs to reset.
            **kwargs: Passed to the base env. A Gymnasium env takes ``seed`` and ``options``.
        """
        if tensordict is None and not kwargs and (stepper := self._begin_step()):
            return stepping.reset(stepper)
        return super().reset(tensordict, **kwargs)

    @count_frames
    def step(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Take a step, and return ``tensordict`` with the results under ``"next"``.

        Args:
            tensordict: The present data, with an action.
        """
        if stepper := self._begin_step(tensordict):
            tensordict_compat.get_entries(tensordict)["next"] = stepping.take_step(stepper, tensordict)
            return tensordict
        return super().step(tensordict)

    @count_frames
    def step_and_maybe_reset(self, tensordict: TensorDictBase) -> tuple[TensorDictBase, TensorDictBase]:
        """Take a step and reset the envs that have ended. Return the step, and the input of the next one.

        Args:
            tensordict: The present data, with an action.
        """
        if stepper := self._begin_step(tensordict):
            return stepping.step_and_maybe_reset(stepper, tensordict)
        return super().step_and_maybe_reset(tensordict)

    @count_frames
    def rollout(
        self,
        max_steps: int,
        policy: Policy | None = None,
        callback: Callable[[EnvBase, TensorDictBase], object] | None = None,
        **kwargs: Any,
    ) -> TensorDictBase:
        """Run a policy, and return its steps along a last dimension named ``"time"``.

        Args:
            max_steps: The most steps to take.
            policy: A module or a function. ``None`` takes legal random actions.
            callback: A function of the env and the data, which is called after each step.
            **kwargs: The options of ``EnvBase.rollout``, such as ``break_when_any_done``.
        """
        start, auto_reset = kwargs.get("tensordict"), kwargs.get("auto_reset", True)
        usual = callback is None and kwargs.keys() <= _OWN_ROLLOUT_OPTIONS and max_steps > 0
        if not usual or (start is None and not auto_reset) or not (stepper := self._begin_step(start)):
            return super().rollout(max_steps, policy, callback, **kwargs)
        trusted = kwargs.get("trust_policy", False)
        act = sampling.RandomActions(self) if policy is None else torchrl_compat.as_policy(policy, self, trusted)
        if start is not None:
            start = self.reset(start) if auto_reset else self.maybe_reset(start)
        return stepping.rollout(stepper, act, start, max_steps, kwargs.get("break_when_any_done") in (None, True))

    def any_done(self, tensordict: TensorDictBase) -> bool:
        """Return whether an episode has ended, without a download if ``done`` is as the env gave it.

        Args:
            tensordict: Data with the end flags at its root. It gets a ``"_reset"`` mask if an episode has ended.
        """
        done = self._on_host(tensordict, "done")
        if done is None:
            return super().any_done(tensordict)
        if not done.any():
            return False
        tensordict.set("_reset", mask := tensordict.get("done").clone())
        self.cast.upload_cache.remember(mask, done)
        return True

    def rand_action(self, tensordict: TensorDictBase | None = None) -> TensorDictBase:
        """Sample a legal action.

        Where a mask allows nothing, any action may come. The mask of a ``MultiDiscrete`` action has a flag for each
        choice, end to end or as a ``Tuple``. ``action_masks`` maps each action's key to its mask's.

        Args:
            tensordict: The present data, whose masks the action obeys. The action is added to it.
        """
        return sampling.rand_action(self, tensordict)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method of each sub-env and return the results, as ``gymnasium.vector`` does.

        Like ``get_attr`` and ``set_attr``, it also reaches a dm_control task, and the scenario of a VMAS batch, which
        counts as one env. Of vector envs, only ``SyncVectorEnv`` and ``AsyncVectorEnv`` have sub-envs to reach. With
        ``parallel``, arguments and results are pickled, and an exception leaves the processes running. It ends those of
        an ``AsyncVectorEnv`` or a ``ParallelEnv`` that you built, and the second refuses ``set_attr``.

        Args:
            name: The method, of the env or of a wrapper around it.
            *args: Its arguments.
            **kwargs: Its keyword arguments.
        """
        if name in ("reset", "step"):  # A collector sees no other sign of it from another process.
            advance_step_version(self)
        return sub_envs.find_sub_envs(self).call(name, *args, **kwargs)

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """Return each sub-env's value of an attribute, in a tuple also for one env.

        Args:
            name: The attribute, of the env or of a wrapper around it.
        """
        return self.call(name)

    def set_attr(self, name: str, values: object) -> None:
        """Set an attribute in every sub-env.

        Args:
            name: The attribute, of the env or of a wrapper around it.
            values: A list or tuple has a value for each sub-env. Anything else goes to all.
        """
        sub_envs.find_sub_envs(self).set_attr(name, values)

    def all_reduce_statistics(self, group: torch.distributed.ProcessGroup | None = None) -> None:
        """Make the normalisers of all ``torch.distributed`` ranks one. Every rank must call this at the same point.

        Each frame counts once, however often it is called. Statistics that the ranks have loaded count once too, as the
        first rank's, so call it before you save them. Under ``collector.start()``, call it inside ``pause()``.

        Args:
            group: The ranks, or ``None`` for all.
        """
        statistics.all_reduce(self, group)

    def state_dict(
        self, *, destination: dict[str, object] | None = None, prefix: str = "", keep_vars: bool = False
    ) -> Mapping[str, Any]:
        """Return a copy of the transforms' and wrappers' state. It loads on any device, with ``weights_only=True``.

        Args:
            destination: A dict to add the entries to.
            prefix: What each key starts with.
            keep_vars: Ignored: the tensors are always copies on the host.
        """
        saved = env_state.save(self) | wrapper_statistics.save(self)
        destination = OrderedDict() if destination is None else destination
        destination.update((prefix + key, value) for key, value in saved.items())
        return destination

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> None:
        """Take a copy of a saved state. If it does not fit, the env keeps the state that it has.

        The state may come from an env with another ``num_envs``. What the envs of a batch share is then loaded, and the
        statistics that ``VecNormV2`` keeps for each env are pooled. The frames of ``CatFrames`` and ``TimeMaxPool`` are
        left out, as they are for any env that has been reset. So is a buffer of your own whose shape starts with the
        batch size, with a warning. For the transforms and the wrappers' ``RunningMeanStd`` objects inside sub-envs,
        sub-env ``i`` takes those of saved sub-env ``i``, starting over if there are fewer. The Gymnasium wrappers
        inside a ``ParallelEnv`` that you built are not reached, and only Gymnasium's own two normalisers get a warning
        there.

        Args:
            state_dict: What :meth:`state_dict` gave.
            strict: Whether a missing or an unexpected entry is an error.
        """
        env_state.require_known_format(state_dict)
        with restore_on_error(self):
            env_state.load(self, state_dict, strict)

    def close(self, *, raise_if_closed: bool = False) -> None:
        """Close the env. Closing again does nothing.

        Args:
            raise_if_closed: Passed to a TorchRL base env, which may then refuse to close twice.
        """
        if not self.is_closed or not isinstance(self.base_env, HostEnv):
            super().close(raise_if_closed=raise_if_closed)

    def __getattr__(self, name: str) -> Any:
        # Python comes here when a property raises AttributeError, and TorchRL would then ask the base env.
        member = getattr(type(self), name, None)
        if isinstance(member, property) and "_modules" in vars(self):
            return member.__get__(self)
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if torchrl_compat.TRANSFORM_SLOT in vars(self).get("_modules", ()) and is_new_attribute(self, name):
            refuse_assignment(sub_envs.find_sub_envs(self), name)
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, object]:
        return {key: value for key, value in self.__dict__.items() if key not in _UNPICKLED}

    def __repr__(self) -> str:
        before, after = self.sides()
        try:
            fallbacks = self._list_fallbacks(self.stepper) if self.stepper else [self.base_env, *before, *after]
        except Exception:  # The specs are at fault, and printing the env is how people find out where.
            fallbacks = []

        def line(part: object) -> str:
            return f"    {part}{' [adapter]' if any(part is other for other in fallbacks) else ''}"

        lines = [
            f"host side ({self.base_env.device or HOST}):",
            *map(line, (self.base_env, *before)),
            repr(self.cast),
            f"device side ({self.device}):",
            *map(line, after or ["no transforms"]),
        ]
        body = "\n".join(lines).replace("\n", "\n    ")
        return f"DeviceEnv(\n    {body}\n)"

    def _list_fallbacks(self, stepper: Stepper) -> list[object]:
        return [part for part in stepper.fallbacks if not vars(part).get(sub_envs.FAST_WHEN_OPEN)]

    def _begin_step(self, tensordict: TensorDictBase | None = None) -> Stepper | None:
        """Count a step or a reset, and return the stepper if it takes this input."""
        advance_step_version(self._modules["base_env"])  # As an attribute it would pass three ``__getattr__`` methods.
        stepper = self.stepper
        return stepper if stepper and (tensordict is None or stepping.accepts(stepper, tensordict)) else None

    # A stock wrapper calls these two, perhaps from compiled code, which cannot trace the engine.
    @torch.compiler.disable
    @count_frames
    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        stepper = self._begin_step(tensordict)
        if (known := stepper or self.stepper) is None or known.derived:
            fix = "Add transforms with env.append_transform in place of a wrapper, or collect with make_collector."
            warn_of_lost_action(self, "TorchRL's TransformedEnv takes this step", fix)
        if stepper:
            return stepping.take_step(stepper, tensordict)
        try:
            with self._default_device():
                return super()._step(tensordict)
        except DeviceKitError as error:
            name_nan_inputs(error, iter_tensors(tensordict))
            raise

    @torch.compiler.disable
    def _reset(self, tensordict: TensorDictBase | None = None, **kwargs: Any) -> TensorDictBase:
        advance_step_version(self.base_env)
        torchrl_compat.freeze_if_evaluating(self)  # The Evaluator does not look inside a wrapper.
        with self._default_device():
            return super()._reset(tensordict, **kwargs)

    def _reset_proc_data(self, tensordict: TensorDictBase | None, tensordict_reset: TensorDictBase) -> TensorDictBase:
        if tensordict is not None and "_reset" in tensordict.keys() and isinstance(self.base_env, HostEnv):  # noqa: SIM118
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
        return None if value is None or value.is_cpu else self.cast.upload_cache.source(value)

    def _default_device(self) -> contextlib.AbstractContextManager[object]:
        """Keep a default device from the host side, where that does not also keep it from a device side."""
        if torch_compat.default_device_may_be_set() and is_host(self.base_env.device) and not self.sides()[1]:
            return host_default()
        return contextlib.nullcontext()


@dataclass
class StepperCache:
    """An env's stepper, or ``None`` if TorchRL must step it, with what tells that the env has changed since."""

    stepper: Stepper | None
    cast: DeviceCast
    epoch: object
    outer_specs: object

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        return type(None), ()  # A pickled or copied env builds its own.


def get_cached_stepper(
    env: EnvBase, core: DeviceEnv, list_sides: Callable[[], Sides], guard: Guard | None
) -> Stepper | None:
    """Return the stepper of ``env``, which is the ``DeviceEnv`` ``core`` or wraps it. A change builds it anew."""
    known: StepperCache | None = vars(env).get("_stepper")
    outer_specs = None if env is core else env.output_spec
    is_current = known is not None and known.cast.epoch is known.epoch and known.outer_specs is outer_specs
    if known is None or not is_current or not (known.stepper is None or known.stepper.is_current()):
        _ = env.input_spec, env.output_spec  # Whatever is wrong with the specs is reported first.
        cast, (host_side, device_side), stepper = core.cast, list_sides(), None
        if Stepper.takes(env, core.base_env, host_side + device_side) and (env is core or core.stepper is not None):
            placement = Placement(env, cast.device, cast.upload_cache)
            stepper = Stepper(placement, core.base_env, host_side, device_side, guard)
        known = vars(env)["_stepper"] = StepperCache(stepper, cast, cast.epoch, outer_specs)
    return known.stepper


def flatten_transforms(transforms: Any) -> list[Transform]:
    """Transforms, callables and Composes of them, as a flat list of transforms that belong to nothing."""
    single = isinstance(transforms, Transform) or callable(transforms)
    result: list[Transform] = []
    for item in [transforms] if single else require_list("transforms", transforms, "a Transform or a list of them"):
        if not callable(item) or isinstance(item, type):
            raise DeviceKitError(f"Got {item!r:.60} as a transform, expected a Transform instance or a function.")
        if isinstance(item, Transform) and item.container is not None:
            raise DeviceKitError(f"{item!r:.60} belongs to another env. Pass a new transform, or its clone().")
        result.extend(iter_transforms(item if isinstance(item, Transform) else Compose(item), by_hooks=True))
    for transform in result:
        transform.reset_parent()
    return result
