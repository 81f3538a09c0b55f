"""A recorded call, and the record that is made of two such calls."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchrl_devicekit.compat import tracing
from torchrl_devicekit.training.recording import cuda_graph
from torchrl_devicekit.training.recording.layout import NotRecordableError, Tensors, join, split
from torchrl_devicekit.training.recording.program import Program
from torchrl_devicekit.training.recording.recorder import ReadGuard, Recorder, get_random_state
from torchrl_devicekit.training.recording.steps import Slot, find, is_random


class Call:
    """A plain call under a recorder. Its outputs are the gradients, the batch's new entries and the results."""

    def __init__(self, compute: Callable[[Any], Any], batch: Any, inputs: Tensors, parameters: list[Tensor]) -> None:
        self.inputs, keys = list(inputs.values()), set(batch.keys(True))
        self.recorder = recorder = Recorder(self.inputs)
        with ReadGuard(recorder), recorder:
            self.results = compute(batch)
        self.last_state = recorder.read_random_state()
        entries, results = Tensors(), Tensors()
        try:
            split(batch, entries)
            self.layout = split(self.results, results)
        except NotRecordableError as error:
            recorder.refusal = str(error)
        self.written = {key: value for key, value in entries.items() if value is not inputs.get(key)}
        if set(batch.keys(True)) != keys | {key[0] if len(key) == 1 else key for key in self.written}:
            recorder.refusal = "the loss removes entries of the minibatch, or adds some that are no tensors"
        for key, value in self.written.items():
            if value.requires_grad:  # As after a replay, so that the next call on this batch can be recorded too.
                batch.set(key, value.detach())
        self.parameters = [parameter for parameter in parameters if parameter.grad is not None]
        gradients = find(Tensor, [parameter.grad for parameter in parameters])
        self.outputs = [*gradients, *self.written.values(), *results.values()]
        self.slots = [recorder.find_slot(tensor) for tensor in self.outputs]

    def describe(self) -> list[object]:
        """Return what is equal for two calls that ran the same steps, on the same weights and constants."""
        addresses = [tensor.data_ptr() for tensor in self.recorder.held.values()]
        literals = [tensor.tolist() for tensor in self.recorder.literals.values()]
        return [repr([self.recorder.steps, self.slots, literals]), addresses, self.layout, list(self.written)]


class Record:
    """Replays a call. Making one raises unless both calls ran the same steps, and a replay equals the second."""

    def __init__(self, first: Call, call: Call) -> None:
        if first.describe() != call.describe():
            raise NotRecordableError("its steps differ from call to call")
        # Two calls that begin with different states of the generators cannot both move them to the same one.
        if first.last_state == call.last_state != call.recorder.first_state != first.recorder.first_state:
            raise NotRecordableError("the loss seeds the random generator")
        self._layout, self._keys, self._parameters = call.layout, list(call.written), call.parameters
        self._changed = [call.recorder.held[slot].detach() for slot in call.recorder.old_values]
        program = Program(call.recorder, call.slots)
        self._random_devices = {
            slot.device for step in program.steps if is_random(step.op) for slot in find(Slot, step)
        }
        self._verify(program, call)
        self._function, self._has_checks = program.build(), bool(program.checks)
        self.mode, self.reason = "traced", "the loss is recorded"
        if any(slot.device.type == "cuda" for slot in call.slots):
            self._capture(program, call.inputs)

    def replay(self, batch: TensorDictBase, inputs: list[Tensor]) -> TensorDictBase | None:
        """Do what the call did. If a value that Python read has changed, or a step fails, do nothing."""
        undo = self._prepare_undo()
        try:
            with tracing.skip_autograd():
                outputs = self._function(*inputs)
            holds = not self._has_checks or bool(outputs.pop())
        except Exception:  # The plain call that follows raises it again, from the user's own line.
            holds = False
        if not holds:
            undo()
            return None
        torch.autograd.graph.increment_version(self._changed)
        values = iter(outputs)
        for parameter in self._parameters:
            parameter.grad = next(values)
        for key in self._keys:
            batch.set(key, next(values))
        return join(self._layout, values)

    def _verify(self, program: Program, call: Call) -> None:
        """The replay takes the call's random numbers. Setting the generator back would fail if another thread drew."""
        new_values = [tensor.clone() for tensor in self._changed]
        try:  # Backwards, since two of the tensors may be the same memory.
            _copy(self._changed[::-1], list(call.recorder.old_values.values())[::-1])
            outputs = program.build(iter(call.recorder.draws))(*call.inputs)
            _require_close([*self._changed, *outputs], [*new_values, *call.outputs])
        finally:
            _copy(self._changed, new_values)

    def _capture(self, program: Program, inputs: list[Tensor]) -> None:
        if obstacle := cuda_graph.find_obstacle(program.steps):
            self.reason = f"the loss is recorded, but a CUDA graph cannot hold {obstacle}"
            return
        undo = self._prepare_undo()
        try:
            expected = [tensor.clone() for tensor in (*self._function(*inputs), *self._changed)]
            function = cuda_graph.capture(self._function, inputs)
            undo()
            _require_close([*function(*inputs), *self._changed], expected)
            self._function, self.mode = function, "cuda-graph"
        except Exception as error:
            self.reason = f"the loss is recorded, but its CUDA graph was given up: {error}"
            warnings.warn(f"The update is slower than it could be: {self.reason}", stacklevel=6)
        finally:
            undo()

    def _prepare_undo(self) -> Callable[[], None]:
        """Return a function that sets back what a replay changes: buffers, and the generators."""
        values = [tensor.clone() for tensor in self._changed]
        states = {device: get_random_state(device) for device in self._random_devices}

        def undo() -> None:
            _copy(self._changed, values)
            for device, state in states.items():
                if device.type == "cpu":
                    torch.set_rng_state(state)
                else:
                    torch.get_device_module(device).set_rng_state(state, device)

        return undo


def _copy(targets: list[Tensor], values: list[Tensor]) -> None:
    for target, value in zip(targets, values, strict=True):
        target.copy_(value)


def _require_close(found: list[Tensor], expected: list[Tensor]) -> None:
    """Some kernels of an accelerator add in another order at each call, so a small gradient may be all rounding."""
    for one, other in zip(found, expected, strict=False):
        one, other = one.detach().cpu(), other.detach().cpu()
        scale = float(other.nan_to_num(0, 0, 0).abs().max()) if other.is_floating_point() and other.numel() else 0
        if not torch.allclose(one, other, rtol=0, atol=1e-3 * scale + 1e-6, equal_nan=True):
            raise NotRecordableError("its results differ from those of a plain call")
