"""The transforms that ``make_env`` puts just before its cast."""

from __future__ import annotations

import numpy as np
import torch

from torchrl_devicekit.core.dtypes import convert, convert_tensor, numpy_dtype, refuse_nan, to_array
from torchrl_devicekit.core.flat import Flat, as_path
from torchrl_devicekit.engine.placement import Placement, as_tensor, as_value
from torchrl_devicekit.engine.stages import Stage, transform_fast_path
from torchrl_devicekit.transforms import DoubleToFloat, FloatAction
from torchrl_devicekit.transforms.float_action import legal_action


@transform_fast_path(FloatAction)
def float_action(transform: FloatAction, placement: Placement) -> Stage:
    """Looks for a NaN only where that is free: on a device it would be a wait."""
    limits, specs = transform.limits, transform.parent.full_action_spec
    keys = list(transform.parent.action_keys)

    def inverse(inputs: Flat) -> None:
        for key in keys:
            action = inputs.get(key)
            if type(action) is np.ndarray and key not in limits:
                if action.dtype.kind == "f":
                    refuse_nan(action, key)
            elif action is not None and key in limits:
                legal = torch.from_numpy(legal_action(to_array(as_tensor(action)), limits, key))
                inputs[key] = as_value(legal.to(placement.device, specs[key].dtype))
            elif isinstance(action, torch.Tensor) and action.is_cpu and action.is_floating_point():
                refuse_nan(to_array(action), key)

    return Stage(inverse=inverse, reads=keys)


@transform_fast_path(DoubleToFloat)
def double_to_float(transform: DoubleToFloat, placement: Placement) -> Stage | None:
    """Only without keys. It goes by the data, as the transform does."""
    plan, dtypes = transform.plan, transform.dtypes
    if plan is None or transform.has_keys:
        return None
    wide = {numpy_dtype(old): numpy_dtype(new) for old, new in dtypes.items() if old != torch.bfloat16}

    exact, rounded = transform.exact, plan.rounded

    def inverse(inputs: Flat) -> None:
        known = exact.restore({key: inputs[key] for key in rounded if key in inputs}) if rounded else {}
        for key, dtype in plan.inputs.items():
            value = inputs.get(key)
            if value is None:
                continue
            if key in known:
                inputs[key] = known[key]
            elif type(value) is np.ndarray and dtype != torch.bfloat16:
                inputs[key] = plan.restore(key, value)
            elif key in plan.pinned:
                inputs[key] = as_value(torch.from_numpy(plan.restore(key, to_array(value))).to(value.device))
            else:
                inputs[key] = as_value(convert_tensor(as_tensor(value), dtype, key))

    def narrow(inputs: Flat, outputs: Flat) -> None:
        for key, value in outputs.items():
            if type(value) is np.ndarray:
                if value.dtype in wide:
                    outputs[key] = convert(value, wide[value.dtype], key)
            elif not isinstance(value, torch.Tensor):
                transform.narrow_all(value, as_path(key))
            elif value.dtype in dtypes:
                outputs[key] = as_value(convert_tensor(value, dtypes[value.dtype], key))

    def step(inputs: Flat, outputs: Flat) -> None:
        exact.keep(rounded, outputs)
        narrow(inputs, outputs)

    def reset(inputs: Flat, outputs: Flat) -> None:
        exact.keep(rounded, outputs, inputs)
        narrow(inputs, outputs)

    restore = inverse if plan.inputs else None
    return Stage(restore, step if rounded else narrow, restore, reset, reads=list(plan.inputs))
