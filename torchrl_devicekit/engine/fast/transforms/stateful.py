"""Stock transforms that count or remember something from step to step, in the data or in themselves."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import torch
from torchrl.data import NonTensor
from torchrl.envs import ActionMask, CatFrames, InitTracker, RewardSum, StepCounter, TensorDictPrimer

from torchrl_devicekit.compat import torchrl_compat
from torchrl_devicekit.core.flat import Flat, as_tensor, as_value
from torchrl_devicekit.core.keys import as_path
from torchrl_devicekit.engine.placement import Placement
from torchrl_devicekit.engine.stages import Stage, build_fallback, transform_fast_path
from torchrl_devicekit.transforms.chain import flatten_specs


@transform_fast_path(StepCounter)
def build_step_counter(counter: StepCounter, placement: Placement) -> Stage | None:
    """Fast path for ``StepCounter``. Falls back if groups of agents have end flags of their own."""
    key, parent = counter.step_count_key, counter.parent
    if parent.reset_keys != ["_reset"] or counter.step_count_keys != [key] or counter.truncated_keys != ["truncated"]:
        return None
    shape = parent.full_done_spec["done"].shape

    def step(inputs: Flat, outputs: Flat) -> None:
        count = outputs[key] = inputs[key] + 1
        if counter.max_steps is not None:
            cut, truncated = count >= counter.max_steps, outputs.get("truncated")
            outputs["truncated"] = truncated = cut if truncated is None else cut | truncated
            if counter.update_done:
                outputs["done"] = outputs["done"] | truncated

    def reset(inputs: Flat, outputs: Flat) -> None:
        outputs[key] = placement.full(shape, 0, torch.int64)
        if counter.max_steps is not None:
            outputs.setdefault("truncated", placement.full(shape, 0, torch.bool))
            if counter.update_done:
                outputs["done"] = outputs["truncated"] | False

    return Stage(step=step, reset=reset, reads=[key], needs=[key], runs_anywhere=True) if shape else None


@transform_fast_path(InitTracker)
def build_init_tracker(tracker: InitTracker, placement: Placement) -> Stage | None:
    """Fast path for ``InitTracker``. Falls back if the env has no end flags at its root."""
    key = tracker.init_key
    if tracker.init_keys != [key]:
        return None
    shape = tracker.parent.full_done_spec["done"].shape

    def step(inputs: Flat, outputs: Flat) -> None:
        if key not in outputs:
            outputs[key] = placement.full(shape, 0, torch.bool)

    def reset(inputs: Flat, outputs: Flat) -> None:
        outputs[key] = inputs["_reset"] | False if "_reset" in inputs else placement.full(shape, 1, torch.bool)

    return Stage(step=step, reset=reset, runs_anywhere=True) if len(shape) > len(placement.batch_size) else None


@transform_fast_path(RewardSum)
def build_reward_sum(transform: RewardSum, placement: Placement) -> Stage | None:
    """Fast path for ``RewardSum``. Falls back if the sums count as rewards themselves."""
    pairs, specs = list(zip(transform.in_keys, transform.out_keys, strict=True)), transform.parent.full_reward_spec
    _ = transform.reset_keys  # This raises if they do not match its keys, as the stock reset does.
    if transform.reward_spec:
        return None
    zeros = [(total, specs[key].shape, specs[key].dtype) for key, total in pairs]

    def step(inputs: Flat, outputs: Flat) -> None:
        for key, total in pairs:
            before, reward = inputs.get(total, 0.0), outputs[key]
            if type(before) is type(reward) is np.ndarray and before.dtype == reward.dtype and reward.ndim:
                outputs[total] = before + reward
            else:
                outputs[total] = as_value(as_tensor(before) + as_tensor(reward))

    def reset(inputs: Flat, outputs: Flat) -> None:
        outputs.update({total: placement.full(shape, 0, dtype) for total, shape, dtype in zeros})

    return Stage(step=step, reset=reset, reads=transform.out_keys, runs_anywhere=True)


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
