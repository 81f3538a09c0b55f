"""``Stepper`` steps a base env and its transforms over flat dicts, in the order that ``TransformedEnv`` does.

An env that it does not take gets a ``StockStepper``.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from tensordict import TensorDict
from torch import nn
from torchrl.data import Composite, Stacked, StackedComposite, TensorSpec
from torchrl.envs import EnvBase, Transform

from torchrl_devicekit.compat import torch_compat, torchrl_compat
from torchrl_devicekit.core.devices import HOST
from torchrl_devicekit.core.flat import Flat, as_tensor, as_value, flatten
from torchrl_devicekit.core.keys import Key, KeyPath, as_key
from torchrl_devicekit.engine import stages
from torchrl_devicekit.engine.base_envs import build_base_steps
from torchrl_devicekit.engine.episodes import Episodes
from torchrl_devicekit.engine.nan_inputs import name_nan_inputs
from torchrl_devicekit.engine.placement import WHOLE, AroundReset, Guard, Hook, Placement, join_reads
from torchrl_devicekit.engine.recorder import join_step
from torchrl_devicekit.engine.stages import HOOKS, Stage, build_stage
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.libs.common.host_env import require_input
from torchrl_devicekit.transforms.chain import downcast, find_read_only_keys, flatten_specs, is_env_cast

#: Takes a step's inputs and outputs.
Record = Callable[[Flat, Flat], None]


class _Side:
    """Neighbouring stages on one device. ``below`` has the keys that parts nearer the base env read on that device."""

    def __init__(self, placement: Placement, side_stages: Sequence[Stage], below: Sequence[Key] | None) -> None:
        self.placement = placement
        #: The latest values of the stages' ``derived`` keys.
        self.derived: Flat = {}
        self.inverses = [self._make_inverse(stage) for stage in reversed(side_stages) if stage.inverse]
        self.steps = [stage.step for stage in side_stages if stage.step]
        self.before_resets = [stage.before_reset for stage in reversed(side_stages) if stage.before_reset]
        self.resets = [stage.reset for stage in side_stages if stage.reset]
        self.has_fallback = any(stage.reads is None for stage in side_stages)
        self.reads = join_reads([below, *(stage.reads for stage in side_stages)])

    def _make_inverse(self, stage: Stage) -> Hook:
        inverse = stage.inverse
        assert inverse is not None

        def keep_derived(inputs: Flat) -> None:
            inverse(inputs)
            self.derived.update({key: inputs[key] for key in stage.derived})

        return keep_derived if stage.derived else inverse


class Stepper:
    """Steps a base env and its transforms. Outputs stay on the device where the last stage left them.

    Args:
        outer: Where the device side runs. Its env is the whole env, and has the final specs.
        base: The base env.
        before: The host-side transforms.
        after: The device-side transforms.
        guard: Wraps each transform's hooks. Only the CPU copy of an env passes one.
    """

    def __init__(
        self,
        outer: Placement,
        base: EnvBase,
        before: Sequence[Transform],
        after: Sequence[Transform],
        guard: Guard | None = None,
    ) -> None:
        self.placement, env = outer, outer.env
        inner = outer.at(base.device or HOST)
        self._base = build_base_steps(base, inner)
        host_stages = [build_stage(transform, inner) for transform in before]
        device_stages = [build_stage(transform, outer) for transform in after]
        pairs = list(zip([*before, *after], host_stages + device_stages, strict=True))
        #: The base env and the transforms that have no fast path.
        self.fallbacks = [transform for transform, stage in pairs if not stage.is_fast]
        self._watched = [(transform, _read_settings(transform, stage)) for transform, stage in pairs]
        self._watched.append((base, _read_settings(base, Stage(is_fast=False))))
        if self._base.reads is None:
            self.fallbacks.insert(0, base)

        # TorchRL hands every such hook the outermost data.
        late = [stages.build_fallback(t, outer) if stage.after_step_mdp else stage for t, stage in pairs[: len(before)]]
        if guard is not None:
            host_stages = [_guard_stage(stage, t, inner, guard) for t, stage in pairs[: len(before)]]
            device_stages = [_guard_stage(stage, t, outer, guard) for t, stage in pairs[len(before) :]]
        self._after_step_mdp = [stage.after_step_mdp for stage in late + device_stages if stage.after_step_mdp]
        if base_hook := torchrl_compat.get_after_step_mdp_hook(base):
            self._after_step_mdp.append(partial(stages.run_after_step_mdp, outer, base_hook))

        self._sides = [_Side(inner, host_stages, self._base.reads)]
        # The first device-side stages run on the host if they can, so that their outputs share the one transfer.
        early: list[Stage] = []
        for transform, stage in zip(after, device_stages, strict=True):
            if not (inner.on_host and (outer.on_host or stage.runs_anywhere)):
                break
            early.append(stage if outer.on_host else build_stage(transform, inner))
        if early:
            self._sides.append(_Side(outer if outer.on_host else inner, early, self._sides[0].reads))
        if rest := device_stages[len(early) :]:
            self._sides.append(_Side(outer, rest, ()))
        self._inward = self._sides[::-1]
        #: Where a step's outputs are left.
        self.outlet = self._sides[-1].placement
        #: The inputs that a step looks at, if it all runs on one device; ``None`` for all.
        self.reads = self._sides[-1].reads
        #: Whether any of it is off the host.
        self.uses_device = not (inner.on_host and outer.on_host)
        #: The inputs that a step adds to its data.
        self.derived = [key for stage in host_stages + device_stages for key in stage.derived]
        self._needs = [key for stage in host_stages + device_stages for key in stage.needs]
        self._episodes = Episodes(outer, inner, plain=not self.fallbacks)
        rewards = flatten_specs(env.full_reward_spec) if self.fallbacks else {}
        self._reward_shapes = {key: spec.shape for key, spec in rewards.items()}
        self._read_only = find_read_only_keys(env, base)

    @staticmethod
    def takes(env: EnvBase, base: EnvBase, transforms: Sequence[Transform]) -> bool:
        """Whether the env's data has one shape and one device on each side, and its resets are TorchRL's to make."""
        specs = [spec for part in (env, base) for spec in (*part.output_spec.values(), *part.input_spec.values())]
        return (
            env.batch_size == base.batch_size
            and (base.batch_locked or not base.batch_size)
            and not any(map(_is_stacked, specs))
            and not any(map(is_env_cast, transforms))
            and not torchrl_compat.steps_its_own_way(env, base)
        )

    def is_current(self) -> bool:
        """Whether no part has been given other keys, options or hooks since this was built."""
        try:
            for part, (settings, read) in self._watched:
                if read(part) != settings:
                    return False
        except (RuntimeError, ValueError):  # Lists compare by identity first, so this is a new tensor or array.
            return False
        return self._base.is_current()

    def admit(self, data: Flat) -> Flat:
        """Return the inputs of a run's first step, on the devices where later steps leave theirs."""
        data = self.placement.flatten(data[WHOLE]) if WHOLE in data else dict(data)
        self.outlet.fetch(data, None if self.placement.on_host else self._episodes.list_carried(data))
        return data

    def read_inputs(self, tensordict: TensorDict) -> Flat:
        """Flatten a step's input. Only the entries that the step reads become arrays, since that takes time."""
        if self.fallbacks or self.reads is None or self.uses_device:
            return self.placement.flatten(tensordict)
        data = flatten(tensordict, self.placement.groups)
        for key in self.reads:
            if key in data:
                data[key] = as_value(data[key])
        return data

    def restart(self, data: Flat) -> Flat:
        """Reset all envs, and return ``data`` with their first entries."""
        return {**self.admit(data), **self.reset()}

    def step(self, data: Flat) -> Flat:
        """Step, and return the entries of ``"next"``. Those that the policy has written move there from ``data``."""
        inputs, views, uses_device = data, [], self.uses_device
        for side in self._inward:
            inputs = inputs.copy()
            if uses_device:
                self._fetch(side, inputs)
            for hook in side.inverses:
                hook(inputs)
            if side.derived:
                data.update(_find_added(side.derived, {}, self.outlet))
            views.append(inputs)
        for key in self._needs:
            if key not in inputs and not any(key in view for view in views):
                require_input(inputs, key)
        given = _list_next_keys(data)
        outputs = self._skip_step(inputs) if "_step" in inputs else None
        if outputs is None:
            try:
                outputs = self._base.step(inputs)
            except DeviceKitError as error:
                name_nan_inputs(error, data.items())
                raise
            for side in self._sides:
                view = views.pop()
                for key in _list_next_keys(view) if given or side.has_fallback else ():
                    if side.reads is None or key in side.reads:
                        outputs.setdefault(as_key(key[1:]), view[key])
                if view is not inputs:
                    if side.has_fallback and not inputs.keys() <= view.keys():
                        view.update(_find_added(inputs, view, side.placement))
                    if uses_device:
                        side.placement.fetch(outputs)
                for hook in side.steps:
                    hook(view, outputs)
        for key in given:
            outputs.setdefault(as_key(key[1:]), data.pop(key))
        for key, shape in self._reward_shapes.items():
            if outputs[key].shape != shape:
                outputs[key] = outputs[key].reshape(shape)
        return outputs

    def reset(self, masks: Flat | None = None) -> Flat:
        """Reset, and return the first entries. With ``masks``, the entries of unmarked envs mean nothing."""
        inputs, views = masks or {}, []
        for side in reversed(self._sides):
            inputs = dict(inputs)
            if side.before_resets or side.resets or side is self._sides[0]:
                side.placement.fetch(inputs, unchanged=masks or ())
            for hook in side.before_resets:
                hook(inputs)
            views.append(inputs)
        outputs = self._base.reset(inputs)
        for side, view in zip(self._sides, reversed(views), strict=True):
            if self.uses_device:
                side.placement.fetch(outputs)
            for hook in side.resets:
                hook(view, outputs)
        if self.fallbacks:
            self._episodes.require_running(outputs, masks or {})
        return outputs

    def advance(
        self, data: Flat, record: Record, restart: AroundReset | None, deliver: bool = False
    ) -> tuple[Flat, bool]:
        """Take a step. Return the next one's inputs, and whether an episode has ended and was not restarted.

        ``restart`` runs the reset after an episode's end; without it there is none. ``deliver`` makes the outputs
        tensors on the env's device, and brings the next inputs there.
        """
        flags = outputs = self.step(data)
        if deliver:
            outputs = {key: torch.from_numpy(v) if type(v) is np.ndarray else v for key, v in outputs.items()}
            if self.uses_device:
                self.placement.fetch(outputs)
        following = self._episodes.carry(data, outputs)
        if self._after_step_mdp:
            (data, outputs), flags = self._run_late_hooks(data, outputs, following), following
        record(data, outputs)
        masks = self._episodes.find_ends(flags)
        if masks is None or restart is None:
            return following, masks is not None
        following = self._episodes.merge_reset(following, restart(partial(self.reset, masks)), masks)
        if not deliver:
            return self.admit(following), False
        self.placement.fetch(following)
        return following, False

    def _fetch(self, side: _Side, inputs: Flat) -> None:
        if side.reads is not None and not self.fallbacks:
            # No gradient can come back, and tensors without one share a transfer.
            tensors = [key for key in side.reads if isinstance(inputs.get(key), torch.Tensor)]
            inputs.update({key: inputs[key].detach() for key in tensors})
        side.placement.fetch(inputs, side.reads, self._read_only)
        if side.placement.on_host:
            inputs.update({key: as_value(inputs[key]) for key in side.reads or () if key in inputs})

    def _skip_step(self, inputs: Flat) -> Flat | None:
        """Return the outputs of a skipped step if an inverse transform has asked that no env step, else ``None``."""
        inner = self._sides[0].placement
        inner.fetch(inputs)
        if inputs["_step"].any():
            if inputs["_step"].all():
                del inputs["_step"]
            return None
        del inputs["_step"]
        given = inner.nest(inputs).named_apply(downcast, nested_keys=True, filter_empty=False)
        outputs = self.placement.flatten(torchrl_compat.skip_step(self.placement.env, given))
        self.outlet.fetch(outputs)
        return outputs

    def _run_late_hooks(self, data: Flat, outputs: Flat, following: Flat) -> tuple[Flat, Flat]:
        stored = join_step(data, outputs)
        self.placement.fetch(stored)
        self.placement.fetch(following)
        for hook in self._after_step_mdp:
            hook(stored, following)
        outputs = {as_key(key[1:]): stored.pop(key) for key in _list_next_keys(stored)}
        return stored, outputs


