"""Fast path for the package's normalisers. Their statistics are on the host, whichever side they are on."""

from __future__ import annotations

from torchrl_devicekit.core.flat import Flat
from torchrl_devicekit.engine.placement import Placement
from torchrl_devicekit.engine.stages import Stage, transform_fast_path
from torchrl_devicekit.transforms import NormalizeObservation, NormalizeReward
from torchrl_devicekit.transforms.normalizer import Normalizer, find_marked_envs
from torchrl_devicekit.transforms.observation_keys import find_presence_key


@transform_fast_path(NormalizeObservation, NormalizeReward)
def build_normalizer(transform: Normalizer, placement: Placement) -> Stage:
    """Run the transform's own code on flat dicts, with its keys looked up once in the specs."""
    specs, reset_key = transform.parent.full_observation_spec, transform.parent.reset_keys[0]
    targets = [(in_key, out_key, find_presence_key(specs, in_key)) for in_key, out_key in transform.targets.items()]
    batch_size, batch_dims = placement.batch_size, len(placement.batch_size)

    def step(inputs: Flat, outputs: Flat) -> None:
        transform.process_step(outputs, targets, batch_dims, find_marked_envs(inputs, "_step", batch_size))

    def reset(inputs: Flat, outputs: Flat) -> None:
        transform.process_reset(outputs, targets, batch_dims, find_marked_envs(inputs, reset_key, batch_size))

    return Stage(step=step, reset=reset, runs_anywhere=True)
