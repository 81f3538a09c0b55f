"""Notes the operators that a call dispatches, while the call runs as it always does.

``make_fx`` would run the loss once more, and it patches ``nn.Module`` for all threads. A mode is its thread's own.
"""

from __future__ import annotations

import itertools
import weakref
from typing import Any

import torch
from torch import Tag, Tensor
from torch.overrides import TorchFunctionMode

from torchrl_devicekit.compat import tracing
from torchrl_devicekit.training.recording.steps import Slot, Step, find, is_random, replace

aten = torch.ops.aten
#: These often give a view that has a slot already, as a second ``t()`` does. Then they need no step.
_VIEWS = (aten.detach.default, aten.alias.default, aten.t.default, aten.view.default, aten.squeeze.dim)
#: Two tensors may thus share a slot, so a change of one's shape in place is recorded as a new view.
_RESHAPERS = {aten.squeeze_: aten.squeeze, aten.unsqueeze_: aten.unsqueeze, aten.transpose_: aten.transpose}
#: These functions read a tensor's values without an operator. The second kind does so for tensors in a list.
_READERS = ("tolist", "numpy", "__array__", "__dlpack__", "__repr__", "tensor_split")
_LIST_READERS = ("tensor", "as_tensor", "asarray", "new_tensor")


class Recorder(tracing.TorchDispatchMode):
    """Records the steps from ``inputs`` on. What cannot be recorded runs all the same, and sets ``refusal``."""

    supports_higher_order_operators = True

    def __init__(self, inputs: list[Tensor]) -> None:
        super().__init__()
        self.refusal: str | None = None
        self.steps: list[Step] = []
        #: The tensors that were there before the call, such as weights, and the old values of those that it changed.
        self.held: dict[Slot, Tensor] = {}
        self.old_values: dict[Slot, Tensor] = {}
        #: The tensors that the code made from Python numbers.
        self.literals: dict[Slot, Tensor] = {}
        #: The values that Python read, each by the slot that says whether a replay finds the same.
        self.reads: dict[Slot, object] = {}
        self._slots: dict[int, tuple[weakref.ref[Tensor], Slot]] = {}
        self._numbers, self._devices = itertools.count(), {torch.device("cpu"), *(tensor.device for tensor in inputs)}
        self._views: dict[object, Slot] = {}
        self._used_states: set[bytes] = set()
        self.inputs, self.first_state = [self._add_slot(tensor) for tensor in inputs], self.read_random_state()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise ``torch.compile`` is off in all threads meanwhile, and ``scan``, which needs it, fails."""
        return True

    def find_slot(self, tensor: Tensor) -> Slot:
        """Return a tensor's slot. A tensor that has none was there before the call."""
        if id(tensor) not in self._slots or self._slots[id(tensor)][0]() is not tensor:
            self.held[self._add_slot(tensor)] = tensor
        return self._slots[id(tensor)][1]

    def read_random_state(self) -> bytes:
        """Return the generators' state. One that has been drawn from before means that the loss sets them back."""
        state = b"".join(get_random_state(device).numpy().tobytes() for device in self._devices)
        if state in self._used_states:
            self.refusal = "the loss sets the random generator"
        return state

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.refusal = self.refusal or _find_refusal(op, types, args, kwargs)
        # torch.tensor(...) ends with the first, and backward() begins with the second.
        is_literal = op is aten.lift_fresh.default or (op is aten.ones_like.default and args[0].dim() == 0)
        given = [] if self.refusal or is_literal else list(map(self.find_slot, find(Tensor, [args, kwargs])))
        if self.refusal or op.namespace == "profiler":
            return op(*args, **kwargs)
        written = [self.find_slot(tensor) for tensor in find(Tensor, tracing.list_written(op, args, kwargs))]
        for base in (slot.base for slot in written if slot.base in self.held and slot.base not in self.old_values):
            self.old_values[base] = self.held[base].clone()
        state = is_random(op) and self.read_random_state()
        result = op(*args, **kwargs)
        if state and self.read_random_state() != state:
            self._used_states |= {self.first_state, state}
        if is_literal:
            literal = result.clone()
            self.literals[self._add_slot(literal)] = literal
            self._add_step(aten.clone.default, [literal], {}, result)
        elif op is tracing.read_scalar:
            self._add_step(aten.eq.Scalar, [args[0], result], {}, aten.eq.Scalar(args[0], result))
            self.reads[self.steps[-1].result] = result
        elif op in _VIEWS and (twin := self._views.get(_describe_view(result, given[0].base))):
            self._slots[id(result)] = weakref.ref(result), twin
        elif op.overloadpacket in _RESHAPERS:
            self._add_step(_RESHAPERS[op.overloadpacket], args, kwargs, result)
        else:
            self._add_step(op, args, kwargs, result, *written)
        return result

    def _add_step(self, op: Any, args: Any, kwargs: Any, result: Any, *written: Slot) -> None:
        given = [(tensor, self.find_slot(tensor)) for tensor in find(Tensor, [args, kwargs])]
        # Where a minibatch lies in its memory differs from call to call, and a CUDA graph has only a copy of it.
        if any(slot.base in self.inputs for slot in ([given[0][1]] if op is aten.as_strided.default else written)):
            self.refusal = f"the loss calls {op} on the minibatch's own memory"

        def add_output(tensor: Tensor) -> Slot:
            bases = (slot.base for other, slot in given if tracing.shares_memory(tensor, other))
            return self._add_slot(tensor, next(bases, None))

        args, kwargs = replace(Tensor, self.find_slot, [args, kwargs])
        draw = replace(Tensor, Tensor.clone, result) if is_random(op) else None
        self.steps.append(Step(op, args, kwargs, replace(Tensor, add_output, result), list(written), draw))

    def _add_slot(self, tensor: Tensor, base: Slot | None = None) -> Slot:
        slot = Slot(f"t{next(self._numbers)}", tensor, base)
        self._slots[id(tensor)] = weakref.ref(tensor), slot
        if tensor.layout is torch.strided and not tensor.is_nested:
            self._views.setdefault(_describe_view(tensor, slot.base), slot)
        else:
            self.refusal = "the loss uses a tensor that is not dense"
        return slot


