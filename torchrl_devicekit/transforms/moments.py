"""A running mean and variance for each element of a value, in float64."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from torchrl_devicekit.core.arrays import FLOAT32, FLOAT64, Array, Shape, convert, describe_first
from torchrl_devicekit.core.keys import Key
from torchrl_devicekit.errors import DeviceKitError

FIELDS = ("count", "origin", "mean", "m2")

# Makes 0 / 0 come out as 0 for a constant element. A usual epsilon would flatten data whose scale is small.
_TINY = 1e-290


class Moments:
    """Welford's algorithm, about the first value seen, so that a large mean costs no precision.

    ``mean`` is measured from ``origin``, and ``m2`` is the sum of squared deviations from the mean. ``count`` is one
    number until a NaN or an infinity, which is left out, makes the elements differ. They start as if from ``prior``
    samples with mean 0 and variance 1.
    """

    def __init__(self, shape: Shape, prior: float = 0.0) -> None:
        self.count: float | Array = prior
        self.origin, self.mean, self.m2 = (np.full(shape, value, FLOAT64) for value in (0, 0, prior))

    @property
    def center(self) -> Array:
        """The mean of what it has seen."""
        return np.asarray(self.origin + self.mean)

    @property
    def variance(self) -> Array:
        """The variance of what it has seen; 0 if that is nothing."""
        return np.asarray(self.m2 / np.maximum(self.count, _TINY))

    @property
    def scale(self) -> Array:
        """What :meth:`standardize` divides by: the standard deviation, or 1 for an element that never varied."""
        deviation = np.sqrt(self.variance)
        return np.where(deviation > 0, deviation, 1)

    def observe(self, values: Array, key: Key) -> Array:
        """Add one sample, or a batch of them along the first dimension, and return it standardised."""
        if type(self.count) is float and self.count:
            delta = values - self.origin - self.mean
            if math.isfinite(np.vdot(delta, delta)):
                single = delta.ndim == self.mean.ndim
                self.count += 1 if single else len(delta)
                shift = (delta if single else delta.sum(0)) / self.count
                self.mean += shift
                centered = delta - shift
                self.m2 += delta * centered if single else (delta * centered).sum(0)
                # A sample that is part of the statistics lies within sqrt(count) deviations: it cannot overflow.
                return np.asarray(centered / np.sqrt(self.m2 / self.count + _TINY), FLOAT32)
        self.add(values.reshape(-1, *self.mean.shape), key)
        return self.standardize(values, key)

    def add(self, samples: Array, key: Key, counted: Array | bool = True) -> None:
        """Add a batch of samples, leaving out the values that are not finite or not ``counted``."""
        if not len(samples):
            return
        samples = samples.astype(FLOAT64)
        finite = np.isfinite(samples) & counted
        first = np.take_along_axis(samples, finite.argmax(0)[None], 0)[0]
        origin = np.where((self.count == 0) & finite.any(0), first, self.origin)
        count = self.count + finite.sum(0)
        with np.errstate(over="ignore", invalid="ignore"):
            delta = np.where(finite, samples - origin - self.mean, 0)
            shift = delta.sum(0) / np.maximum(count, 1)
            m2 = self.m2 + (delta * (delta - shift)).sum(0)
        if not np.isfinite(m2).all():
            raise DeviceKitError(
                f"{key!r} holds {describe_first(samples[-1], ~np.isfinite(m2))}, and its variance overflows float64; "
                "expected a spread below 1e150. Rescale it in the env.",
                code="overflow",
                key=key,
            )
        self._set(count, origin, self.mean + shift, m2)

    def standardize(self, values: Array, key: Key, clip: float | None = None, filled: Array | None = None) -> Array:
        """Return ``values`` in deviations from the mean, at most ``clip`` of them, as float32. Padding gives 0."""
        scaled = clip_values((values - self.origin - self.mean) / self.scale, clip)
        if filled is not None:
            scaled = np.where(filled, scaled, 0)
        fix = "It is far outside what the statistics have seen: gather them with env.train() first."
        return convert(scaled, FLOAT32, key, fix)

    def fields(self) -> dict[str, Array]:
        """A copy of the state, as arrays of the sample's shape."""
        return {name: np.array(np.broadcast_to(getattr(self, name), self.mean.shape), FLOAT64) for name in FIELDS}

    @classmethod
    def from_fields(cls, fields: Mapping[str, Array]) -> Moments:
        """The inverse of :meth:`fields`."""
        moments = cls(fields["mean"].shape)
        moments._set(*(fields[name] for name in FIELDS))
        return moments

    def equals(self, other: Moments) -> bool:
        """Whether both have the same state."""
        return all(np.array_equal(getattr(self, name), getattr(other, name)) for name in FIELDS)

    def merged(self, branches: Sequence[Moments]) -> Moments:
        """The statistics of all that ``branches``, each of which began as a copy of this, have seen."""
        origin = self.origin
        for part in (*branches, self):
            origin = np.where(part.count > 0, part.origin, origin)
        # Each branch contains this one's samples, so all but one copy of those is taken out again.
        weighted = [(1, branch) for branch in branches] + [(1 - len(branches), self)]
        terms = [
            (weight * part.count, np.where(part.count > 0, part.origin - origin + part.mean, 0), weight * part.m2)
            for weight, part in weighted
        ]
        count = sum(n for n, _, _ in terms)
        mean = sum(n * center for n, center, _ in terms) / np.maximum(count, 1)
        m2 = sum(squares + n * (center - mean) ** 2 for n, center, squares in terms)
        return Moments.from_fields(
            {"count": np.asarray(count), "origin": origin, "mean": np.asarray(mean), "m2": np.maximum(m2, 0)}
        )

    def _set(self, count: float | Array, origin: Array, mean: Array, m2: Array) -> None:
        counts = np.array(count, FLOAT64)
        self.count = float(counts.flat[0]) if counts.size and (counts == counts.flat[0]).all() else counts
        self.origin, self.mean, self.m2 = (np.array(value, FLOAT64) for value in (origin, mean, m2))


def clip_values(values: Array, clip: float | None) -> Array:
    """``values`` within ``clip`` of zero. A NaN stays."""
    return np.asarray(values if clip is None else np.minimum(np.maximum(values, -clip), clip))
