"""The package's normalisers. Their statistics are on the host, whichever side they stand on."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from torchrl_devicekit.core.dtypes import Array, Key, to_array
from torchrl_devicekit.core.flat import Flat
from torchrl_devicekit.engine.placement import Placement, as_tensor
from torchrl_devicekit.engine.stages import Stage, transform_fast_path
from torchrl_devicekit.transforms import NormalizeObservation, NormalizeReward
from torchrl_devicekit.transforms.normaliser import Normaliser, both, rows_of
from torchrl_devicekit.transforms.observation_keys import presence_key


@transform_fast_path(NormalizeObservation)
def normalize_observation(transform: NormalizeObservation, placement: Placement) -> Stage:
    """The rows that a partial reset or step leaves alone are not counted again."""
    targets, batch_dims, reset_key = _targets(transform), len(placement.batch_size), transform.parent.reset_keys[0]

    def normalise(outputs: Flat, rows: Array | None) -> None:
        for in_key, out_key, presence in targets:
            mask = rows if presence is None else both(rows, _array(outputs[presence]))
            outputs[out_key] = _placed(
                transform.normalise(in_key, _array(outputs[in_key]), batch_dims, mask), placement
            )

    return Stage(
        step=lambda inputs, outputs: normalise(outputs, _rows(inputs, "_step", placement)),
        reset=lambda inputs, outputs: normalise(outputs, _rows(inputs, reset_key, placement)),
        runs_anywhere=True,
    )


@transform_fast_path(NormalizeReward)
def normalize_reward(transform: NormalizeReward, placement: Placement) -> Stage:
    """A reset clears the running returns of its own rows alone."""
    targets, batch_dims, reset_key = _targets(transform), len(placement.batch_size), transform.parent.reset_keys[0]

    def step(inputs: Flat, outputs: Flat) -> None:
        rows = _rows(inputs, "_step", placement)
        for in_key, out_key, presence in targets:
            present = None if presence is None else _array(outputs[presence])
            result = transform.normalise(in_key, _array(outputs[in_key]), batch_dims, rows, present)
            outputs[out_key] = _placed(result, placement)

    def reset(inputs: Flat, outputs: Flat) -> None:
        rows = _rows(inputs, reset_key, placement)
        for in_key, _, presence in targets:
            transform.restart(in_key, rows, None if presence is None else _array(outputs[presence]))

    return Stage(step=step, reset=reset, runs_anywhere=True)


def _targets(transform: Normaliser) -> list[tuple[Key, Key, Key | None]]:
    """Each key that it reads, the key that it writes, and the key that says which agents are present."""
    specs = transform.parent.full_observation_spec
    return [(in_key, out_key, presence_key(specs, in_key)) for in_key, out_key in transform.targets.items()]


def _rows(inputs: Flat, key: Key, placement: Placement) -> Array | None:
    mask = inputs.get(key)
    return None if mask is None else rows_of(as_tensor(mask), placement.batch_size)


def _array(value: Any) -> Array:
    return value if type(value) is np.ndarray else to_array(value)


def _placed(result: Array, placement: Placement) -> Any:
    return result if placement.on_host else torch.from_numpy(result).to(placement.device)
