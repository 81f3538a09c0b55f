"""The steps that a record consists of."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")
Function = Callable[..., list[Tensor]]


class Slot:
    """A tensor's place in a record. ``base`` is the slot whose memory it views, or itself."""

    def __init__(self, name: str, tensor: Tensor, base: Slot | None = None) -> None:
        self.name, self.device, self.dtype, self.base = name, tensor.device, tensor.dtype, base or self

    def __repr__(self) -> str:
        return self.name


class Step(NamedTuple):
    """One call of an operator, with slots for its tensors."""

    op: Any
    args: list[Any]
    kwargs: dict[str, Any]
    result: Any
    #: The slots that it changes in place, and what a random operator gave when it was recorded.
    written: list[Slot]
    draw: Any = None


def find(kind: type[T], value: object) -> list[T]:
    """Return the objects of a kind in nested lists, tuples and dicts. torch's pytree takes many times as long."""
    if isinstance(value, (list, tuple, dict)):
        return [found for item in (value.values() if isinstance(value, dict) else value) for found in find(kind, item)]
    return [value] if isinstance(value, kind) else []


def replace(kind: type[T], function: Callable[[T], object], value: object) -> Any:
    """Return nested lists and dicts in which ``function`` has replaced the objects of a kind."""
    if isinstance(value, dict):
        return {key: replace(kind, function, item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [replace(kind, function, item) for item in value]
    return function(value) if isinstance(value, kind) else value


def is_random(op: Any) -> bool:
    """Return whether an operator may draw random numbers."""
    return torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())
