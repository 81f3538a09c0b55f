"""Rules for TorchRL's own normalisers, which can be wrong without an error."""

from __future__ import annotations

from collections import defaultdict

import numpy as np
from torchrl.envs import ObservationNorm, Transform, VecNormV2

from torchrl_devicekit.check.journal import Journal
from torchrl_devicekit.check.trail import Trail
from torchrl_devicekit.dtypes import Array, Key, locate, to_array

_FIX = "Use make_env(normalize_obs=True), or torchrl_devicekit.NormalizeObservation."
_LEAST_STEPS = 40


class NormaliserRules:
    """Watches what goes into each ``VecNormV2`` and what comes out."""

    def __init__(self, journal: Journal, trail: Trail) -> None:
        self.journal, self.trail = journal, trail
        self._seen: defaultdict[tuple[Transform, Key], list[tuple[Array, Array]]] = defaultdict(list)

    def observe(self) -> None:
        """Take the latest step from the trail."""
        for (hook, key), writes in self.trail.latest.items():
            for write in writes if hook == "_step" else ():
                learning = isinstance(write.transform, VecNormV2) and not write.transform.frozen
                if learning and write.before is not None and write.after is not None and key != "reward":
                    pair = to_array(write.before).astype(float), to_array(write.after).astype(float)
                    self._seen[write.transform, key].append(pair)

    def finish(self, chain: list[Transform]) -> None:
        """Report what the run has shown."""
        with self.journal.at("in the steps taken"):
            self._finish(chain)

    def _finish(self, chain: list[Transform]) -> None:
        for (transform, key), pairs in self._seen.items():
            if len(pairs) >= _LEAST_STEPS:
                self._check_spread(transform, key, *map(np.stack, zip(*pairs, strict=True)))
        for transform in chain:
            if isinstance(transform, ObservationNorm) and transform.initialized:
                scale = np.abs(to_array(transform.scale))
                with np.errstate(divide="ignore"):
                    gain = np.asarray(1 / scale if transform.standard_normal else scale)
                if (extreme := gain >= 0.99 / transform.eps).any():
                    found = f"a gain of {locate(gain, extreme)}, from an element that was constant in init_stats"
                    expected = "a gain of 1 there: the first change in that element will swamp the policy"
                    self._add(transform, transform.in_keys[0], found, expected)

    def _check_spread(self, transform: Transform, key: Key, given: Array, made: Array) -> None:
        half = len(given) // 2
        with np.errstate(invalid="ignore", over="ignore"):
            spread, late, result = (np.asarray(array.std(0)) for array in (given, given[half:], made[half:]))
            # Only where the input kept its spread, and where that is well above any epsilon.
            wrong = (late > spread / 2) & (late > 1e-2) & (result < 0.1)
        if wrong.any():
            found = f"a standard deviation of {locate(result.round(4), wrong)} after normalising"
            self._add(transform, key, found, "about 1: its variance is wrong for data whose mean is far from 0")

    def _add(self, transform: Transform, key: Key, found: str, expected: str) -> None:
        self.journal.add("bad-normaliser", key, found, expected, _FIX, severity="warning", transform=transform)
