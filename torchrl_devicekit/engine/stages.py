"""Stages: the hooks of one transform, as functions that change flat dicts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np
from torchrl.envs import StepCounter, Transform

from torchrl_devicekit import upstream
from torchrl_devicekit.dtypes import Key
from torchrl_devicekit.engine.site import Hook, Site, as_tensor, as_value
from torchrl_devicekit.engine.tables import entering
from torchrl_devicekit.flat import Flat

HOOKS = ("inverse", "step", "before_reset", "reset", "after_step_mdp")


@dataclass
class Stage:
    """A hook that is ``None`` does nothing. Each puts its results into its last argument."""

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
    #: Those of them without which the simulator must not be stepped.
    needs: Sequence[Key] = ()
    #: Whether it has neither tensors nor an inverse, so that it may as well run before the data crosses.
    runs_anywhere: bool = False
    lean: bool = True


Form = Callable[[Any, Site], Stage | None]
F = TypeVar("F", bound=Form)

_FORMS: dict[type, Form] = {}


def stage_form(*kinds: type) -> Callable[[F], F]:
    """Make a function the lean form of transforms of exactly these types. It returns ``None`` for options it lacks."""
    return entering(_FORMS, kinds)


def stage_for(transform: Transform, site: Site) -> Stage:
    """The lean form of ``transform``, or else its adapter."""
    # One that was put in by index knows no parent, from which a form would learn the specs.
    form = None if upstream.holder(transform) is None else _FORMS.get(type(transform))
    return (form and not upstream.has_own_hooks(transform) and form(transform, site)) or adapter(transform, site)


def adapter(transform: Transform, site: Site) -> Stage:
    """Hands tensordicts to those hooks of any transform that do something."""
    own = upstream.transform_hooks(transform)
    stage = Stage(lean=False, reads=None if own.inverse or own.step else ())
    if own.inverse:
        stage.inverse = partial(site.call, own.inverse)
    if own.step:
        stage.step = partial(site.call, own.step)
    elif upstream.only_maps_values(transform):
        stage.step = partial(map_values, transform, site, own.call)
    elif own.call:
        stage.step = lambda inputs, outputs: site.call(own.call, outputs)
    if prepare := own.before_reset:
        stage.before_reset = lambda inputs: site.call(lambda given: prepare(given if inputs else None), inputs)
    if own.reset:
        stage.reset = partial(site.call, own.reset)
    if isinstance(transform, StepCounter):
        stage.reset = partial(_reset_counter, transform, site, own.reset)
    if own.after_step_mdp:
        stage.after_step_mdp = partial(after_step_mdp, site, own.after_step_mdp)
    return stage


def map_values(transform: Transform, site: Site, hook: Any, inputs: Flat, outputs: Flat) -> None:
    """Call a transform that has only a function of one value with its values: it would never see a tensordict."""
    sources, targets, function = transform.in_keys, transform.out_keys, upstream.value_functions(transform)[0]
    if len(sources) != len(targets) or not all(map(outputs.__contains__, sources)):
        return site.call(hook, outputs)
    for source, target in zip(sources, targets, strict=False):
        given = outputs[source]
        value = as_value(result := site.run(function, as_tensor(given)))
        if type(value) is np.ndarray and site.on_host and (not site.batch_size or value.shape == given.shape):
            outputs[target] = value
        else:  # TensorDict converts such a result, or says what is wrong with it.
            site.call(lambda tensordict, key=target, new=result: tensordict.set(key, new), outputs)
    return None


def _reset_counter(counter: StepCounter, site: Site, hook: Any, inputs: Flat, outputs: Flat) -> None:
    # Without counts it would make its zeros on the env's device, and download them without waiting.
    specs = counter.container.full_observation_spec
    zeros = {key: site.full(specs[key].shape, 0, specs[key].dtype) for key in counter.step_count_keys if key in specs}
    site.call(hook, {**zeros, **inputs}, outputs)


def after_step_mdp(site: Site, hook: Any, stored: Flat, following: Flat) -> None:
    """Run a hook that takes and returns a stored step and the inputs of the next."""
    results = [site.flatten(result) for result in hook(site.nest(stored), site.nest(following))]
    for flat, result in zip((stored, following), results, strict=True):
        flat.clear()
        flat.update(result)
