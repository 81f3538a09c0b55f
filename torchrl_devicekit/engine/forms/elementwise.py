"""Stock transforms that map each value by itself. Their own arithmetic runs, on their own buffers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torchrl.envs import ClipTransform, ObservationNorm, RewardClipping, RewardScaling, SignTransform, Transform

from torchrl_devicekit import upstream
from torchrl_devicekit.dtypes import Key
from torchrl_devicekit.engine.site import Site, as_tensor, as_value
from torchrl_devicekit.engine.stages import Stage, stage_form
from torchrl_devicekit.flat import Flat
from torchrl_devicekit.transforms.chain import leaf_specs


@stage_form(ClipTransform, ObservationNorm, RewardClipping, RewardScaling, SignTransform)
def elementwise(transform: Transform, site: Site) -> Stage | None:
    """Only for keys that the specs have: TorchRL's own code deals with the rest."""
    parent, (forward, backward) = transform.parent, upstream.value_functions(transform)
    known = {*leaf_specs(parent.full_observation_spec, parent.full_reward_spec, parent.full_done_spec)}
    if not known.union(transform.out_keys).issuperset(transform.in_keys):
        return None
    stage = Stage(reads=transform.out_keys_inv)
    if transform.in_keys_inv:
        stage.inverse = partial(_apply, transform, backward, transform.out_keys_inv, transform.in_keys_inv, False, None)
    if transform.in_keys:
        stage.step = partial(_apply, transform, forward, transform.in_keys, transform.out_keys, False)
        if upstream.transform_hooks(transform).reset:
            stage.reset = partial(_apply, transform, forward, transform.in_keys, transform.out_keys, True)
    return stage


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
            flat[target] = as_value(function(as_tensor(flat[source])))
        elif not tolerant and not transform.missing_tolerance:
            raise KeyError(f"{type(transform).__name__} needs {source!r}, but got only {list(flat)}.")
