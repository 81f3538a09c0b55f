"""``NormalizeObservation``: observations with mean 0 and variance 1."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.data import Composite, TensorSpec, Unbounded
from torchrl.envs import EnvBase, Transform

from torchrl_devicekit import upstream
from torchrl_devicekit.dtypes import Array, Key, marked_rows, to_array
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.flat import as_path
from torchrl_devicekit.specs.box import is_box
from torchrl_devicekit.transforms.chain import from_parent, leaf_specs, require_keys
from torchrl_devicekit.transforms.moments import FIELDS, Moments

FORMAT_VERSION = 1


class NormalizeObservation(Transform):
    """Standardises observations by running statistics, kept in float64 on the host; the result is float32.

    A batch of envs has one set of statistics, and clones share it. ``env.eval()`` freezes them and ``env.train()``
    resumes. A NaN passes through and is not counted. Without ``in_keys`` it takes the env's numeric observations:
    not info, state, counters, flags or categories, nor byte images if there is anything else.

    >>> from torchrl_devicekit import GymnasiumEnv
    >>> env = GymnasiumEnv("Pendulum-v1", seed=0).append_transform(NormalizeObservation())
    >>> env.reset()["observation"]
    tensor([0., 0., 0.])
    """

    def __init__(self, in_keys: Sequence[Key] | None = None, out_keys: Sequence[Key] | None = None) -> None:
        super().__init__(in_keys=in_keys, out_keys=in_keys if out_keys is None else out_keys)
        if len(self.in_keys) != len(self.out_keys):
            raise DeviceKitError(f"in_keys is {in_keys} and out_keys is {out_keys}, expected equal lengths.")
        self.moments: dict[Key, Moments] = {}

    @property
    def targets(self) -> dict[Key, Key]:
        """Each key that it reads, with the key that it writes."""
        found = from_parent(self, self._find_targets)
        if found is not None:
            return found
        return dict(zip(self.in_keys, self.out_keys, strict=True)) or {
            key: key for key in self.moments or ["observation"]
        }

    def train(self, mode: bool = True) -> NormalizeObservation:
        """Gather statistics, or freeze them. TorchRL's own ``eval()`` of each transform it attaches is passed over."""
        if (mode or not upstream.is_being_attached()) and mode != self.training:
            super().train(mode)
            if self.container is not None:
                self.container.transform.empty_cache()  # Later transforms step through clones of this one.
        return self

    def normalise(self, key: Key, values: Array, batch_dims: int, mask: Array | None = None) -> Array:
        """Standardise ``values``, after counting those that ``mask`` marks, or all, unless it is frozen."""
        moments = self.moments.get(key)
        if moments is None:
            moments = self.moments[key] = Moments(values.shape[batch_dims:])
        if values.shape[batch_dims:] != moments.mean.shape:
            raise DeviceKitError(
                f"{key!r} has shape {values.shape[batch_dims:]}, but its statistics have shape {moments.mean.shape}. "
                "Use a new NormalizeObservation for each kind of env."
            )
        if not self.training or (mask is not None and not mask.any()):
            return moments.standardise(values, key)
        if mask is None and batch_dims <= 1:
            return moments.observe(values, key)
        rows = values.reshape(-1, *moments.mean.shape)
        if mask is None:
            return moments.observe(rows, key).reshape(values.shape)
        counted = moments.observe(rows[mask], key)
        result = moments.standardise(rows, key)
        result[mask] = counted
        return result.reshape(values.shape)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Standardise the entries of ``tensordict`` in place."""
        return self._normalise_all(tensordict, None)

    def _call(self, next_tensordict: TensorDictBase) -> TensorDictBase:
        return self._normalise_all(next_tensordict, None)

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        return self._normalise_all(next_tensordict, tensordict.get("_step", None))

    def _reset(self, tensordict: TensorDictBase | None, tensordict_reset: TensorDictBase) -> TensorDictBase:
        key = "_reset" if self.parent is None else self.parent.reset_keys[0]
        return self._normalise_all(tensordict_reset, None if tensordict is None else tensordict.get(key, None))

    def transform_observation_spec(self, observation_spec: Composite) -> Composite:
        """Make the standardised entries unbounded float32."""
        for in_key, out_key in self.targets.items():
            spec = observation_spec[in_key]
            observation_spec[out_key] = Unbounded(spec.shape, device=spec.device, dtype=torch.float32)
        return observation_spec

    def transform_output_spec(self, output_spec: Composite) -> Composite:
        """See :meth:`transform_observation_spec`."""
        output_spec = output_spec.clone()
        output_spec["full_observation_spec"] = self.transform_observation_spec(output_spec["full_observation_spec"])
        return output_spec

    def __repr__(self) -> str:
        options = [f"in_keys={self.in_keys}"] * bool(self.in_keys) + ["frozen"] * (not self.training)
        return f"NormalizeObservation({', '.join(options)})"

    def _normalise_all(self, tensordict: TensorDictBase, mask: torch.Tensor | None) -> TensorDictBase:
        # The rows that a partial reset or step leaves alone have been counted already.
        rows = None if mask is None else marked_rows(mask, tensordict.batch_size.numel())
        rows = None if rows is None or rows.all() else rows
        for in_key, out_key in self.targets.items():
            value = tensordict.get(in_key, None)
            if value is not None:
                result = self.normalise(in_key, to_array(value), tensordict.ndim, rows)
                tensordict.set(out_key, torch.from_numpy(result).to(value.device))
            elif not self.missing_tolerance:
                require_keys(self, "in_keys", [in_key], tensordict.keys(True, True))
        return tensordict

    def _find_targets(self, parent: EnvBase) -> dict[Key, Key]:
        specs, state = leaf_specs(parent.full_observation_spec), leaf_specs(parent.full_state_spec)
        require_keys(self, "in_keys", self.in_keys, specs)
        targets = dict(zip(self.in_keys, self.out_keys, strict=True))
        for in_key, out_key in targets.items():
            if out_key in state or specs[in_key].dtype is None:
                raise DeviceKitError(
                    f"NormalizeObservation cannot overwrite {out_key!r}: expected numbers that the env does not read "
                    "back as its state. Leave it out of in_keys, or write to another key with out_keys."
                )
        if not targets:
            own = leaf_specs(parent.base_env.full_observation_spec)
            skipped = {*state, *vars(parent.base_env).get("info_keys", ())}
            keys = [key for key, spec in specs.items() if key not in skipped and _is_measurement(spec, key in own)]
            keys = [key for key in keys if not _is_image(specs[key], parent.ndim)] or keys
            targets = {key: key for key in keys}
        if not targets:
            warnings.warn(f"NormalizeObservation finds no numeric observation among {list(specs)}.", stacklevel=1)
        for key in targets:
            self.moments.setdefault(key, Moments(tuple(specs[key].shape[parent.ndim :])))
        return targets

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination[f"{prefix}format_version"] = torch.tensor(FORMAT_VERSION, device="cpu")
        for key in self.targets:
            if key in self.moments:
                for name, array in self.moments[key].fields().items():
                    destination[_entry(prefix, key, name)] = torch.from_numpy(array)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        version = f"{prefix}format_version"
        if version in state_dict:
            require_version(state_dict[version], FORMAT_VERSION, "NormalizeObservation")
        expected = [version]
        for key in self.targets:
            names = {name: _entry(prefix, key, name) for name in FIELDS}
            if key in self.moments or names["mean"] in state_dict:
                expected += names.values()
            if all(entry in state_dict for entry in names.values()):
                fields = {name: to_array(state_dict[entry]) for name, entry in names.items()}
                shape = self.moments[key].mean.shape if key in self.moments else fields["mean"].shape
                if all(array.shape == shape for array in fields.values()):
                    self.moments[key] = Moments.from_fields(fields)
                else:
                    error_msgs.append(f"The statistics of {key!r} have shape {fields['mean'].shape}, expected {shape}.")
        missing_keys.extend(entry for entry in expected if entry not in state_dict)
        unexpected_keys.extend(entry for entry in state_dict if entry.startswith(prefix) and entry not in expected)


def require_version(found: Any, newest: int, what: str) -> None:
    """Raise unless a saved state has a format version that this release reads."""
    number = found.item() if isinstance(found, torch.Tensor) and found.numel() == 1 else found
    if not isinstance(number, int) or not 1 <= number <= newest:
        raise DeviceKitError(
            f"The saved state of {what} has format version {number!r}, expected at most {newest}. "
            "Upgrade torchrl_devicekit to the release that saved it."
        )


def _entry(prefix: str, key: Key, name: str) -> str:
    return f"{prefix}{'.'.join(as_path(key))}.{name}"


def _is_measurement(spec: TensorSpec, from_env: bool) -> bool:
    # Integers that a transform added are counters.
    return is_box(spec) and (spec.dtype.is_floating_point or (from_env and spec.dtype != torch.bool))


def _is_image(spec: TensorSpec, batch_dims: int) -> bool:
    return spec.dtype == torch.uint8 and len(spec.shape) - batch_dims >= 3
