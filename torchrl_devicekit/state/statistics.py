"""One set of normalisation statistics over all workers, and over the ranks of several learners."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import nn
from torchrl.envs import EnvBase, VecNorm, VecNormV2

from torchrl_devicekit.core.keys import Key
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.transforms.moments import Moments
from torchrl_devicekit.transforms.normalizer import Normalizer

#: The statistics of each normaliser in some modules, such as an env and a policy.
Statistics = list[dict[Key, Moments]]


def is_statistic(transform: object, attribute: str) -> bool:
    """Whether an attribute stays out of an update: it travels by the functions here, or not at all."""
    return isinstance(transform, Normalizer) and attribute in transform.running


def read(modules: Sequence[nn.Module]) -> Statistics:
    """The statistics themselves, not a copy."""
    return [normalizer.moments for normalizer in _list_normalizers(modules)]


def write(modules: Sequence[nn.Module], statistics: Statistics) -> None:
    """Give the normalisers a copy of ``statistics``, since Ray's arrays are read-only."""
    for normalizer, moments in zip(_list_normalizers(modules), statistics, strict=True):
        normalizer.moments.update(copy.deepcopy(moments))


def merge(modules: Sequence[nn.Module], sent: Statistics, of_workers: Sequence[Statistics]) -> None:
    """Add to the statistics in ``modules`` what each worker has seen since it was ``sent`` them."""
    for normalizer, start, *parts in zip(_list_normalizers(modules), sent, *of_workers, strict=True):
        for key in parts[0] if normalizer.training else ():
            branches = [part[key] for part in parts]
            moments = start.get(key) or Moments(branches[0].mean.shape, normalizer.prior)
            present = normalizer.moments.get(key, moments)
            if not present.equals(moments):  # It has taken other batches since.
                branches.append(present)
            normalizer.moments[key] = moments.merged(branches)


def all_reduce(env: EnvBase, group: dist.ProcessGroup | None) -> None:
    """Give each rank what all had in common, and all that any of them has seen since."""
    if not dist.is_available() or not dist.is_initialized():
        raise DeviceKitError("There is no process group. Call torch.distributed.init_process_group first.")
    refuse_unmergeable(env)
    _ = env.observation_spec  # Normalisers make their empty statistics with the specs.
    normalizers = _list_normalizers([env])
    own = {
        (index, key): (normalizer.common.get(key) or Moments(moments.mean.shape, normalizer.prior), moments)
        for index, normalizer in enumerate(normalizers)
        for key, moments in normalizer.moments.items()
    }
    ranks: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(ranks, own, group)
    shapes = [{name: moments.mean.shape for name, (_, moments) in rank.items()} for rank in ranks]
    if any(found != shapes[0] for found in shapes):
        raise DeviceKitError(f"The ranks normalise {shapes}, expected the same on each. Build their envs alike.")
    for index, key in own:
        total = ranks[0][index, key][1]
        for common, moments in (rank[index, key] for rank in ranks[1:]):
            total = total if moments.equals(common) else common.merged([total, moments])
        normalizers[index].moments[key], normalizers[index].common[key] = total, copy.deepcopy(total)


def refuse_unmergeable(env: EnvBase) -> None:
    """Raise if a transform has statistics that cannot be merged."""
    for module in env.modules():
        if isinstance(module, (VecNorm, VecNormV2)):
            raise DeviceKitError(
                f"{type(module).__name__} would keep statistics of its own in each process, which cannot be merged. "
                "Use normalize_obs=True, NormalizeObservation or NormalizeReward."
            )


def _list_normalizers(modules: Sequence[nn.Module]) -> list[Normalizer]:
    return [module for module in nn.ModuleList(modules).modules() if isinstance(module, Normalizer)]