def _is_stacked(spec: TensorSpec | None) -> bool:
    """Return whether ``spec`` or a part of it is a stack of unlike specs, as for agents of different shapes."""
    if isinstance(spec, (Stacked, StackedComposite)):
        return True
    return isinstance(spec, Composite) and any(map(_is_stacked, spec.values()))


def _list_next_keys(flat: Flat) -> Sequence[KeyPath]:
    return [key for key in flat if type(key) is tuple and key[0] == "next"] if tuple in map(type, flat) else ()


def _find_added(inner: Flat, outer: Flat, placement: Placement) -> Flat:
    """What host-side inverses have added to a step's inputs, which TorchRL shows to every transform."""
    added = {key: as_tensor(value) for key, value in inner.items() if key not in outer}
    added = {key: as_value(downcast(key, v)) if isinstance(v, torch.Tensor) else v for key, v in added.items()}
    placement.fetch(added)
    return added


def _guard_stage(stage: Stage, transform: Transform, placement: Placement, guard: Guard) -> Stage:
    def make_hook(name: str, original: Transform, there: Placement) -> Hook:
        return getattr(stages.build_fallback(original, there), name) or (lambda *flats: None)

    guarded = replace(stage)
    for name in HOOKS:
        if hook := getattr(stage, name):
            setattr(guarded, name, guard(transform, name, hook, partial(make_hook, name), placement))
    return guarded


