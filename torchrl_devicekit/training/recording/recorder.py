"""Notes the operators that a call dispatches, while the call runs as it always does.

``make_fx`` would run the loss once more, and it patches ``nn.Module`` for all threads. A mode is its thread's own.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tag, Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from torchrl_devicekit.compat import tracing
from torchrl_devicekit.compat.tracing import tree_leaves, tree_map_only

aten = torch.ops.aten
#: These read a tensor's values without an operator.
_READERS = ("tolist", "numpy", "__array__", "__dlpack__", "__repr__", "tensor_split")
#: Two tensors may share a slot, so a change of one's shape in place is recorded as a new view.
_RESHAPERS = {aten.squeeze_: aten.squeeze, aten.unsqueeze_: aten.unsqueeze, aten.transpose_: aten.transpose}


class Slot:
    """A tensor's place in a record. ``base`` is the slot whose memory it views, or itself."""

    def __init__(self, name: str, device: torch.device, base: Slot | None) -> None:
        self.name, self.device, self.base = name, device, base or self

    def __repr__(self) -> str:
        return self.name


class Step(NamedTuple):
    """One call of an operator, with slots for its tensors."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    written: list[Slot]


def list_slots(*values: object) -> list[Slot]:
    """Return the slots in nested lists, tuples and dicts."""
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Slot)]


def is_random(op: Any) -> bool:
    """Return whether an operator may draw random numbers."""
    return Tag.nondeterministic_seeded in op.tags


def read_generators(devices: Iterable[torch.device]) -> dict[torch.device, Tensor]:
    """Return the state of the default generator of each device."""
    return {
        d: torch.get_rng_state() if d.type == "cpu" else torch.get_device_module(d).get_rng_state(d) for d in devices
    }


class Recorder(tracing.TorchDispatchMode):
    """Records the steps from ``inputs`` on. What cannot be recorded runs all the same, and sets ``refusal``."""

    supports_higher_order_operators = True

    def __init__(self, inputs: Iterable[Tensor]) -> None:
        super().__init__()
        self.refusal: str | None = None
        self.steps: list[Step] = []
        #: The tensors that were there before the call, such as weights, and the old values of those that it changed.
        self.held: dict[Slot, Tensor] = {}
        self.old_values: dict[Slot, Tensor] = {}
        #: The tensors that the code made from Python numbers, and the results of the random operators.
        self.literals: dict[Slot, Tensor] = {}
        self.draws: list[Any] = []
        #: Each says whether a value that Python read is the same in a replay.
        self.checks: list[Slot] = []
        self._slots, self._numbers = WeakIdKeyDictionary(), itertools.count()
        self.inputs = [self._add_slot(tensor) for tensor in inputs]

    def find_slot(self, tensor: Tensor) -> Slot:
        """Return a tensor's slot. A tensor that has none was there before the call."""
        if tensor not in self._slots:
            self.held[self._add_slot(tensor)] = tensor
        return self._slots[tensor]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.refusal = self.refusal or _find_refusal(op, types, args, kwargs)
        if self.refusal or op.namespace == "profiler":
            return op(*args, **kwargs)
        if op is aten.lift_fresh.default:  # The end of torch.tensor(...).
            literal = args[0].clone()
            self.literals[self._add_slot(literal)] = literal
            self._add_step(aten.clone.default, (literal,), {}, args[0])
            return args[0]
        written = list_slots(tree_map_only(Tensor, self.find_slot, tracing.list_written(op, args, kwargs)))
        for base in (slot.base for slot in written if slot.base in self.held and slot.base not in self.old_values):
            self.old_values[base] = self.held[base].clone()
        result = op(*args, **kwargs)
        if op in (aten.detach.default, aten.alias.default):
            self._slots[result] = self.find_slot(args[0])
        elif op is tracing.read_scalar:
            self._add_step(aten.eq.Scalar, (args[0], result), {}, aten.eq.Scalar(args[0], result))
            self.checks.append(self.steps[-1].result)
        elif op.overloadpacket in _RESHAPERS:
            self._add_step(
                getattr(_RESHAPERS[op.overloadpacket], op.name().partition(".")[2] or "default"), args, kwargs, result
            )
        else:
            self._add_step(op, args, kwargs, result, written)
        return result

    def _add_step(self, op: Any, args: Any, kwargs: Any, result: Any, written: Iterable[Slot] = ()) -> None:
        given = [(leaf, self.find_slot(leaf)) for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]

        def add_output(tensor: Tensor) -> Slot:
            if tensor.layout is not torch.strided or tensor.is_nested:
                self.refusal = f"{op} makes a tensor that is not dense"
            bases = (slot.base for other, slot in given if not self.refusal and tracing.shares_memory(tensor, other))
            return self._add_slot(tensor, next(bases, None))

        args, kwargs = tree_map_only(Tensor, self.find_slot, (args, kwargs))
        self.steps.append(Step(op, args, kwargs, tree_map_only(Tensor, add_output, result), list(written)))
        if is_random(op):
            self.draws.append(tree_map_only(Tensor, Tensor.clone, result))
        if any(slot.base in self.inputs for slot in (list_slots(args) if op is aten.as_strided.default else written)):
            self.refusal = f"the loss calls {op} on the minibatch's own memory"

    def _add_slot(self, tensor: Tensor, base: Slot | None = None) -> Slot:
        slot = self._slots[tensor] = Slot(f"t{next(self._numbers)}", tensor.device, base)
        return slot


class ReadGuard(TorchFunctionMode):
    """Tells a recorder when Python reads a tensor in a way that it cannot see."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__name__", None) in _READERS:
            self._recorder.refusal = f"the loss reads a tensor's values with {function.__name__}()"
        return function(*args, **(kwargs or {}))


def _find_refusal(op: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> str | None:
    if op.namespace not in ("aten", "profiler"):
        return f"the loss calls {op}, which is no plain operator"
    if any(kind not in (Tensor, torch.nn.Parameter) for kind in types):
        return f"the loss uses a {types[0].__name__}"
    if any(isinstance(value, torch.Generator) for value in (*args, *kwargs.values())):
        return "the loss draws from a generator of its own"
    if op is aten.index.Tensor and all(index is None or index.dtype in (torch.int64, torch.int32) for index in args[1]):
        return None
    reads_values = Tag.data_dependent_output in op.tags and op is not tracing.read_scalar
    if reads_values or Tag.dynamic_output_shape in op.tags or op is tracing.pack_sequence:
        return f"the loss calls {op}, so its shapes or steps depend on the data"
    if Tag.inplace_view in op.tags and op.overloadpacket not in _RESHAPERS:
        return f"the loss calls {op}, which changes a tensor's shape or memory"
    return None
