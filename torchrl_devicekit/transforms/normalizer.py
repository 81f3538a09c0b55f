"""``Normalizer``: what the transforms with running statistics have in common."""

from __future__ import annotations

import math
import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence
from numbers import Real
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch
from tensordict import TensorDictBase, unravel_key
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torchrl.data import Bounded, Composite, TensorSpec, Unbounded

from torchrl_devicekit.compat import call_stack
from torchrl_devicekit.core.arguments import require_count
from torchrl_devicekit.core.arrays import FLOAT32_MAX, Array, Shape
from torchrl_devicekit.core.dtypes import to_array, to_env_flags
from torchrl_devicekit.core.flat import Entries, as_tensor
from torchrl_devicekit.core.keys import Key, as_key, as_path
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.state.values.tensors import require_version
from torchrl_devicekit.transforms.chain import PlannedTransform, find_neighbors, require_keys
from torchrl_devicekit.transforms.moments import FIELDS, Moments
from torchrl_devicekit.transforms.observation_keys import find_presence_key

FORMAT_VERSION = 1

N = TypeVar("N", bound="Normalizer")
#: The key to read, the key to write, and the key of the mask that says which agents are present, if there is one.
TargetKeys = tuple[Key, Key, Key | None]
Targets = Iterable[TargetKeys]

_UNTRACEABLE = (
    "A normaliser keeps its statistics in NumPy, where a trace can neither follow nor update them. "
    "Export NormalizeObservation.to_observation_norm() in its place."
)


