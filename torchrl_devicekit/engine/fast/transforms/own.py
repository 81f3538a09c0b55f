"""The package's own transforms. Each fast path runs the transform's code on flat dicts."""

from __future__ import annotations

from functools import partial

from torchrl_devicekit.core.flat import Flat
from torchrl_devicekit.engine.placement import Placement
from torchrl_devicekit.engine.stages import Stage, transform_fast_path
from torchrl_devicekit.transforms import DoubleToFloat, FloatAction, NormalizeObservation, NormalizeReward
from torchrl_devicekit.transforms.float_action import convert_actions
from torchrl_devicekit.transforms.normalizer import Normalizer, find_marked_envs
from torchrl_devicekit.transforms.observation_keys import find_presence_key


@transform_fast_path(FloatAction)
def build_float_action(transform: FloatAction, placement: Placement) -> Stage:
    """Run the transform's own code on flat dicts."""
    plan = transform.get_plan() or {}
    return Stage(inverse=partial(convert_actions, plan), reads=list(plan))


@transform_fast_path(DoubleToFloat)
def build_double_to_float(transform: DoubleToFloat, placement: Placement) -> Stage | None:
    """Run the transform's own code on flat dicts. Falls back if the transform was given keys."""
    plan = transform.get_plan()
    if plan is None or transform.has_keys:
        return None
    exact, rounded, downcast = transform.exact, plan.rounded, transform.downcast_outputs

    def step(inputs: Flat, outputs: Flat) -> None:
        if rounded:
            exact.keep(rounded, outputs)
        downcast(outputs)

    def reset(inputs: Flat, outputs: Flat) -> None:
        exact.keep(rounded, outputs, inputs)
        downcast(outputs)

    sources = {key: key for key in plan.inputs}
    restore = partial(transform.restore_inputs, plan, sources, rounded) if sources else None
    return Stage(inverse=restore, step=step, before_reset=restore, reset=reset, reads=list(sources))


@transform_fast_path(NormalizeObservation, NormalizeReward)
def build_normalizer(transform: Normalizer, placement: Placement) -> Stage:
    """Run the transform's own code on flat dicts, with its keys looked up once in the specs."""
    specs, reset_key = transform.parent.full_observation_spec, transform.parent.reset_keys[0]
    targets = [(in_key, out_key, find_presence_key(specs, in_key)) for in_key, out_key in transform.targets.items()]
    batch_size, batch_dims = placement.batch_size, len(placement.batch_size)

    def step(inputs: Flat, outputs: Flat) -> None:
        transform.process_step(outputs, targets, batch_dims, find_marked_envs(inputs, "_step", batch_size))

    def reset(inputs: Flat, outputs: Flat) -> None:
        transform.process_reset(outputs, targets, batch_dims, find_marked_envs(inputs, reset_key, batch_size))

    return Stage(step=step, reset=reset, runs_anywhere=True)
