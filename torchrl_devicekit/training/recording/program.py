"""Reduces what a recorder noted to the steps that each replay must run, and makes a flat Python function of them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchrl_devicekit.compat import tracing
from torchrl_devicekit.training.recording.recorder import Recorder
from torchrl_devicekit.training.recording.steps import Function, Slot, Step, find, is_random, replace

aten = torch.ops.aten
_ARITHMETIC = (aten.add, aten.sub, aten.mul, aten.div)
#: The commonest operators. Functions of the same names take the same positional arguments, and read them faster.
_COMMON = "add sub rsub mul div neg pow exp log tanh relu reciprocal clamp sum mean max t mm addmm squeeze unsqueeze"
_BINDINGS = {getattr(aten, name): getattr(torch, name) for name in _COMMON.split()}
_BINDINGS |= {aten.view: Tensor.view, aten.expand: Tensor.expand}


class Program:
    """Constants and views of weights are worked out once, here, and steps that nothing needs are dropped."""

    def __init__(self, recorder: Recorder, outputs: list[Slot]) -> None:
        changing = {slot.base for slot in find(Slot, [outputs, [step.written for step in recorder.steps]])}
        self._known = {slot: tensor.detach() for slot, tensor in (recorder.held | recorder.literals).items()}
        constants, each_time = set(recorder.literals), []
        for step in recorder.steps:
            given, made = set(find(Slot, [step.args, step.kwargs])), find(Slot, step.result)
            is_constant = given <= constants and changing.isdisjoint(slot.base for slot in made)
            is_weight_view = given <= self._known.keys() and all(slot.base in recorder.held for slot in made)
            if _has_effect(step) or not (is_constant or is_weight_view):
                each_time.append(step)
            else:
                args, kwargs = replace(Slot, self._known.get, [step.args, step.kwargs])
                self._known.update(zip(made, find(Tensor, step.op(*args, **kwargs)), strict=True))
                constants.update(made if is_constant else ())
        checks = [slot for slot in recorder.reads if slot not in constants]
        if len(checks) > 1:  # The first takes in the others, so that a replay waits for the device once.
            each_time.append(Step(_combine_checks, checks, {}, checks[0], []))
        self.has_check, self._inputs, self._outputs = bool(checks), recorder.inputs, [*outputs, *checks[:1]]
        self.steps = _drop_unused(each_time, self._outputs)

    def build(self, repeats_draws: bool = False) -> Function:
        """Return a function from the inputs to the outputs. With ``has_check``, one more says whether all reads hold.

        With ``repeats_draws``, the random operators give their recorded results, and leave the generators alone.
        """
        steps = [_repeat_draw(step) if repeats_draws and is_random(step.op) else _tune(step) for step in self.steps]
        return _build_function(self._inputs, steps, self._outputs, self._known)


def _combine_checks(*checks: Tensor) -> Tensor:
    return torch.stack([check.reshape(()).to(checks[0].device) for check in checks]).all()


def _repeat_draw(step: Step) -> Step:
    in_place = step.args[0] in step.written if step.args else False
    return step._replace(op=lambda *args, **_: args[0].copy_(step.draw) if in_place else step.draw)


def _tune(step: Step) -> Step:
    """Return the fastest way to call a step's operator. Only on the CPU does that choice matter much."""
    packet, first = getattr(step.op, "overloadpacket", None), step.args[0] if step.args else None
    on_host = isinstance(first, Slot) and first.device.type == "cpu" and first.dtype is torch.float32
    if not on_host or step.kwargs or packet not in _BINDINGS:
        return step._replace(op=tracing.get_kernel(step.op))
    if packet in _ARITHMETIC and len(step.args) == 2 and type(step.args[1]) in (int, float):
        # Otherwise each call converts the number to a tensor, which takes longer than the arithmetic.
        step = step._replace(args=[first, torch.tensor(step.args[1], dtype=torch.float32, device="cpu")])
    return step._replace(op=_BINDINGS[packet])


def _has_effect(step: Step) -> bool:
    """Return whether a step writes or draws, or is an assertion, which has no results."""
    return bool(step.written) or is_random(step.op) or not find(Slot, step.result)


def _drop_unused(steps: list[Step], outputs: list[Slot]) -> list[Step]:
    needed, kept = set(outputs), []
    for step in reversed(steps):
        if _has_effect(step) or not needed.isdisjoint(find(Slot, step.result)):
            needed.update(find(Slot, step))
            kept.append(step)
    return kept[::-1]


def _build_function(inputs: list[Slot], steps: list[Step], outputs: list[Slot], known: dict[Slot, Tensor]) -> Function:
    """Return a function with a line for each step, such as ``t7 = c3(t5, [c4])``."""
    names: dict[str, Any] = {slot.name: known[slot] for slot in find(Slot, [steps, outputs]) if slot in known}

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
