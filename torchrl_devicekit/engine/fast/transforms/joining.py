"""``CatTensors``, which makes one observation of a dm_control task's several."""

from __future__ import annotations

import numpy as np
import torch
from torchrl.envs import CatTensors

from torchrl_devicekit.core.flat import Flat, as_tensor, as_value
from torchrl_devicekit.engine.placement import Placement
from torchrl_devicekit.engine.stages import Stage, transform_fast_path
from torchrl_devicekit.transforms.chain import flatten_specs


@transform_fast_path(CatTensors)
def build_cat_tensors(transform: CatTensors, placement: Placement) -> Stage | None:
    """Fast path for ``CatTensors`` of root observations. Deleting a nested one could leave an empty node."""
    specs, keys = flatten_specs(transform.parent.full_observation_spec), list(transform.in_keys)
    if transform.unsqueeze_if_oor or not all(type(key) is str and key in specs for key in keys):
        return None
    target, dim = transform.out_keys[0], transform.dim
    kept = transform.transform_observation_spec(transform.parent.full_observation_spec.clone())
    dropped = {key for key in keys if key not in kept}

    def join(inputs: Flat, outputs: Flat) -> None:
        parts = [outputs[key] for key in keys]
        # NumPy promotes mixed dtypes otherwise than torch.
        if all(type(part) is np.ndarray and part.dtype == parts[0].dtype for part in parts):
            outputs[target] = np.concatenate(parts, dim)
        else:
            outputs[target] = as_value(torch.cat([as_tensor(part) for part in parts], dim))
        for key in dropped:
            del outputs[key]

    return Stage(step=join, reset=join, runs_anywhere=True)
