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
from torchrl_devicekit.training.recording.layout import NotRecordableError, join, split
from torchrl_devicekit.training.recording.program import Program
from torchrl_devicekit.training.recording.recorder import ReadGuard, Recorder, get_random_state
from torchrl_devicekit.training.recording.steps import Slot, find, is_random


class Call:
    """A plain call under a recorder. Its outputs are the gradients, the batch's new entries and the results."""

    mode, reason = "traced", "the loss is being recorded"

    def __init__(self, compute: Callable[..., Any], batch: Any, inputs: list[Tensor], parameters: list[Tensor]) -> None:
        self.inputs, before = inputs, dict(batch.items(True))
        self.recorder = recorder = Recorder(inputs)
        with ReadGuard(recorder), recorder:
            self.results = compute(batch)
        self.last_state, after = recorder.read_random_state(), dict(batch.items(True))
        self.written = {key: value for key, value in after.items() if value is not before.get(key)}
        if before.keys() - after.keys() or not all(map(torch.is_tensor, self.written.values())):
            recorder.refusal = "the loss removes entries of the minibatch, or writes some that are no tensors"
        if any(recorder.find_slot(tensor) not in recorder.inputs for tensor in inputs):
            recorder.refusal = recorder.refusal or "the loss reshapes an entry of the minibatch in place"
        for key, value in self.written.items():
            if torch.is_tensor(value) and value.requires_grad:
                batch.set(key, value.detach())  # As after a replay, so that the next call on it can be recorded too.
        self.parameters = [parameter for parameter in parameters if parameter.grad is not None]
        self.outputs = find(Tensor, [[parameter.grad for parameter in parameters], self.written])
        try:
            self.layout = split(self.results, self.outputs, "the loss's result")
        except NotRecordableError as error:
            recorder.refusal = str(error)
        self.slots = [recorder.find_slot(tensor) for tensor in self.outputs]

    def describe(self) -> list[object]:
        """Return what is equal for two calls that ran the same steps, on the same weights and constants."""
        addresses = [tensor.data_ptr() for tensor in self.recorder.held.values()]
        literals = [tensor.tolist() for tensor in self.recorder.literals.values()]
        steps = [step._replace(draw=None) for step in self.recorder.steps]
        return [repr([steps, self.slots, literals]), addresses, self.layout, list(self.written)]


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
        self._random_devices = {slot.device for slot in find(Slot, [s for s in program.steps if is_random(s.op)])}
        self._verify(program, call)
        self._function, self._has_check = program.build(), program.has_check
        self.mode, self.reason = "traced", "the loss is recorded"
        if (device := call.slots[0].device).type == "cuda":
            self._capture(program, call.inputs, device)

    def replay(self, batch: TensorDictBase, inputs: list[Tensor]) -> TensorDictBase | None:
        """Do what the call did. If a value that Python read has changed, or a step fails, do nothing."""
        undo = self._prepare_undo()
        try:
            with tracing.skip_autograd():
                outputs = self._function(*inputs)
            holds = not self._has_check or bool(outputs.pop())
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
            tracing.copy_all(self._changed[::-1], list(call.recorder.old_values.values())[::-1])
            outputs = program.build(repeats_draws=True)(*call.inputs)
            _require_close([*self._changed, *outputs], [*new_values, *call.outputs])
        finally:
            tracing.copy_all(self._changed, new_values)

    def _capture(self, program: Program, inputs: list[Tensor], device: torch.device) -> None:
        if obstacle := cuda_graph.find_obstacle(program.steps, device):
            self.reason = f"the loss is recorded, but a CUDA graph cannot hold {obstacle}"
            return
        undo = self._prepare_undo()
        try:
            expected = [tensor.clone() for tensor in (*self._function(*inputs), *self._changed)]
            function = cuda_graph.capture(self._function, inputs, device)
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
            tracing.copy_all(self._changed, values)
            for device, state in states.items():
                if device.type == "cpu":
                    torch.set_rng_state(state)
                else:
                    torch.get_device_module(device).set_rng_state(state, device)

        return undo


def _require_close(found: list[Tensor], expected: list[Tensor]) -> None:
    """Some kernels of an accelerator add in another order at each call, so a small gradient may be all rounding."""
    for one, other in zip(found, expected, strict=False):
        one, other = one.detach().cpu(), other.detach().cpu()
        scale = float(other.nan_to_num(0, 0, 0).abs().max()) if other.is_floating_point() and other.numel() else 0
        if not torch.allclose(one, other, rtol=0, atol=1e-3 * scale + 1e-6, equal_nan=True):
            raise NotRecordableError("its results differ from those of a plain call")
