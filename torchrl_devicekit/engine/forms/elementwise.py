"""Stock transforms that map each value by itself. On the host they run in NumPy, on their own buffers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from torchrl.envs import ClipTransform, ObservationNorm, RewardClipping, RewardScaling, SignTransform, Transform

from torchrl_devicekit import upstream
from torchrl_devicekit.dtypes import FLOAT32, Array, Key
from torchrl_devicekit.engine.site import Site, as_tensor, as_value
from torchrl_devicekit.engine.stages import Stage, stage_form
from torchrl_devicekit.flat import Flat
from torchrl_devicekit.transforms.chain import leaf_specs


def _clip(transform: Transform, value: Array, low: Array | None, high: Array | None) -> Array:
    value = value if low is None else np.maximum(value, low)
    return value if high is None else np.minimum(value, high)


def _affine(transform: Transform, value: Array, loc: Array, scale: Array) -> Array:
    return (value - loc) / scale if transform.standard_normal else value * scale + loc


#: Each transform's formula, and the buffers that it takes.
_FORMULAS: dict[type, tuple[Callable[..., Array], tuple[str, ...]]] = {
    ClipTransform: (_clip, ("low", "high")),
    RewardClipping: (_clip, ("clamp_min", "clamp_max")),
    ObservationNorm: (_affine, ("loc", "scale")),
    RewardScaling: (_affine, ("loc", "scale")),
    SignTransform: (lambda transform, value: (value > 0).astype(value.dtype) - (value < 0), ()),
}


@stage_form(*_FORMULAS)
def elementwise(transform: Transform, site: Site) -> Stage | None:
    """Only for keys that the specs have: TorchRL's own code deals with the rest."""
    parent, (forward, backward) = transform.parent, upstream.value_functions(transform)
    known = {*leaf_specs(parent.full_observation_spec, parent.full_reward_spec, parent.full_done_spec)}
    if not known.union(transform.out_keys).issuperset(transform.in_keys):
        return None
    forward = partial(_on_arrays, transform, _FORMULAS[type(transform)], forward)
    stage = Stage(reads=transform.out_keys_inv)
    if transform.in_keys_inv:
        inverse = partial(_in_torch, backward)
        stage.inverse = partial(_apply, transform, inverse, transform.out_keys_inv, transform.in_keys_inv, False, None)
    if transform.in_keys:
        stage.step = partial(_apply, transform, forward, transform.in_keys, transform.out_keys, False)
        if upstream.transform_hooks(transform).reset:
            stage.reset = partial(_apply, transform, forward, transform.in_keys, transform.out_keys, True)
    return stage


def _on_arrays(transform: Transform, formula: Any, own: Callable[[Any], Any], value: Any) -> Any:
    """The transform's ``own`` code takes whatever NumPy would give another dtype."""
    if type(value) is np.ndarray and value.ndim and value.dtype.kind == "f":
        buffers = [as_value(getattr(transform, name)) for name in formula[1]]
        if all(b is None or (type(b) is np.ndarray and b.dtype in (FLOAT32, value.dtype)) for b in buffers):
            result = formula[0](transform, value, *buffers)
            if result.dtype == value.dtype and result is not value:
                return result
    return _in_torch(own, value)


def _in_torch(function: Callable[[Any], Any], value: Any) -> Any:
    return as_value(function(as_tensor(value)))


def _apply(
    transform: Transform,
    function: Callable[[Any], Any],
    sources: Sequence[Key],
    targets: Sequence[Key],
    tolerant: bool,
    inputs: Flat | None,
    flat: Flat,
) -> None:
    for source, target in zip(sources, targets, strict=True):
        if source in flat:
            flat[target] = function(flat[source])
        elif not tolerant and not transform.missing_tolerance:
            raise KeyError(f"{type(transform).__name__} needs {source!r}, but got only {list(flat)}.")
