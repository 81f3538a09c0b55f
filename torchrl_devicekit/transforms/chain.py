"""A transform's place in its env: what comes before it, what follows, and where their state lives."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator
from typing import Any, Generic, TypeVar

import torch
from tensordict import TensorDictBase
from torch import nn
from torchrl.data import Composite, TensorSpec
from torchrl.envs import Compose, DeviceCastTransform, EnvBase, Transform, VecNormV2

from torchrl_devicekit.compat import torchrl_compat
from torchrl_devicekit.core.dtypes import DOWNCAST, convert_tensor
from torchrl_devicekit.core.flat import Flat
from torchrl_devicekit.core.keys import Key
from torchrl_devicekit.core.transfer import move_tensordict
from torchrl_devicekit.errors import DeviceKitError

T = TypeVar("T")

#: The attributes in which our transforms cache what they have worked out from their env. A copy or a pickle of a
#: transform leaves them out, and the transform fills them again when it needs them.
CACHE_ATTRIBUTES = ("_derived",)


class PlannedTransform(Transform, Generic[T]):
    """A transform that works out a plan from the specs before it, such as which keys to convert, and caches it."""

    def get_plan(self) -> T | None:
        """Return what the transform does in its env, or ``None`` outside an env."""
        parent = self.parent
        if parent is None:
            return None
        # TorchRL builds a new parent after any change to the env, so the plan is good for as long as the parent is.
        cached = self.__dict__.get("_derived")
        if cached is None or cached[0] is not parent:
            cached = self.__dict__["_derived"] = parent, self._make_plan(parent)
        return cached[1]

    def get_memory(self) -> dict[str, Flat]:
        """Return the live dicts, by name, in which the transform remembers its env's running episodes."""
        return {}

    def _make_plan(self, parent: EnvBase) -> T:
        raise NotImplementedError

    def __getstate__(self) -> dict[str, object]:
        state, holder = _drop_caches(super().__getstate__()), torchrl_compat.get_holder(self)
        if isinstance(holder, Compose) and isinstance(holder.transforms, TransformList):
            state[torchrl_compat.HOLDER] = None
        return state

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(_drop_caches(state))  # Earlier releases pickled the caches too.


class TransformList(nn.ModuleList):
    """The list in a Compose, which links our transforms to that Compose again when it is unpickled or deep-copied.

    So they can leave that link out of their own state. With it, pickling one transform would pickle its whole env.
    """

    def __getstate__(self) -> dict[str, object]:
        holders = [torchrl_compat.get_holder(part) if isinstance(part, PlannedTransform) else None for part in self]
        return {**vars(self), "holders": holders}

    def __setstate__(self, state: dict[str, Any]) -> None:
        holders = state.pop("holders", ())
        super().__setstate__(state)
        for part, holder in zip(self, holders, strict=False):
            if holder is not None:
                vars(part)[torchrl_compat.HOLDER] = weakref.ref(holder)


def _drop_caches(state: dict[str, object]) -> dict[str, object]:
    """Both our plan and TorchRL's cached ``parent`` refer to the base env, and would keep it alive."""
    return {name: value for name, value in state.items() if name not in CACHE_ATTRIBUTES} | {"_parent": None}


def iter_transforms(transform: Transform, by_hooks: bool = False) -> Iterator[Transform]:
    """The transforms in ``transform`` in the order that data meets them, however the Composes nest.

    With ``by_hooks``, a Compose that has hooks of its own stays in one piece, unless there is a device cast in it.
    """
    whole = by_hooks and isinstance(transform, Compose) and torchrl_compat.composes_its_own_way(transform)
    if not isinstance(transform, Compose) or (whole and not any(map(is_env_cast, iter_transforms(transform)))):
        yield transform
    else:
        for part in transform:
            yield from iter_transforms(part, by_hooks)


def is_env_cast(transform: object) -> bool:
    """Whether a transform moves the whole env to another device."""
    return isinstance(transform, DeviceCastTransform) and not (transform.in_keys or transform.in_keys_inv)


def find_root(transform: Transform) -> Transform:
    """The outermost Compose around ``transform``, or else itself."""
    while isinstance(holder := torchrl_compat.get_holder(transform), Transform):
        transform = holder
    return transform


def find_neighbors(transform: Transform) -> tuple[EnvBase | None, list[Transform], list[Transform]]:
    """The env that holds ``transform``, if any, and the transforms before and after it."""
    root = find_root(transform)
    chain = list(iter_transforms(root))
    index = next((index for index, other in enumerate(chain) if other is transform), len(chain))
    return torchrl_compat.get_holder(root), chain[:index], chain[index + 1 :]


def flatten_specs(*composites: Composite | None) -> dict[Key, TensorSpec]:
    """The leaves of several composite specs, by key."""
    present = [composite for composite in composites if composite is not None]
    return {key: spec for composite in present for key, spec in composite.items(True, True) if spec is not None}


def find_read_only_keys(env: EnvBase, base: EnvBase) -> set[Key]:
    """Return the outputs that a step never reads back: observations and flags, but not counters or state."""
    outputs = flatten_specs(base.full_observation_spec, base.full_done_spec)
    return outputs.keys() - flatten_specs(env.full_state_spec).keys()


def require_keys(transform: Transform, argument: str, keys: Iterable[Key], known: Iterable[Key]) -> None:
    """Raise if one of ``keys`` is not ``known``: stock transforms ignore a mistyped key."""
    known = list(known)
    for key in keys:
        if key not in known:
            raise DeviceKitError(
                f"{type(transform).__name__} has {key!r} in {argument}, but the specs before it have only {known}. "
                "Correct the key, or move the transform after the one that adds it.",
                code="bad-key",
                key=key,
            )


def move_state(transform: Transform, device: torch.device, to_float32: bool) -> Transform:
    """Move a transform's state to ``device``; with ``to_float32``, its float64 buffers and parameters as float32."""
    for module in transform.modules():
        if to_float32:
            _downcast_state(module)
        if isinstance(module, VecNormV2):
            _move_statistics(module, device, to_float32)
    return transform.to(device)


def _move_statistics(transform: VecNormV2, device: torch.device, to_float32: bool) -> None:
    """Move the statistics, which ``VecNormV2.to`` does not. Those in shared memory stay, for the other processes."""
    for name, value in list(vars(transform).items()):
        if isinstance(value, TensorDictBase) and not any(t.is_cpu and t.is_shared() for t in value.values(True, True)):
            kept = value.named_apply(downcast, nested_keys=True) if to_float32 else value
            setattr(transform, name, move_tensordict(kept, device))


def downcast(key: Key, value: torch.Tensor) -> torch.Tensor:
    """``value`` in a dtype that every device holds."""
    return convert_tensor(value, DOWNCAST.get(value.dtype, value.dtype), key)


def _downcast_state(module: nn.Module) -> None:
    state = [*module.named_buffers(recurse=False), *module.named_parameters(recurse=False)]
    for name, tensor in state:
        if tensor.dtype == torch.float64 and not nn.parameter.is_lazy(tensor):
            single = convert_tensor(tensor.detach(), torch.float32, f"{type(module).__name__}.{name}")
            if isinstance(tensor, nn.Parameter):
                tensor.data = single
            else:
                setattr(module, name, single)
