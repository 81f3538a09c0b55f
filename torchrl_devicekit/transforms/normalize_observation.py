"""``NormalizeObservation``: observations with mean 0 and variance 1."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
from tensordict import TensorDictBase
from torch.utils.weak import WeakIdKeyDictionary
from torchrl.data import Composite
from torchrl.envs import ClipTransform, Compose, EnvBase, ObservationNorm, Transform, UnaryTransform

from torchrl_devicekit.compat import call_stack, torch_compat
from torchrl_devicekit.core.arrays import FLOAT32, Array
from torchrl_devicekit.core.flat import Entries, Value, as_array, as_tensor, list_nodes_with, set_entry
from torchrl_devicekit.core.keys import Key, KeyPath, as_key, as_path
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.transforms.chain import find_neighbors, flatten_specs, require_keys
from torchrl_devicekit.transforms.moments import Moments, clip_values
from torchrl_devicekit.transforms.normalizer import Normalizer, TargetKeys, expand_mask, format_key, intersect_masks
from torchrl_devicekit.transforms.observation_keys import (
    find_padding_masks,
    list_first_release_keys,
    list_observation_keys,
)
from torchrl_devicekit.transforms.rescaling import is_tracked, rescale_tensor, zero_padding

#: The tensors that a normaliser wrote into stored data, each with its ``moments`` and the tensor's version. With them,
#: ``data["next"]`` is normalised once even if the caller passes both it and ``data``, in either order.
_WRITTEN_AS_NEXT, _WRITTEN_AT_ROOT = WeakIdKeyDictionary(), WeakIdKeyDictionary()
#: The normalisers that chose their keys in an env, and choose again when a loaded state changes them.
_CHOOSERS: WeakSet[NormalizeObservation] = WeakSet()
#: In standard deviations: how far rounding the exported statistics to float32 may move a result.
_EXPORT_TOLERANCE = 1e-5
_MASK_DEPTH = ".mask_depth"


class NormalizeObservation(Normalizer):
    """Standardises observations by their running mean and variance. The result is float32.

    The statistics are float64, on the host, and one set serves a whole batch of envs. ``eval()`` freezes them and
    ``train()`` resumes. Clones share them, they are saved with the env, and they are merged over workers. A NaN passes
    through and is not counted, nor is an absent agent's padding. The padding of ``PadSequences`` stays zero. On stored
    data, ``("next", key)`` is standardised by the statistics of ``key``. Gradients pass through.

    An infinity is not counted either, and passes unless it is clipped. Frozen statistics that have seen nothing give a
    warning. Masks and info are known by their names, so give ``in_keys`` if an earlier transform renames them. Release
    0.1 took Box masks and a stock env's info for observations, and a state that it saved brings those keys back, since
    its policy was trained on them. In the saved entries, ``mean`` is an offset from ``origin``, the first value seen,
    and ``m2`` is the sum of the squared deviations of ``count`` samples.

    Outside an env:

    - It counts ``key`` unless it is frozen, and never ``("next", key)``. That key has statistics of its own only if the
      ``in_keys`` of this normaliser, or of another in the same ``Compose``, name it.
    - A module that holds it and calls it, in any method, is a network, where ``"next"`` is left alone. So is a
      ``TensorDictSequential``. For stored data, call it from outside, or chain it with TorchRL's ``Compose``.
    - If you also pass ``data["next"]`` by itself, it is still normalised once. That does not hold for a copy of it.
    - As a replay buffer's transform it works in place, and ``buffer[:]`` may hand it the storage itself. Use
      ``sample``, or index with a tensor. To count the samples, call ``train()`` after you have built the buffer.
    - On MPS, a frozen normaliser's result is within a few float32 roundings of the host's. On any device, a result that
      overflows float32 is infinite, and not an error.

    Args:
        in_keys: The entries to standardise. The default is the env's numeric observations. That leaves out info,
            masks, state, counters, flags and categories, and byte images if there is anything else.
        out_keys: The keys to write the results to. The default is ``in_keys``.
        clip: The largest magnitude of a result, or ``None`` to clip nothing.

    Example:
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
        #: The keys that ``PadSequences`` has padded, each with the key of its mask. Clones share it.
        self.padding: dict[Key, Key] = {}

    def process_step(
        self, outputs: Entries, targets: Iterable[TargetKeys], batch_dims: int, envs: Array | None
    ) -> None:
        for in_key, out_key, presence in targets:
            value, mask_key = outputs[in_key], self.padding.get(in_key)
            mask = envs if presence is None else intersect_masks(envs, as_array(outputs[presence]))
            filled = None if mask_key is None else as_array(outputs[mask_key]) != 0
            result: Value = self._count_and_standardize(in_key, as_array(value), batch_dims, mask, filled)
            if type(value) is not np.ndarray and is_tracked(value):
                result = self._standardize_tensor(in_key, value, as_tensor(filled))
            set_entry(outputs, out_key, result, like=value)

    def _count_and_standardize(
        self, key: Key, values: Array, batch_dims: int, mask: Array | None, filled: Array | None
    ) -> Array:
        """Count ``values``, unless the statistics are frozen, and return them standardised.

        Args:
            key: Their key.
            values: The samples.
            batch_dims: The number of batch dimensions.
            mask: Marks what to count. It covers the first dimensions of ``values``, at least those of the batch.
            filled: For a padded sequence, marks the slots that are not padding. Each of those is one sample.
        """
        if filled is not None:
            batch_dims, mask, filled = filled.ndim, intersect_masks(mask, filled), expand_mask(filled, values.ndim)
        moments = self._get_moments(key, values.shape[batch_dims:])
        if not self.training:
            self._warn_if_empty(key)
        elif mask is None or mask.all():
            if batch_dims <= 1:
                result = moments.observe(values, key)
            else:
                result = moments.observe(values.reshape(-1, *moments.mean.shape), key).reshape(values.shape)
            return result if self.clip is None else clip_values(result, self.clip)
        elif mask.any():
            counted = np.broadcast_to(expand_mask(mask, values.ndim), values.shape)
            moments.add(values.reshape(-1, *moments.mean.shape), key, counted.reshape(-1, *moments.mean.shape))
        return moments.standardize(values, key, self.clip, filled)

    def _standardize_tensor(self, key: Key, value: torch.Tensor, filled: torch.Tensor | None) -> torch.Tensor:
        moments = self.moments[key]
        terms = np.array([moments.origin, moments.mean, moments.scale])
        return rescale_tensor(value, terms, self.clip, filled, moments, key)

    def _standardize_stored(self, tensordict: TensorDictBase, key: Key, out_key: Key, place: KeyPath) -> None:
        """Standardise the entry ``key`` under ``place`` without counting it. If frozen, do so on its own device."""
        source, mask_key = as_key((*place, *as_path(key))), self.padding.get(key)
        value, filled = tensordict[source], None if mask_key is None else tensordict[(*place, *as_path(mask_key))]
        moments = self._get_moments(key, tuple(value.shape[tensordict.ndim if filled is None else filled.ndim :]))
        result: Value
        if is_tracked(value) or not (self.training or value.is_cpu):
            result = self._standardize_tensor(key, value, filled)
        else:
            slots = None if filled is None else expand_mask(as_array(filled) != 0, value.ndim)
            result = moments.standardize(as_array(value), source, self.clip, slots)
        set_entry(tensordict, (*place, *as_path(out_key)), result, like=value)

    def to_observation_norm(self) -> Compose:
        """Return stock transforms that do what this one would do if it were frozen now, for ``torch.export``.

        Their statistics are float32, unless that is too coarse for the data, as it is for timestamps.
        """
        parts: list[Transform] = []
        targets = self.targets
        for in_key, out_key in targets.items():
            parts.append(_make_observation_norm(self._require_moments(in_key), in_key, out_key))
            self._warn_if_empty(in_key)
            if self.clip is not None:
                parts.append(ClipTransform([out_key], low=-self.clip, high=self.clip))
            # DTypeCastTransform would have to be told the dtype that it will meet.
            parts.append(UnaryTransform([out_key], [out_key], fn=torch.Tensor.float))
            if in_key in self.padding:
                parts.append(_ZeroPadding([out_key, self.padding[in_key]], [out_key]))
        frozen = Compose(*parts)
        masks = dict.fromkeys(self.padding[key] for key in targets if key in self.padding)
        frozen.in_keys, frozen.out_keys = [*targets, *masks], list(targets.values())  # TensorDictSequential's.
        return frozen

    def transform_observation_spec(self, observation_spec: Composite) -> Composite:
        """Make the standardised entries float32, bounded by ``clip`` alone."""
        return self._set_result_specs(observation_spec, self.clip)

    def _call(self, next_tensordict: TensorDictBase) -> TensorDictBase:
        targets = self._find_targets_in(next_tensordict)
        if self.training:
            self.process_step(next_tensordict, targets, next_tensordict.ndim, None)
        else:
            for key, out_key, _ in targets:
                self._standardize_stored(next_tensordict, key, out_key, ())
                self._warn_if_empty(key)
        return next_tensordict

    def _find_targets_in(self, tensordict: TensorDictBase) -> Iterator[TargetKeys]:
        found = super()._find_targets_in(tensordict)
        return (target for target in found if not self._was_written(tensordict, target[0], _WRITTEN_AS_NEXT))

    def _normalize_data(self, tensordict: TensorDictBase) -> TensorDictBase:
        self._call(tensordict)
        targets = self.targets
        for out_key in targets.values():
            self._note_written(tensordict, out_key, _WRITTEN_AT_ROOT)
        if "next" not in tensordict.keys() or call_stack.is_called_by_its_network(self):  # noqa: SIM118
            return tensordict
        _, before, after = find_neighbors(self)
        peers = [peer.targets for peer in (*before, self, *after) if isinstance(peer, NormalizeObservation)]
        named = {key for pairs in peers for key in (*pairs, *pairs.values())}
        for key, out_key in targets.items():
            source, destination = ("next", *as_path(key)), ("next", *as_path(out_key))
            value = tensordict.get(source, None)
            is_skipped = not named.isdisjoint((source, destination)) or value is None
            if not is_skipped and not self._was_written(tensordict, source, _WRITTEN_AT_ROOT):
                self._standardize_stored(tensordict, key, out_key, ("next",))
                self._note_written(tensordict, destination, _WRITTEN_AS_NEXT)
        return tensordict

    def _note_written(self, tensordict: TensorDictBase, key: Key, written: WeakIdKeyDictionary) -> None:
        for tensor in _find_tensors(tensordict, key):
            written[tensor] = self.moments, torch_compat.get_version(tensor)

    def _was_written(self, tensordict: TensorDictBase, key: Key, written: WeakIdKeyDictionary) -> bool:
        """Whether ``key`` still holds what it wrote there: a collector may have filled the same tensor anew."""
        notes = [(tensor, *written.get(tensor, (None, None))) for tensor in _find_tensors(tensordict, key)]
        return all(
            moments is self.moments and version == torch_compat.get_version(tensor)
            for tensor, moments, version in notes
        )

    def _make_plan(self, parent: EnvBase) -> dict[Key, Key]:
        specs, state = flatten_specs(parent.full_observation_spec), flatten_specs(parent.full_state_spec)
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
            earlier = list_first_release_keys(parent)
            loaded = earlier and self.moments.keys() >= set(earlier)
            targets = {key: key for key in (earlier if loaded else list_observation_keys(parent))}
        if not targets:
            warnings.warn(f"NormalizeObservation finds no numeric observation among {list(specs)}.", stacklevel=1)
        self.padding.update(find_padding_masks(parent))
        for key in targets:
            self.moments.setdefault(key, self._make_moments(parent, key))
        return targets

    def _make_moments(self, parent: EnvBase, key: Key) -> Moments:
        specs = parent.full_observation_spec
        sample_dims = specs[self.padding[key]].ndim if key in self.padding else parent.ndim
        return Moments(tuple(specs[key].shape[sample_dims:]))

    def _save_to_state_dict(self, destination: dict[str, torch.Tensor], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        # For a normaliser that loads them with no env to ask. The mask stands at that depth of the key.
        for key in filter(self.padding.__contains__, self.targets):
            depth = len(as_path(self.padding[key])) - 1
            destination[f"{prefix}{format_key(key)}{_MASK_DEPTH}"] = torch.tensor(depth, device="cpu")

    def _load_from_state_dict(self, state_dict: dict[str, torch.Tensor], prefix: str, *args: Any) -> None:
        for entry in [entry for entry in state_dict if entry.startswith(prefix) and entry.endswith(_MASK_DEPTH)]:
            path, depth = entry[len(prefix) : -len(_MASK_DEPTH)].split("."), int(state_dict.pop(entry))
            if self.parent is None:
                self.padding[as_key(tuple(path))] = as_key((*path[:depth], "mask"))
        super()._load_from_state_dict(state_dict, prefix, *args)

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__({"padding": {}, **state})  # Earlier releases had no such attribute.

    def _choose_keys_to_load(self, names: Collection[str]) -> list[Key]:
        """A policy needs its inputs as it was trained on them, so a state of the first release brings back its keys."""
        keys = super()._choose_keys_to_load(names)
        if self.parent is not None and not self.in_keys and set(names) != set(map(format_key, keys)):
            for choice in (list_observation_keys(self.parent), list_first_release_keys(self.parent)):
                if set(names) == set(map(format_key, choice)):
                    self.moments.clear()
                    self.moments.update({key: self._make_moments(self.parent, key) for key in choice})
                    for clone in list(_CHOOSERS):
                        if clone.moments is self.moments and (env := find_neighbors(clone)[0]) is not None:
                            env.empty_cache()
                    return choice
        return keys


class _ZeroPadding(Transform):
    """Sets the padding of its first key back to zero, by the mask under its second."""

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        return tensordict.set(self.out_keys[0], zero_padding(*map(tensordict.get, self.in_keys)))

    _call = forward

    def _reset(self, tensordict: TensorDictBase | None, tensordict_reset: TensorDictBase) -> TensorDictBase:
        return self.forward(tensordict_reset)


def _find_tensors(tensordict: TensorDictBase, key: Key) -> list[torch.Tensor]:
    """The tensors that hold ``key``: a lazy stack's ``get`` makes a new one each time."""
    return [node.get(as_path(key)[-1]) for node in list_nodes_with(tensordict, key)]


def _make_observation_norm(moments: Moments, in_key: Key, out_key: Key) -> ObservationNorm:
    """The stock transform, in float32 where that changes no result."""
    loc, scale = moments.center, moments.scale
    with np.errstate(over="ignore"):
        single_loc, single_scale = loc.astype(FLOAT32), scale.astype(FLOAT32)
    if (np.abs(single_loc - loc) + np.abs(single_scale - scale) <= _EXPORT_TOLERANCE * scale).all():
        loc, scale = single_loc, single_scale
    return ObservationNorm(torch.from_numpy(loc), torch.from_numpy(scale), [in_key], [out_key], standard_normal=True)
