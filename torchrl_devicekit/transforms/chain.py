"""A transform's place in its env: what comes before it, what follows, and where their state lives."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import nn
from torchrl.data import Composite, TensorSpec
from torchrl.envs import Compose, EnvBase, Transform

from torchrl_devicekit import upstream
from torchrl_devicekit.dtypes import Key, convert_tensor
from torchrl_devicekit.errors import DeviceKitError

T = TypeVar("T")


def unnested(transform: Transform) -> Iterator[Transform]:
    """The transforms in ``transform`` in the order that data meets them, however the Composes nest."""
    if isinstance(transform, Compose):
        for part in transform:
            yield from unnested(part)
    else:
        yield transform


def neighbours(transform: Transform) -> tuple[EnvBase | None, list[Transform], list[Transform]]:
    """The env that holds ``transform``, if any, and the transforms before and after it."""
    root = transform
    while isinstance(holder := upstream.holder(root), Transform):
        root = holder
    chain = list(unnested(root))
    index = next((index for index, other in enumerate(chain) if other is transform), len(chain))
    return holder, chain[:index], chain[index + 1 :]


def from_parent(transform: Transform, derive: Callable[[EnvBase], T]) -> T | None:
    """``derive(parent)``, kept for just as long as TorchRL keeps that parent, which any change to the env drops."""
    parent = transform.parent
    if parent is None:
        return None
    known = transform.__dict__.get("_derived")
    if known is None or known[0] is not parent:
        known = transform.__dict__["_derived"] = parent, derive(parent)
    return known[1]


def leaf_specs(*composites: Composite | None) -> dict[Key, TensorSpec]:
    """The leaves of several composite specs, by key."""
    present = [composite for composite in composites if composite is not None]
    return {key: spec for composite in present for key, spec in composite.items(True, True) if spec is not None}


def require_keys(transform: Transform, argument: str, keys: Iterable[Key], known: Iterable[Key]) -> None:
    """Raise if one of ``keys`` is not ``known``: stock transforms ignore a mistyped key."""
    known = list(known)
    for key in keys:
        if key not in known:
            raise DeviceKitError(
                f"{type(transform).__name__} has {key!r} in {argument}, but the specs before it have only {known}. "
                "Correct the key, or move the transform after the one that adds it."
            )


def place(transform: Transform, device: torch.device, narrow: bool) -> Transform:
    """Move a transform's state to ``device``; with ``narrow``, its float64 buffers and parameters as float32."""
    if narrow:
        for module in transform.modules():
            _narrow(module)
    return transform.to(device)


def _narrow(module: nn.Module) -> None:
    state: Iterable[tuple[str, Any]] = [*module.named_buffers(recurse=False), *module.named_parameters(recurse=False)]
    for name, tensor in state:
        if tensor.dtype == torch.float64 and not nn.parameter.is_lazy(tensor):
            narrowed = convert_tensor(tensor.detach(), torch.float32, f"{type(module).__name__}.{name}")
            if isinstance(tensor, nn.Parameter):
                tensor.data = narrowed
            else:
                setattr(module, name, narrowed)
