"""One set of normalisation statistics over all workers."""

from __future__ import annotations

import copy
from collections.abc import Sequence

from torchrl.envs import EnvBase, VecNorm, VecNormV2

from torchrl_devicekit.core.keys import Key
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.transforms.moments import Moments
from torchrl_devicekit.transforms.normalizer import Normalizer

#: The statistics of each normaliser of an env.
Statistics = list[dict[Key, Moments]]


def is_statistic(transform: object, attribute: str) -> bool:
    """Whether an attribute stays out of an update: it travels by the functions here, or not at all."""
    return isinstance(transform, Normalizer) and attribute in transform.running


def read(env: EnvBase) -> Statistics:
    """The statistics themselves, not a copy."""
    return [normalizer.moments for normalizer in _list_normalizers(env)]


def write(env: EnvBase, statistics: Statistics) -> None:
    """Give the normalisers a copy of ``statistics``, since Ray's arrays are read-only."""
    for normalizer, moments in zip(_list_normalizers(env), statistics, strict=True):
        normalizer.moments.update(copy.deepcopy(moments))


def merge(env: EnvBase, sent: Statistics, of_workers: Sequence[Statistics]) -> None:
    """Add to the statistics of ``env`` what each worker has seen since it was ``sent`` them."""
    for normalizer, start, *parts in zip(_list_normalizers(env), sent, *of_workers, strict=True):
        for key, moments in start.items() if normalizer.training else ():
            normalizer.moments[key] = moments.merged([part[key] for part in parts])


def refuse_unmergeable(env: EnvBase) -> None:
    """Raise if a transform has statistics that cannot be merged."""
    for module in env.modules():
        if isinstance(module, (VecNorm, VecNormV2)):
            raise DeviceKitError(
                f"{type(module).__name__} would keep statistics of its own in each worker, and none would reach the "
                "learner. Use normalize_obs=True, NormalizeObservation or NormalizeReward, whose statistics are merged."
            )


def _list_normalizers(env: EnvBase) -> list[Normalizer]:
    return [module for module in env.modules() if isinstance(module, Normalizer)]
