"""Stock transforms that remember something from step to step. Resets are rare, and mostly left to their own code."""

from __future__ import annotations

from dataclasses import replace

import torch
from torchrl.data import NonTensor
from torchrl.envs import ActionMask, CatFrames, TensorDictPrimer

from torchrl_devicekit.compat import torchrl_compat
from torchrl_devicekit.core.flat import Flat, as_tensor, as_value
from torchrl_devicekit.core.keys import as_path
from torchrl_devicekit.engine.placement import Placement
from torchrl_devicekit.engine.stages import Stage, build_fallback, transform_fast_path
from torchrl_devicekit.transforms.chain import flatten_specs


@transform_fast_path(TensorDictPrimer)
def build_primer(transform: TensorDictPrimer, placement: Placement) -> Stage | None:
    """Fast path for ``TensorDictPrimer``: carries each entry on, unless the policy or the env wrote its next value."""
    specs = flatten_specs(transform.primers)
    keys = list(specs)

    def step(inputs: Flat, outputs: Flat) -> None:
        for key in keys:
            if key not in outputs:
                outputs[key] = inputs[key]

    def reset(inputs: Flat, outputs: Flat) -> None:
        """The stock code would wait for the device, to look at the masks."""
        outputs.update({key: placement.full(spec.shape, values[key], spec.dtype) for key, spec in specs.items()})

    if any(isinstance(spec, NonTensor) for spec in specs.values()):
        return None
    values, dims = transform.default_value, len(placement.batch_size)
    constant = type(values) is dict and all(type(values.get(key)) in (int, float, bool) for key in keys)
    fits = all(spec.shape[:dims] == placement.batch_size and spec.dtype != torch.bfloat16 for spec in specs.values())
    plain = constant and fits and not transform.random and not transform.call_before_env_reset
    stock, reads = build_fallback(transform, placement), [*keys, *(("next", *as_path(key)) for key in keys)]
    before_reset = stock.before_reset if transform.call_before_env_reset else None
    return Stage(step=step, before_reset=before_reset, reset=reset if plain else stock.reset, reads=reads, needs=keys)


@transform_fast_path(CatFrames)
def build_cat_frames(transform: CatFrames, placement: Placement) -> Stage | None:
    """Fast path for ``CatFrames``. Falls back for the options that are meant for replay buffers."""
    stock, dim = build_fallback(transform, placement), transform.dim
    if transform.as_inverse or transform.future or transform.mask_key is not None or stock.step is None:
        return None

    def step(inputs: Flat, outputs: Flat) -> None:
        for in_key, out_key in zip(transform.in_keys, transform.out_keys, strict=True):
            frame, frames = as_tensor(outputs[in_key]), torchrl_compat.get_frame_buffer(transform, in_key)
            size = frame.shape[dim]
            stacked = torch.cat([frames.narrow(dim, size, frames.shape[dim] - size), frame.to(frames.dtype)], dim)
            frames.copy_(stacked)
            outputs[out_key] = as_value(stacked)

    return replace(stock, inverse=None, step=step, reads=(), is_fast=True)


@transform_fast_path(ActionMask)
def build_action_mask(transform: ActionMask, placement: Placement) -> Stage:
    """Fast path for ``ActionMask``. It masks the spec of the stepped env too, which may wrap the transform's own."""
    (action_key, mask_key), own = transform.in_keys, transform.action_spec
    spec = placement.env.full_action_spec.get(action_key, None)
    specs = [spec] if type(spec) is type(own) and spec.shape == own.shape else []
    if not specs or (spec is not own and own.device == spec.device):
        specs.append(own)

    def mask(inputs: Flat, outputs: Flat) -> None:
        for spec in specs:
            spec.update_mask(as_tensor(outputs[mask_key]).to(spec.device))

    return Stage(step=mask, reset=mask)
