"""The steps of a record, and the flat Python function that runs them."""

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
    """One call of an operator, with slots for its tensors. ``written`` are those that it changes in place."""

    op: Any
    args: list[Any]
    kwargs: dict[str, Any]
    result: Any
    written: list[Slot]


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


def drop_unused(steps: list[Step], outputs: list[Slot]) -> list[Step]:
    """Return the steps that matter. An operator without results is an assertion, and a draw moves the generator."""
    needed, kept = set(outputs), []
    for step in reversed(steps):
        made = find(Slot, step.result)
        if step.written or not made or is_random(step.op) or not needed.isdisjoint(made):
            needed.update(find(Slot, step))
            kept.append(step)
    return kept[::-1]


def build_function(inputs: list[Slot], steps: list[Step], outputs: list[Slot], known: dict[Slot, Tensor]) -> Function:
    """Return a function with a line for each step, such as ``t7 = c3(t5, [c4])``."""
    names: dict[str, Any] = {slot.name: tensor for slot, tensor in known.items()}

    def name_constant(value: object) -> str:
        names[name := f"c{len(names)}"] = value
        return name

    def write(value: object, name_other: Callable[[object], str] = name_constant) -> str:
        if isinstance(value, list):
            return f"[{', '.join(write(item, name_other) for item in value)}]"
        return value.name if isinstance(value, Slot) else name_other(value)

    lines, needed_later = [f"return {write(outputs)}"], {*outputs, *known}
    for step in reversed(steps):
        lines += [f"del {slot}" for slot in set(find(Slot, step)) - needed_later]  # As early as a plain call does.
        needed_later.update(find(Slot, step))
        arguments = [*map(write, step.args), *(f"{name}={write(value)}" for name, value in step.kwargs.items())]
        lines.append(f"{write(step.result, lambda _: '_')} = {write(step.op)}({', '.join(arguments)})")
    exec("\n    ".join([f"def replay({', '.join(map(repr, inputs))}):", *reversed(lines)]), names)
    return names.pop("replay")
