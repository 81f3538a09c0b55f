"""Stages: the hooks of one transform, as functions that change flat dicts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from torchrl.envs import ActionDiscretizer, StepCounter, Transform

from torchrl_devicekit.compat import torchrl_compat
from torchrl_devicekit.compat.torchrl_compat import StockHook
from torchrl_devicekit.core.flat import Flat, as_tensor, as_value
from torchrl_devicekit.core.keys import Key
from torchrl_devicekit.engine.placement import Hook, Placement
from torchrl_devicekit.engine.registry import register

HOOKS = ("inverse", "step", "before_reset", "reset", "after_step_mdp")


@dataclass
class Stage:
    """A transform's hooks. Each writes its results into its last argument, and ``None`` does nothing."""

    #: Takes a step's inputs.
    inverse: Hook | None = None
    #: Takes a step's inputs, and its outputs.
    step: Hook | None = None
    #: Takes a reset's inputs: nothing, or the masks of the envs to reset.
    before_reset: Hook | None = None
    #: Takes a reset's inputs, and its outputs.
    reset: Hook | None = None
    #: Takes the step as it will be stored, and the inputs of the next; it may change both.
    after_step_mdp: Hook | None = None
    #: The inputs that ``inverse`` and ``step`` look at; ``None`` for all.
    reads: Sequence[Key] | None = ()
    #: Those of them without which the base env must not be stepped.
    needs: Sequence[Key] = ()
    #: The inputs that ``inverse`` works out, and that are stored with the step.
    derived: Sequence[Key] = ()
    #: Whether it has neither tensors nor an inverse, so that it may as well run before the transfer.
    runs_anywhere: bool = False
    is_fast: bool = True


FastPath = Callable[[Transform, Placement], Stage | None]

_FAST_PATHS: dict[type, FastPath] = {}


def transform_fast_path(*kinds: type) -> Callable[[FastPath], FastPath]:
    """Make a function the fast path of transforms of exactly these types. It returns ``None`` for options it lacks."""
    return register(_FAST_PATHS, kinds)


def build_stage(transform: Transform, placement: Placement) -> Stage:
    """Return the fast path of ``transform``, or else its fallback."""
    # One that was put in by index knows no parent, from which a fast path would learn the specs.
    fast_path = None if torchrl_compat.get_holder(transform) is None else _FAST_PATHS.get(type(transform))
    stage = fast_path(transform, placement) if fast_path and not torchrl_compat.has_own_hooks(transform) else None
    return stage or build_fallback(transform, placement)


def build_fallback(transform: Transform, placement: Placement) -> Stage:
    """Return a stage that calls the transform's own hooks with TensorDicts, but for those that do nothing."""
    own = torchrl_compat.get_hooks(transform)
    stage = Stage(is_fast=False, reads=None if own.inverse or own.step else ())
    if own.inverse:
        stage.inverse = partial(placement.call, own.inverse)
    if own.step:
        stage.step = partial(placement.call, own.step)
    elif torchrl_compat.only_maps_values(transform):
        stage.step = partial(map_values, transform, placement, own.call)
    elif own.call:
        stage.step = lambda inputs, outputs: placement.call(own.call, outputs)
    if prepare := own.before_reset:
        stage.before_reset = lambda inputs: placement.call(lambda given: prepare(given if inputs else None), inputs)
    if own.reset:
        stage.reset = partial(placement.call, own.reset)
    if isinstance(transform, StepCounter):
        stage.reset = partial(_reset_counter, transform, placement, own.reset)
    if derives_action(transform):
        stage.derived = transform.in_keys_inv  # Its specs promise the continuous action too.
    if own.after_step_mdp:
        stage.after_step_mdp = partial(run_after_step_mdp, placement, own.after_step_mdp)
    return stage


def derives_action(transform: object) -> bool:
    """Return whether it is an ``ActionDiscretizer`` that writes the continuous action beside the discrete one."""
    return isinstance(transform, ActionDiscretizer) and transform.out_action_key != transform.action_key


def map_values(transform: Transform, placement: Placement, hook: Any, inputs: Flat, outputs: Flat) -> None:
    """Call the function of an elementwise transform on each of its keys, without building a tensordict."""
    sources, targets, function = transform.in_keys, transform.out_keys, torchrl_compat.get_value_functions(transform)[0]
    if len(sources) != len(targets) or not all(map(outputs.__contains__, sources)):
        return placement.call(hook, outputs)
    for source, target in zip(sources, targets, strict=False):
        given = outputs[source]
        value = as_value(result := placement.run(function, as_tensor(given)))
        if type(value) is np.ndarray and placement.on_host and (not placement.batch_size or value.shape == given.shape):
            outputs[target] = value
        else:  # TensorDict converts such a result, or says what is wrong with it.
            placement.call(lambda tensordict, key=target, new=result: tensordict.set(key, new), outputs)
    return None


def _reset_counter(counter: StepCounter, placement: Placement, hook: Any, inputs: Flat, outputs: Flat) -> None:
    # Without counts it would make its zeros on the env's device, and download them without waiting.
    specs = counter.container.full_observation_spec
    zeros = {
        key: placement.full(specs[key].shape, 0, specs[key].dtype) for key in counter.step_count_keys if key in specs
    }
    placement.call(hook, {**zeros, **inputs}, outputs)


def run_after_step_mdp(placement: Placement, hook: StockHook, stored: Flat, following: Flat) -> None:
    """Run a hook that takes and returns a stored step and the inputs of the next."""
    results = [placement.flatten(result) for result in hook(placement.nest(stored), placement.nest(following))]
    for flat, result in zip((stored, following), results, strict=True):
        flat.clear()
        flat.update(result)