class Normalizer(PlannedTransform[dict[Key, Key]]):
    """Keeps float64 statistics of some keys on the host, one set for a batch of envs. Clones share them.

    ``eval()`` freezes them and ``train()`` resumes. They are saved with the env, and merged over workers.
    """

    #: The key that it takes when it has neither ``in_keys`` nor an env.
    default_key: ClassVar[str]
    #: New statistics start from this many samples with mean 0 and variance 1.
    prior: ClassVar[float] = 0.0
    #: The attributes that stepping changes, as opposed to its settings.
    running: ClassVar[tuple[str, ...]] = ("moments", "common")
    #: The default is for pickles of the first release, which had no such attribute.
    clip: float | None = None

    def __init__(self, in_keys: Sequence[Key] | None, out_keys: Sequence[Key] | None, clip: float | None) -> None:
        super().__init__(in_keys=in_keys, out_keys=in_keys if out_keys is None else out_keys)
        if len(self.in_keys) != len(self.out_keys):
            raise DeviceKitError(f"in_keys is {in_keys} and out_keys is {out_keys}, expected equal lengths.")
        if clip is not None and not (is_number(clip) and clip > 0):
            raise DeviceKitError(f"clip is {clip!r:.60}, expected a positive number, or None to clip nothing.")
        self.clip = None if clip is None or clip > FLOAT32_MAX else float(clip)
        self.moments: dict[Key, Moments] = {}
        #: The part of them that other ranks have too: what the last all-reduce or load gave.
        self.common: dict[Key, Moments] = {}

    @property
    def targets(self) -> dict[Key, Key]:
        """Each key that it reads, with the key that it writes."""
        found = self.get_plan()
        if found is not None:
            return found
        return self._named or {key: key for key in self.moments or [self.default_key]}

    def mean(self, key: Key | None = None) -> torch.Tensor:
        """Return the running mean, in float64 on the host.

        Args:
            key: One of the keys that the transform reads. It may be left out if there is only one.
        """
        return torch.from_numpy(self._require_moments(key).center)

    def std(self, key: Key | None = None) -> torch.Tensor:
        """Return the running standard deviation, in float64 on the host.

        Args:
            key: One of the keys that the transform reads. It may be left out if there is only one.
        """
        return torch.from_numpy(np.asarray(np.sqrt(self._require_moments(key).variance)))

    def init_stats(
        self,
        num_iter: int,
        reduce_dim: int | Sequence[int] = 0,
        cat_dim: int | None = None,
        key: Key | None = None,
        keep_dims: Sequence[int] | None = None,
    ) -> None:
        """Add a random rollout to the statistics, even if they are frozen. It takes ``ObservationNorm``'s arguments.

        Unlike ``ObservationNorm``, the transform goes on gathering afterwards, until you call ``eval()``.

        Args:
            num_iter: The least number of frames to take, over all the envs of a batch.
            reduce_dim: Batch and time dimensions of a rollout. The statistics are always over all of those.
            cat_dim: Has no effect.
            key: One of the keys that the transform reads. The statistics of the others are gathered too.
            keep_dims: Must be ``None``, since each element has statistics of its own.
        """
        require_count("num_iter", num_iter)
        if (env := self.parent) is None:
            raise DeviceKitError(
                f"{self!r} has no env to gather statistics in. Pass it to make_env, or call it on data."
            )
        if keep_dims or not set(np.ravel(reduce_dim)) <= set(range(env.ndim + 1)):
            raise DeviceKitError(
                f"init_stats got reduce_dim={reduce_dim} and keep_dims={keep_dims}, expected only batch and time "
                f"dimensions, from 0 to {env.ndim}: each element has statistics of its own. Leave both out, or use "
                "TorchRL's ObservationNorm."
            )
        if key is not None:
            require_keys(self, "key", [unravel_key(key)], self.targets)
        self.empty_cache()  # So that this env is no longer its parent, and may be changed.
        env.append_transform(self.clone().train())
        env.rollout(math.ceil(num_iter / env.batch_size.numel()), break_when_any_done=False)

    def train(self: N, mode: bool = True) -> N:
        """Gather statistics, or freeze them. The ``eval()`` that TorchRL calls on attaching a transform is ignored."""
        if (mode or not call_stack.is_being_attached()) and mode != self.training:
            super().train(mode)
            # Not self.container, which raises in a Compose that no env holds, as a replay buffer's.
            if (env := find_neighbors(self)[0]) is not None:
                env.transform.empty_cache()  # Later transforms step through clones of this one.
        return self

    # torch.compile runs this as it is, and a strict export stops with the reason.
    @torch.compiler.disable(reason=_UNTRACEABLE)
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Normalise data outside an env, in place: offline, in a replay buffer or in a network."""
        if torch.compiler.is_exporting() or torch.jit.is_tracing() or get_proxy_mode() is not None:
            raise DeviceKitError(_UNTRACEABLE)
        return self._normalize_data(tensordict)

    def __repr__(self) -> str:
        options = {f"in_keys={self.in_keys}": self.in_keys, f"clip={self.clip}": self.clip, "frozen": not self.training}
        return f"{type(self).__name__}({', '.join(option for option, is_set in options.items() if is_set)})"

    def process_step(self, outputs: Entries, targets: Targets, batch_dims: int, envs: Array | None) -> None:
        """Count and normalise a step's outputs, in place. The transform and its fast path both call this.

        Args:
            outputs: The step's outputs.
            targets: The entries to normalise.
            batch_dims: The number of the env's batch dimensions.
            envs: Marks the envs that stepped, or ``None`` for all. The others have been counted already.
        """
        raise NotImplementedError

    def process_reset(self, outputs: Entries, targets: Targets, batch_dims: int, envs: Array | None) -> None:
        """Take a reset's outputs, by default as those of a step. The transform and its fast path both call this.

        Args:
            outputs: The reset's outputs.
            targets: The entries to normalise.
            batch_dims: The number of the env's batch dimensions.
            envs: Marks the envs that were reset, or ``None`` for all.
        """
        self._warn_if_evaluated()
        self.process_step(outputs, targets, batch_dims, envs)

    def _normalize_data(self, tensordict: TensorDictBase) -> TensorDictBase:
        raise NotImplementedError

    @property
    def _named(self) -> dict[Key, Key]:
        return dict(zip(self.in_keys, self.out_keys, strict=True))

    def _get_moments(self, key: Key, shape: Shape) -> Moments:
        """The statistics of ``key``, whose samples have ``shape``; new ones if it has none."""
        moments = self.moments.get(key)
        if moments is None:
            moments = self.moments[key] = Moments(shape, self.prior)
        if shape != moments.mean.shape:
            raise DeviceKitError(
                f"{key!r} has shape {shape}, but its statistics have shape {moments.mean.shape}. "
                f"Use a new {type(self).__name__} for each kind of env.",
                code="bad-value",
                key=key,
            )
        return moments

    def _require_moments(self, key: Key | None) -> Moments:
        known = [name for name in self.targets if name in self.moments]
        if not known:
            raise DeviceKitError(f"{self!r} has no statistics yet. Run it in an env, or load a saved state, first.")
        key = known[0] if key is None and len(known) == 1 else key and unravel_key(key)
        if key not in known:
            raise DeviceKitError(f"Asked for the statistics of {key!r}, expected one of {known}.")
        return self.moments[key]

    def _warn_if_empty(self, key: Key) -> None:
        count = self.moments[key].count
        if type(count) is float and count < 1:
            warnings.warn(
                f"{type(self).__name__} uses statistics of {key!r} that have seen nothing, and so leaves it unscaled. "
                "Load the training env's state_dict(), or gather them with env.train() first.",
                stacklevel=1,
            )

    def _warn_if_evaluated(self) -> None:
        if self.training and call_stack.is_evaluating():
            warnings.warn(
                f"{type(self).__name__} gathers statistics during an evaluation, since TorchRL's Evaluator freezes "
                "only VecNorm. Give its env normalizer.clone().eval(), or load the training env's state_dict() into "
                "it and call env.eval().",
                stacklevel=1,
            )

    def _read(self, tensordict: TensorDictBase, key: Key) -> torch.Tensor | None:
        value = tensordict.get(key, None)
        if value is None and not self.missing_tolerance:
            require_keys(self, "in_keys", [key], tensordict.keys(True, True))
        if value is not None and not isinstance(value, torch.Tensor):
            raise DeviceKitError(
                f"{key!r} is a {type(value).__name__}, expected a tensor. Name each entry to normalise in in_keys, "
                "a nested one as a tuple."
            )
        return value

    def _find_targets_in(self, tensordict: TensorDictBase) -> Iterator[TargetKeys]:
        for in_key, out_key in self.targets.items():
            if self._read(tensordict, in_key) is not None:
                yield in_key, out_key, find_presence_key(tensordict, in_key)

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        stepped = find_marked_envs(tensordict, "_step", tensordict.batch_size)
        self.process_step(next_tensordict, self._find_targets_in(next_tensordict), next_tensordict.ndim, stepped)
        return next_tensordict

    def _reset(self, tensordict: TensorDictBase | None, tensordict_reset: TensorDictBase) -> TensorDictBase:
        key = "_reset" if self.parent is None else self.parent.reset_keys[0]
        marked = find_marked_envs(tensordict, key, tensordict_reset.batch_size)
        self.process_reset(tensordict_reset, self._find_reset_targets(tensordict_reset), tensordict_reset.ndim, marked)
        return tensordict_reset

    def _find_reset_targets(self, tensordict: TensorDictBase) -> Targets:
        return self._find_targets_in(tensordict)

    def _set_result_specs(self, specs: Composite, bound: float | None) -> Composite:
        """``specs``, with the entries that it writes as float32 within ``bound``."""
        for in_key, out_key in self.targets.items():
            like: TensorSpec = specs[in_key]
            options = {"shape": like.shape, "device": like.device, "dtype": torch.float32}
            specs[out_key] = Unbounded(**options) if bound is None else Bounded(-bound, bound, **options)
        return specs

    def _choose_keys_to_load(self, names: Collection[str]) -> list[Key]:
        """The keys to load from a state that has statistics under ``names``."""
        if self.parent is None and names and not self.in_keys and not self.moments:
            return [as_key(tuple(name.split("."))) for name in names]
        return list(self.targets)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination[f"{prefix}format_version"] = torch.tensor(FORMAT_VERSION, device="cpu")
        for key in self.targets:
            if key in self.moments:
                for field, array in self.moments[key].fields().items():
                    destination[f"{prefix}{format_key(key)}.{field}"] = torch.from_numpy(array)

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__({"common": {}, **state})  # Earlier releases had no such attribute.

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        *_, missing_keys, unexpected_keys, error_msgs = args
        version = f"{prefix}format_version"
        if version in state_dict:
            require_version(state_dict[version], FORMAT_VERSION, f"The saved state of {type(self).__name__}")
        own = [entry for entry in state_dict if entry.startswith(prefix)]
        names = [entry[len(prefix) :].removesuffix(".mean") for entry in own if entry.endswith(".mean")]
        expected = [version]
        for key in self._choose_keys_to_load(names):
            entries = {field: f"{prefix}{format_key(key)}.{field}" for field in FIELDS}
            if key in self.moments or entries["mean"] in state_dict:
                expected += entries.values()
            if all(entry in state_dict for entry in entries.values()):
                fields = {field: to_array(state_dict[entry]) for field, entry in entries.items()}
                shape = self.moments[key].mean.shape if key in self.moments else fields["mean"].shape
                if all(array.shape == shape for array in fields.values()):
                    loaded = Moments.from_fields(fields)
                    if key not in self.moments or not loaded.equals(self.moments[key]):
                        self.moments[key], self.common[key] = loaded, Moments.from_fields(fields)
                else:
                    error_msgs.append(f"The statistics of {key!r} have shape {fields['mean'].shape}, expected {shape}.")
        missing_keys.extend(entry for entry in expected if entry not in state_dict)
        unexpected_keys.extend(entry for entry in own if entry not in expected)


def find_marked_envs(inputs: Entries | None, key: Key, batch_size: torch.Size) -> Array | None:
    """Return which envs the ``"_reset"`` or ``"_step"`` mask under ``key`` marks, or ``None`` for all of them."""
    mask = None if inputs is None else inputs.get(key, None)
    if mask is None:
        return None
    marked = to_env_flags(as_tensor(mask), batch_size.numel())
    return None if marked.all() else marked.reshape(batch_size)


def expand_mask(mask: Array, dims: int) -> Array:
    """``mask``, ready to broadcast over an array of ``dims`` dimensions whose first ones are its own."""
    return mask.reshape(mask.shape + (1,) * (dims - mask.ndim))


def intersect_masks(first: Array | None, second: Array | None) -> Array | None:
    """What two masks over the first dimensions of one array both mark. ``None`` marks everything."""
    if first is None or second is None:
        return second if first is None else first
    dims = max(first.ndim, second.ndim)
    return np.asarray(expand_mask(first, dims) & expand_mask(second, dims))


def is_number(value: object) -> bool:
    """Whether an argument is a real number, and not a flag."""
    return isinstance(value, Real) and not isinstance(value, bool)


def format_key(key: Key) -> str:
    """How ``key`` is spelt in a saved state."""
    return ".".join(as_path(key))