def _read_settings(part: nn.Module, stage: Stage) -> tuple[list[object], Callable[[nn.Module], list[object]]]:
    read = torch_compat.list_attribute_values if stage.is_fast else torchrl_compat.list_hook_settings
    return read(part), read


class StockStepper:
    """Steps an env through its public methods. Each tensordict stays whole, since it may be a lazy stack or vary."""

    def __init__(self, env: EnvBase, reports_resets: bool = False) -> None:
        #: Whether to call ``restart`` after an auto-reset. Reading ``done`` syncs the device.
        self._reports_resets = reports_resets
        self.placement = Placement(env, env.device)
        self.fallbacks = [env]

    def is_current(self) -> bool:
        """Return ``True``: it keeps nothing of the env that could go out of date."""
        return True

    def admit(self, data: Flat) -> Flat:
        """As ``Stepper.admit``."""
        data = dict(data)
        self.placement.fetch(data)
        return {WHOLE: self.placement.nest(data)}

    def restart(self, data: Flat) -> Flat:
        """As ``Stepper.restart``."""
        fresh = self.placement.env.reset()
        return {WHOLE: self.admit(data)[WHOLE].copy().update(fresh) if data else fresh}

    def advance(self, data: Flat, record: Record, restart: AroundReset | None) -> tuple[Flat, bool]:
        """As ``Stepper.advance``."""
        env = self.placement.env
        self.placement.fetch(data)
        if restart:
            stored, following = env.step_and_maybe_reset(data[WHOLE])
            if self._reports_resets and any(stored.get(("next", key)).any() for key in env.done_keys):
                restart(dict)
        else:
            stored, following = torchrl_compat.run_step_mdp(env, env.step(data[WHOLE]))
        record({WHOLE: stored}, {})
        return {WHOLE: following}, not restart and bool(env.any_done(following.copy()))
