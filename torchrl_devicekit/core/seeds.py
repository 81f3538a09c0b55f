"""Seeds: one number for a whole batch, or a list with one for each env."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from torchrl_devicekit.core.arguments import require_count
from torchrl_devicekit.errors import DeviceKitError

Seed = int | Sequence[int] | None


def parse_seed(seed: Any, count: int | None = None) -> int | list[int] | None:
    """Return ``seed`` in Python's integers. Raise if it is none, or if it is a list that has not ``count`` seeds."""
    if seed is None:
        return None
    if not isinstance(seed, (list, tuple, range)) and not getattr(seed, "ndim", 0):
        require_count("seed", seed, least=0)
        return operator.index(seed)
    for index, each in enumerate(seed):
        require_count(f"seed[{index}]", each, least=0)
    if count not in (None, len(seed)):
        raise DeviceKitError(f"seed has {len(seed)} numbers, expected one for each of {count} envs, or a plain number.")
    return list(map(operator.index, seed))


def list_seeds(seed: Seed, count: int, same: bool = False) -> list[int]:
    """Return each env's seed, or nothing for ``None``. From one number env ``i`` gets ``seed + i``, unless ``same``.

    >>> list_seeds(7, 3), list_seeds([7, 3], 2)
    ([7, 8, 9], [7, 3])
    """
    parsed = parse_seed(seed, count)
    return [parsed + (0 if same else index) for index in range(count)] if isinstance(parsed, int) else parsed or []


def mix_seeds(*numbers: int) -> int:
    """Return a seed below 2**31 that depends on all these numbers, and is unrelated to its neighbours'."""
    return int(np.random.SeedSequence(numbers).generate_state(1)[0]) // 2