class ReadGuard(TorchFunctionMode):
    """Tells a recorder when Python reads a tensor in a way that the recorder cannot see."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", None)
        if name in _READERS or (name in _LIST_READERS and find(Tensor, [a for a in args if not torch.is_tensor(a)])):
            self._recorder.refusal = f"the loss reads a tensor's values with {name}()"
        return function(*args, **(kwargs or {}))


def get_random_state(device: torch.device) -> Tensor:
    """Return the state of a device's default generator."""
    return torch.get_rng_state() if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)


def _describe_view(tensor: Tensor, base: Slot) -> object:
    return base, tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype, tensor.is_conj()


def _find_refusal(op: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> str | None:
    if op.namespace not in ("aten", "profiler") or not set(types) <= {Tensor, torch.nn.Parameter}:
        return f"the loss calls {op}, which is not one of torch's operators on plain tensors"
    if any(isinstance(value, torch.Generator) for value in (*args, *kwargs.values())):
        return "the loss draws from a generator of its own"
    if kwargs.get("non_blocking") and "device" in kwargs:  # The wait that must follow is no operator.
        return "the loss copies to another device without waiting"
    if op is aten.index.Tensor and all(index.dtype in (torch.int64, torch.int32) for index in find(Tensor, args[1])):
        return None
    reads_values = Tag.data_dependent_output in op.tags and op is not tracing.read_scalar
    if reads_values or Tag.dynamic_output_shape in op.tags or op is tracing.pack_sequence:
        return f"the loss calls {op}, so its shapes or steps depend on the data"
    if Tag.inplace_view in op.tags and op.overloadpacket not in _RESHAPERS:
        return f"the loss calls {op}, which changes a tensor's shape or memory"
    return None
