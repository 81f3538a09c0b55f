"""One recorded call, for minibatches of one layout."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from torchrl_devicekit.compat import tracing
from torchrl_devicekit.training.recording.layout import NotRecordableError, Tensors, join, split
from torchrl_devicekit.training.recording.program import Function, Program
from torchrl_devicekit.training.recording.recorder import ReadGuard, Recorder, is_random, read_generators


class Call:
    """A plain call that ran under a recorder, with all that it gave: gradients, entries of the batch and results."""

    def __init__(self, compute: Callable[[Any], TensorDict], batch: Any, inputs: Tensors, parameters: list[Tensor]):
        self.inputs, keys = list(inputs.values()), set(batch.keys(True))
        self.recorder = recorder = Recorder(self.inputs)
        with ReadGuard(recorder), recorder:
            self.results = compute(batch)
        entries: Tensors = {}
        results: Tensors = {}
        try:
            split(batch, entries)
            self.layout = split(self.results, results)
        except NotRecordableError as error:
            recorder.refusal = str(error)
        self.written = {key: value for key, value in entries.items() if value is not inputs.get(key)}
        if set(batch.keys(True)) != keys | {key[0] if len(key) == 1 else key for key in self.written}:
            recorder.refusal = "the loss removes entries of the minibatch, or adds some that are no tensors"
        self.gradients = [(parameter, parameter.grad) for parameter in parameters if parameter.grad is not None]
        self.outputs = [*(gradient for _, gradient in self.gradients), *self.written.values(), *results.values()]
        self.reads = [step.args[1] for step in recorder.steps if step.result in recorder.checks]
        self.slots = [recorder.find_slot(tensor) for tensor in self.outputs]

    def describe(self) -> list[object]:
        """Return what is equal for two calls if, and only if, they ran the same steps on the same weights."""
        addresses = [tensor.data_ptr() for tensor in self.recorder.held.values()]
        return [repr((self.recorder.steps, self.slots)), addresses, self.layout, list(self.written)]


class Record:
    """Replays a call. It must have passed ``verify`` first."""

    def __init__(self, call: Call) -> None:
        self._description, self._layout, self._keys = call.describe(), call.layout, list(call.written)
        self._parameters = [parameter for parameter, _ in call.gradients]
        self.program, self.reads = Program(call.recorder, call.slots), call.reads
        self.held = [tensor.detach() for tensor in call.recorder.held.values()]
        self.changed = [call.recorder.held[slot].detach() for slot in call.recorder.old_values]
        draws = [step for step in self.program.steps if is_random(step.op)]
        self._random_devices = {slot.device for step in draws for slot in tracing.tree_leaves(step.result) if slot}
        self.function: Function | None = None
        self.mode, self.reason = "traced", "the loss is recorded"

    def verify(self, call: Call) -> None:
        """Replay the record on the inputs of a second call, and raise unless it gives the same.

        The replay takes that call's random numbers. Setting the generator back would fail if another thread drew too.
        """
        if call.describe() != self._description:
            raise NotRecordableError("its steps differ from call to call")
        draws, expected = iter(call.recorder.draws), [*call.outputs, *(tensor.clone() for tensor in self.changed)]

        def get_kernel(op: Any) -> Callable[..., Any]:
            if is_random(op) and op.overloadpacket.__name__.endswith("_"):
                return lambda tensor, *_, **__: tensor.copy_(next(draws))
            return (lambda *_, **__: next(draws)) if is_random(op) else op

        restore = self.save_state()
        try:
            for tensor, value in reversed(list(zip(self.changed, call.recorder.old_values.values(), strict=True))):
                tensor.copy_(value)  # Backwards, since two of them may be the same memory.
            outputs = self.program.build(get_kernel)(*call.inputs)
            require_close([*outputs[: len(call.outputs)], *self.changed], expected)
        finally:
            restore(generators=False)
        self.function = self.program.build()

    def replay(self, batch: TensorDictBase, inputs: list[Tensor]) -> TensorDict | None:
        """Do what the call did. If a value that Python read has changed, or a step fails, do nothing."""
        assert self.function is not None
        restore = self.save_state()
        try:
            outputs = self.function(*inputs)
            holds = not self.program.checks or bool(outputs.pop())
        except Exception:  # The plain call that follows raises it again, from the user's own line.
            holds = False
        if not holds:
            restore()
            return None
        values = iter(outputs)
        for parameter in self._parameters:
            parameter.grad = next(values)
        for key in self._keys:
            batch.set(key, next(values))
        return join(self._layout, values)

    def save_state(self) -> Callable[..., None]:
        """Return a function that undoes a replay: it sets back the buffers that it changes, and the generators."""
        values, states = [tensor.clone() for tensor in self.changed], read_generators(self._random_devices)

        def restore(generators: bool = True) -> None:
            for tensor, value in zip(self.changed, values, strict=True):
                tensor.copy_(value)
            for device, state in states.items() if generators else ():
                if device.type == "cpu":
                    torch.set_rng_state(state)
                else:
                    torch.get_device_module(device).set_rng_state(state, device)

        return restore


def require_close(found: list[Tensor], expected: list[Tensor]) -> None:
    """Raise unless the tensors agree. Some kernels of an accelerator add in another order at each call."""
    for one, other in zip(found, expected, strict=True):
        one, other = one.detach().cpu(), other.detach().cpu()
        scale = float(other.nan_to_num(0, 0, 0).abs().max()) if other.is_floating_point() and other.numel() else 0
        if not torch.allclose(one, other, rtol=0, atol=1e-3 * scale, equal_nan=True):
            raise NotRecordableError("its results differ from those of a plain call")
