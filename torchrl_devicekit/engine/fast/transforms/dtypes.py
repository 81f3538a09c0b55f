"""Fast paths for the two dtype transforms that ``make_env`` puts just before its ``DeviceCast``."""

from __future__ import annotations

from functools import partial

from torchrl_devicekit.core.flat import Flat
from torchrl_devicekit.engine.placement import Placement
from torchrl_devicekit.engine.stages import Stage, transform_fast_path
from torchrl_devicekit.transforms import DoubleToFloat, FloatAction
from torchrl_devicekit.transforms.float_action import convert_actions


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
