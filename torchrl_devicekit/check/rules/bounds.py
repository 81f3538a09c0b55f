"""Checks that values lie within a space or a spec, for use by several rules."""

from __future__ import annotations

import numpy as np
import torch
from gymnasium import Space, spaces
from torchrl.data import Bounded, MultiOneHot, OneHot, TensorSpec

from torchrl_devicekit.core.arrays import Array, describe_first

NAN_FIX = "Find the division, logarithm or diverging state that makes it; clip it or end the episode there."


def is_finite(array: Array) -> bool:
    """Whether there is no NaN or inf."""
    return array.dtype.kind not in "fc" or bool(np.isfinite(array).all())


def has_shape(value: torch.Tensor, spec: TensorSpec) -> bool:
    """Whether the shapes agree, where the spec's is fixed."""
    sizes = zip(value.shape, spec.shape, strict=False)
    return value.ndim == len(spec.shape) and all(declared in (size, -1) for size, declared in sizes)


def find_outside_spec(spec: TensorSpec, bounds: tuple[Array, Array] | None, array: Array) -> tuple[str, str] | None:
    """Return what was found and what was expected, if ``array`` is outside a spec with these ``bounds``."""
    if bounds is None or array.shape != spec.shape:
        return None
    problem = _find_outside(array, *bounds)
    if problem is None and not isinstance(spec, Bounded) and array.dtype.kind == "f":
        fractions = array != np.rint(array)
        problem = (describe_first(array, fractions), "whole numbers") if fractions.any() else None
    if problem is None and isinstance(spec, OneHot) and not isinstance(spec, MultiOneHot) and not array.any(-1).all():
        return "a vector of zeros", "a one-hot vector"
    return problem


def find_outside_space(space: Space, value: Array) -> tuple[str, str] | None:
    """Return what was found and what was expected, if ``value`` is outside ``space``. Their shapes must agree."""
    if isinstance(space, spaces.Box):
        return _find_outside(value, space.low, space.high)
    if isinstance(space, (spaces.Discrete, spaces.MultiDiscrete)):
        sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
        return _find_outside(value, np.asarray(space.start), np.asarray(space.start + sizes - 1))
    return _find_outside(value, np.array(0), np.array(1))


def _find_outside(value: Array, low: Array, high: Array) -> tuple[str, str] | None:
    """Describe the first value outside its bounds. One that is inside after rounding to float32 counts as inside."""
    wrong = (value < low) | (value > high)
    if wrong.any() and value.dtype.kind == "f":
        with np.errstate(over="ignore"):
            near, near_low, near_high = (array.astype(np.float32) for array in (value, low, high))
        wrong &= (near < near_low) | (near > near_high)
    if not wrong.any():
        return None
    first, last = (np.broadcast_to(bound, wrong.shape)[wrong].flat[0] for bound in (low, high))
    return describe_first(np.broadcast_to(value, wrong.shape), wrong), f"{first} to {last}"
