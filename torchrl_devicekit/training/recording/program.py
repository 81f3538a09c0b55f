"""Reduces what a recorder noted to the steps that each replay must run."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torchrl_devicekit.compat import tracing
from torchrl_devicekit.training.recording.recorder import Recorder
from torchrl_devicekit.training.recording.steps import (
    Function,
    Slot,
    Step,
    build_function,
    drop_unused,
    find,
    is_random,
)

aten = torch.ops.aten
_ARITHMETIC = (aten.add, aten.sub, aten.mul, aten.div)
#: The commonest operators, with the functions that take the same arguments and read them faster.
_BINDINGS = {op.Tensor: getattr(torch, op.__name__) for op in _ARITHMETIC}
_BINDINGS |= {getattr(aten, name).default: getattr(torch, name) for name in ("t", "mm", "addmm", "neg", "exp", "tanh")}
_BINDINGS |= {aten.sum.dim_IntList: torch.sum, aten.unsqueeze.default: torch.unsqueeze}


class Program:
    """Constants and views of weights are worked out once, here, and steps that nothing needs are dropped."""

    def __init__(self, recorder: Recorder, outputs: list[Slot]) -> None:
        changing = {slot.base for slot in find(Slot, [outputs, [step.written for step in recorder.steps]])}
        constants, views = set(recorder.literals), set(recorder.held)
        once, each_time = [], []
        for step in recorder.steps:
            given, made = set(find(Slot, [step.args, step.kwargs])), find(Slot, step.result)
            is_pure = bool(made) and not step.written and not is_random(step.op)
            if is_pure and given <= constants and changing.isdisjoint(slot.base for slot in made):
                constants.update(made)
                once.append(step)
            elif is_pure and given <= views and all(slot.base in recorder.held for slot in made):
                views.update(made)
                once.append(step)
            else:
                each_time.append(step)
        self.checks = [slot for slot in recorder.reads if slot not in constants]
        self._inputs, self._outputs = recorder.inputs, [*self.checks, *outputs]
        self.steps = drop_unused(each_time, self._outputs)
        needed = list((constants | views).intersection(find(Slot, [self.steps, outputs])))
        known = {slot: tensor.detach() for slot, tensor in (recorder.held | recorder.literals).items()}
        self._known = dict(zip(needed, build_function([], drop_unused(once, needed), needed, known)(), strict=True))

    def build(self, draws: Iterator[Any] | None = None) -> Function:
        """Return a function from the inputs to the outputs. If there are checks, one more says whether all hold.

        With ``draws``, the random operators give those results, and leave the generators alone.
        """
        steps = [
            _repeat_draw(step, next(draws)) if draws and is_random(step.op) else _tune(step) for step in self.steps
        ]
        function, count = build_function(self._inputs, steps, self._outputs, self._known), len(self.checks)

        def run_and_check(*inputs: Tensor) -> list[Tensor]:
            values = function(*inputs)
            checks = [value.reshape(()).to(values[0].device) for value in values[:count]]
            return [*values[count:], torch.stack(checks).all()]

        return run_and_check if count else function


def _repeat_draw(step: Step, draw: Any) -> Step:
    in_place = step.args[0] in step.written if step.args else False
    return step._replace(op=lambda *args, **_: args[0].copy_(draw) if in_place else draw)


def _tune(step: Step) -> Step:
    """The CPU converts a Python number to a float32 tensor at each call, which takes longer than the arithmetic."""
    first, number = [*step.args, None, None][:2]
    is_arithmetic = getattr(step.op, "overloadpacket", None) in _ARITHMETIC and len(step.args) == 2 and not step.kwargs
    on_host = isinstance(first, Slot) and first.device.type == "cpu" and first.dtype is torch.float32
    if is_arithmetic and on_host and type(number) in (int, float):
        number = torch.tensor(number, dtype=torch.float32, device="cpu")
        step = step._replace(op=step.op.overloadpacket.Tensor, args=[first, number])
    return step._replace(op=(on_host and _BINDINGS.get(step.op)) or tracing.get_kernel(step.op))
