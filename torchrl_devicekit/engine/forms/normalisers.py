"""The package's normalisers. Their statistics are on the host, whichever side they stand on."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from torchrl_devicekit.dtypes import to_array
from torchrl_devicekit.engine.site import Site, as_tensor
from torchrl_devicekit.engine.stages import Stage, stage_form
from torchrl_devicekit.flat import Flat
from torchrl_devicekit.transforms import NormalizeObservation


@stage_form(NormalizeObservation)
def normalize_observation(transform: NormalizeObservation, site: Site) -> Stage:
    """The rows that a partial reset or step leaves alone are not counted again."""
    targets, batch_dims, rows = list(transform.targets.items()), len(site.batch_size), site.batch_size.numel()
    reset_key = transform.parent.reset_keys[0]

    def normalise(outputs: Flat, mask: object) -> None:
        marked: Any = None if mask is None else to_array(as_tensor(mask)).reshape(rows, -1).any(-1)
        marked = None if marked is None or marked.all() else marked
        for in_key, out_key in targets:
            value = outputs[in_key]
            result = transform.normalise(
                in_key, value if type(value) is np.ndarray else to_array(value), batch_dims, marked
            )
            outputs[out_key] = result if site.on_host else torch.from_numpy(result).to(site.device)

    return Stage(
        step=lambda inputs, outputs: normalise(outputs, inputs.get("_step")),
        reset=lambda inputs, outputs: normalise(outputs, inputs.get(reset_key)),
        runs_anywhere=True,
    )
