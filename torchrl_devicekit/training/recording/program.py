"""Turns recorded steps into one flat Python function."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchrl_devicekit.compat import tracing
from torchrl_devicekit.training.recording.recorder import Recorder, Slot, Step, is_random, list_slots

Function = Callable[..., list[Tensor]]


class Program:
    """The steps that each replay must run. The others are run once, here, or dropped if nothing needs them."""

    def __init__(self, recorder: Recorder, outputs: list[Slot]) -> None:
        self._inputs = recorder.inputs
        self._values = {slot.name: tensor.detach() for slot, tensor in (recorder.held | recorder.literals).items()}
        changing = {slot.base for slot in list_slots(outputs, [step.written for step in recorder.steps])}
        constants, views = set(recorder.literals), set(recorder.held)
        once, each_time = [], []
        for step in recorder.steps:
            given, made = set(list_slots(step.args, step.kwargs)), list_slots(step.result)
            is_pure = bool(made) and not step.written and not is_random(step.op)
            if is_pure and given <= constants and changing.isdisjoint(slot.base for slot in made):
                constants.update(made)
                once.append(step)
            elif is_pure and given <= views and all(slot.base in recorder.held for slot in made):
                views.update(made)  # A view of a weight follows it.
                once.append(step)
            else:
                each_time.append(step)
        self.checks = [check for check in recorder.checks if check not in constants]
        self._outputs = [*self.checks, *outputs]
        self.steps = _drop_unused(each_time, self._outputs)
        needed = [slot for slot in list_slots(self.steps, self._outputs) if slot in constants or slot in views]
        tensors = _build([], _drop_unused(once, needed), needed, self._values, tracing.get_kernel)()
        self._values = {slot.name: tensor for slot, tensor in zip(needed, tensors, strict=True)}
        #: The slots whose memory may differ between two replays.
        self.variables = [slot for slot in list_slots(self.steps, self._outputs) if slot not in constants]

    def build(self, get_kernel: Callable[[Any], Callable[..., Any]] = tracing.get_kernel) -> Function:
        """Return a function from the inputs to the outputs. If there are checks, one more says whether all hold."""
        function, count = _build(self._inputs, self.steps, self._outputs, self._values, get_kernel), len(self.checks)

        def run_and_check(*inputs: Tensor) -> list[Tensor]:
            values = function(*inputs)
            return [*values[count:], torch.stack([v.reshape(()).to(values[0].device) for v in values[:count]]).all()]

        return run_and_check if count else function


def _drop_unused(steps: list[Step], outputs: list[Slot]) -> list[Step]:
    """An operator without results is an assertion, and a draw moves the generator, so both stay."""
    needed, kept = set(outputs), []
    for step in reversed(steps):
        made = list_slots(step.result)
        if step.written or not made or is_random(step.op) or not needed.isdisjoint(made):
            needed.update(list_slots(step.args, step.kwargs))
            kept.append(step)
    return kept[::-1]


def _build(
    inputs: list[Slot], steps: list[Step], outputs: list[Slot], values: dict[str, Any], get_kernel: Callable[..., Any]
) -> Function:
    names = dict(values)

    def write(value: Any) -> str:
        if isinstance(value, (list, tuple)):
            return f"[{', '.join(map(write, value))}]"
        if isinstance(value, Slot):
            return value.name
        names[name := f"c{len(names)}"] = value
        return name

    lines, alive = [f"return {write(outputs)}"], set(outputs)
    for step in reversed(steps):
        last_used = {slot for slot in list_slots(step) if slot not in alive and slot.name not in values}
        alive |= last_used
        lines += [f"del {slot}" for slot in last_used]  # A plain call frees each tensor as early.
        arguments = [*map(write, step.args), *(f"{name}={write(value)}" for name, value in step.kwargs.items())]
        target = repr(
            tracing.tree_map_only(object, lambda leaf: leaf if isinstance(leaf, Slot) else _UNUSED, step.result)
        )
        lines.append(f"{target} = {write(get_kernel(step.op))}({', '.join(arguments)})")
    exec("\n    ".join([f"def replay({', '.join(map(repr, inputs))}):", *reversed(lines)]), names)
    return names.pop("replay")


_UNUSED = Slot("_", torch.device("cpu"), None)
