"""Transforms that count, and keep their counts in the data."""

from __future__ import annotations

import numpy as np
import torch
from torchrl.envs import InitTracker, RewardSum, StepCounter

from torchrl_devicekit.core.flat import Flat, as_tensor, as_value
from torchrl_devicekit.engine.placement import Placement
from torchrl_devicekit.engine.stages import Stage, transform_fast_path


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
