"""``NormalizeObservation``: observations with mean 0 and variance 1."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Collection, Sequence
from weakref import WeakSet

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, TensorDictBase
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary
from torchrl.data import Composite
from torchrl.envs import ClipTransform, Compose, EnvBase, ObservationNorm, Transform, UnaryTransform

from torchrl_devicekit.compat import torch_compat, torchrl_compat
from torchrl_devicekit.core.dtypes import FLOAT32, Array, Key, to_array
from torchrl_devicekit.core.flat import as_path
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.transforms.chain import find_neighbors, leaf_specs, require_keys
from torchrl_devicekit.transforms.moments import Moments, clipped
from torchrl_devicekit.transforms.normaliser import Normaliser, both, rows_marked, saved_name, spread
from torchrl_devicekit.transforms.observation_keys import first_release_s_observations, observations, presence_key

#: The living tensors that a normaliser wrote into stored data, each with its ``moments`` and the tensor's version. A
#: caller may pass ``data["next"]`` by itself, after ``data`` or before it, and yet it is normalised once.
_WRITTEN_AS_NEXT, _WRITTEN_AT_ROOT = WeakIdKeyDictionary(), WeakIdKeyDictionary()
#: The normalisers that chose their keys in an env, and choose again when a loaded state changes them.
_CHOOSERS: WeakSet[NormalizeObservation] = WeakSet()
#: In standard deviations: how far rounding the exported statistics to float32 may move a result.
_EXPORT_TOLERANCE = 1e-5


class NormalizeObservation(Normaliser):
    """Standardises observations by running statistics, then clips them to ``clip``; the result is float32.

    A NaN passes through and is not counted, nor is an absent agent's padding. Without ``in_keys`` it takes the env's
    numeric observations: not info, masks, state, counters, flags or categories, nor byte images if there is anything
    else. On stored data, ``("next", key)`` gets the statistics of ``key``. See :class:`Normaliser` for the rest.

    >>> from torchrl_devicekit import GymnasiumEnv
    >>> env = GymnasiumEnv("Pendulum-v1", seed=0).append_transform(NormalizeObservation())
    >>> env.reset()["observation"]
    tensor([0., 0., 0.])
    """

    default_key = "observation"

    def __init__(
        self, in_keys: Sequence[Key] | None = None, out_keys: Sequence[Key] | None = None, clip: float | None = None
    ) -> None:
        super().__init__(in_keys, out_keys, clip)

    def normalise(self, key: Key, values: Array, batch_dims: int, mask: Array | None = None) -> Array:
        """Standardise ``values``, after counting them unless it is frozen.

        ``mask`` covers their first dimensions, those of the batch at least, and marks what to count.
        """
        moments = self._moments_for(key, values.shape[batch_dims:])
        if not self.training:
            self._warn_if_empty(key)
        elif mask is None or mask.all():
            if batch_dims <= 1:
                result = moments.observe(values, key)
            else:
                result = moments.observe(values.reshape(-1, *moments.mean.shape), key).reshape(values.shape)
            return result if self.clip is None else clipped(result, self.clip)
        elif mask.any():
            counted = np.broadcast_to(spread(mask, values.ndim), values.shape)
            moments.add(values.reshape(-1, *moments.mean.shape), key, counted.reshape(-1, *moments.mean.shape))
        return moments.standardise(values, key, self.clip)

    def to_observation_norm(self) -> Compose:
        """Stock transforms that do what this one would do if it were frozen now, for ``torch.export``.

        Their statistics are float32, unless that is too coarse for the data, as it is for timestamps.
        """
        parts: list[Transform] = []
        targets = self.targets
        for in_key, out_key in targets.items():
            parts.append(_observation_norm(self._statistics(in_key), in_key, out_key))
            self._warn_if_empty(in_key)
            if self.clip is not None:
                parts.append(ClipTransform([out_key], low=-self.clip, high=self.clip))
            # DTypeCastTransform would have to be told the dtype that it will meet.
            parts.append(UnaryTransform([out_key], [out_key], fn=torch.Tensor.float))
        frozen = Compose(*parts)
        frozen.in_keys, frozen.out_keys = list(targets), list(targets.values())  # TensorDictSequential reads these.
        return frozen

    def transform_observation_spec(self, observation_spec: Composite) -> Composite:
        """Make the standardised entries float32, bounded by ``clip`` alone."""
        return self._with_results(observation_spec, self.clip)

    def transform_output_spec(self, output_spec: Composite) -> Composite:
        """See :meth:`transform_observation_spec`."""
        output_spec = output_spec.clone()
        output_spec["full_observation_spec"] = self.transform_observation_spec(output_spec["full_observation_spec"])
        return output_spec

    def _call(self, next_tensordict: TensorDictBase) -> TensorDictBase:
        return self._normalise_all(next_tensordict, None)

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        return self._normalise_all(next_tensordict, rows_marked(tensordict, "_step"))

    def _reset(self, tensordict: TensorDictBase | None, tensordict_reset: TensorDictBase) -> TensorDictBase:
        return self._normalise_all(tensordict_reset, self._reset_rows(tensordict))

    def _normalise_all(self, tensordict: TensorDictBase, rows: Array | None) -> TensorDictBase:
        # The rows that a partial reset or step leaves alone have been counted already.
        for in_key, out_key in self.targets.items():
            value = self._read(tensordict, in_key)
            if value is not None and not self._wrote(tensordict, in_key, _WRITTEN_AS_NEXT):
                presence = presence_key(tensordict, in_key)
                mask = both(rows, None if presence is None else to_array(tensordict.get(presence)))
                result = self.normalise(in_key, to_array(value), tensordict.ndim, mask)
                tensordict.set(out_key, torch.from_numpy(result).to(value.device))
        return tensordict

    def _normalise_data(self, tensordict: TensorDictBase) -> TensorDictBase:
        self._normalise_all(tensordict, None)
        targets = self.targets
        for out_key in targets.values():
            self._note(tensordict, out_key, _WRITTEN_AT_ROOT)
        if "next" not in tensordict.keys() or self._is_called_by_its_network():  # noqa: SIM118
            return tensordict
        _, before, after = find_neighbors(self)
        peers = [peer.targets for peer in (*before, self, *after) if isinstance(peer, NormalizeObservation)]
        named = {key for pairs in peers for key in (*pairs, *pairs.values())}
        for key, out_key in targets.items():
            source, destination = ("next", *as_path(key)), ("next", *as_path(out_key))
            value = tensordict.get(source, None)
            is_left = not named.isdisjoint((source, destination)) or value is None
            if not is_left and not self._wrote(tensordict, source, _WRITTEN_AT_ROOT):
                moments = self._moments_for(key, tuple(value.shape[tensordict.ndim :]))
                result = moments.standardise(to_array(value), source, self.clip)
                tensordict.set(destination, torch.from_numpy(result).to(value.device))
                self._note(tensordict, destination, _WRITTEN_AS_NEXT)
        return tensordict

    def _note(self, tensordict: TensorDictBase, key: Key, written: WeakIdKeyDictionary) -> None:
        for tensor in _stored(tensordict, key):
            written[tensor] = self.moments, torch_compat.version(tensor)

    def _wrote(self, tensordict: TensorDictBase, key: Key, written: WeakIdKeyDictionary) -> bool:
        """Whether ``key`` still holds what it wrote there: a collector may have filled the same tensor anew."""
        notes = [(tensor, *written.get(tensor, (None, None))) for tensor in _stored(tensordict, key)]
        return all(
            moments is self.moments and version == torch_compat.version(tensor) for tensor, moments, version in notes
        )

    def _is_called_by_its_network(self) -> bool:
        """A loss calls a network a second time, on "next". Only the caller tells that from a pass over stored data."""
        frame = inspect.currentframe()
        while frame is not None:
            caller = frame.f_locals.get("self") if "forward" in frame.f_code.co_name else None
            is_network = isinstance(caller, nn.Module) and not isinstance(caller, Transform)
            if is_network and any(module is self for module in nn.Module.modules(caller)):  # type: ignore[arg-type]
                return True
            frame = frame.f_back
        return False

    def _find_targets(self, parent: EnvBase) -> dict[Key, Key]:
        specs, state = leaf_specs(parent.full_observation_spec), leaf_specs(parent.full_state_spec)
        require_keys(self, "in_keys", self.in_keys, specs)
        targets = self._named
        for in_key, out_key in targets.items():
            if out_key in state or specs[in_key].dtype is None:
                raise DeviceKitError(
                    f"NormalizeObservation cannot overwrite {out_key!r}: expected numbers that the env does not read "
                    "back as its state. Leave it out of in_keys, or write to another key with out_keys.",
                    code="bad-key",
                    key=out_key,
                )
        if not targets:
            _CHOOSERS.add(self)
            earlier = first_release_s_observations(parent)
            loaded = earlier and self.moments.keys() >= set(earlier)
            targets = {key: key for key in (earlier if loaded else observations(parent))}
        if not targets:
            warnings.warn(f"NormalizeObservation finds no numeric observation among {list(specs)}.", stacklevel=1)
        for key in targets:
            self.moments.setdefault(key, Moments(tuple(specs[key].shape[parent.ndim :])))
        return targets

    def _keys_saved_as(self, names: Collection[str]) -> list[Key]:
        """A policy needs its inputs as it was trained on them, so a state of the first release brings back its keys."""
        keys = super()._keys_saved_as(names)
        if self.parent is not None and not self.in_keys and set(names) != set(map(saved_name, keys)):
            specs, batch_dims = self.parent.full_observation_spec, self.parent.ndim
            for choice in (observations(self.parent), first_release_s_observations(self.parent)):
                if set(names) == set(map(saved_name, choice)):
                    self.moments.clear()
                    self.moments.update({key: Moments(tuple(specs[key].shape[batch_dims:])) for key in choice})
                    for clone in list(_CHOOSERS):
                        if clone.moments is self.moments and (env := find_neighbors(clone)[0]) is not None:
                            env.empty_cache()
                    return choice
        return keys


def _stored(tensordict: TensorDictBase, key: Key) -> list[torch.Tensor]:
    """The tensors that hold ``key``: a lazy stack's ``get`` makes a new one each time."""
    if isinstance(tensordict, LazyStackedTensorDict):
        return [tensor for part in tensordict.tensordicts for tensor in _stored(part, key)]
    value = tensordict.get(key, None)
    return [] if value is None else [value]


def _observation_norm(moments: Moments, in_key: Key, out_key: Key) -> ObservationNorm:
    """The stock transform, in float32 where that changes no result."""
    loc, scale = moments.centre, moments.scale
    with np.errstate(over="ignore"):
        narrow_loc, narrow_scale = loc.astype(FLOAT32), scale.astype(FLOAT32)
    if (np.abs(narrow_loc - loc) + np.abs(narrow_scale - scale) <= _EXPORT_TOLERANCE * scale).all():
        loc, scale = narrow_loc, narrow_scale
    norm = ObservationNorm(torch.from_numpy(loc), torch.from_numpy(scale), [in_key], [out_key], standard_normal=True)
    if torchrl_compat.TORCHRL < (0, 15):
        # These releases branch on the flag's tensor, which torch.export cannot follow.
        del norm.standard_normal
        norm.standard_normal = True
    return norm
