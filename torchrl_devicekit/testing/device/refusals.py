"""What the real backends refuse, in PyTorch's own words, and which operators make the host wait.

In PyTorch's source, the MPS rules are under ``ATen/mps`` and ``ATen/native/mps/operations``, chiefly in
``EmptyTensor.cpp``, ``MPSGuardImpl.h``, ``Copy.mm`` and ``AdaptivePooling.mm``. The rules for two devices are in
``TensorIterator.cpp`` and ``TensorAdvancedIndexing.cpp``.
"""

from __future__ import annotations

import functools
import threading
import weakref
from contextvars import ContextVar
from typing import NamedTuple

import torch
from torch._ops import OpOverload

from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.testing.device.state import Simulation

__tracebackhide__ = True

_MPS_DTYPES = frozenset(
    {torch.bool, torch.float16, torch.bfloat16, torch.float32, torch.complex32, torch.complex64}
    | {torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8, torch.uint16, torch.uint32, torch.uint64}
)
# The first torch release in which MPS holds each.
_LATER_MPS_DTYPES = {torch.float8_e4m3fn: (2, 15), torch.float8_e8m0fnu: (2, 16)}

# By the address of the C++ generator: a kernel is handed a new Python object for it.
device_generators: weakref.WeakValueDictionary[int, torch.Generator] = weakref.WeakValueDictionary()

#: True inside an operator that computes in float64 on every device but MPS. Torch's C++ does not take ours for MPS.
upcasting = ContextVar("upcasting", default=False)

_SAME_DEVICE = "Expected all tensors to be on the same device"
MOVE_FIX = "Move the host operand with .to(device), or create it there. Register a module's constants as buffers."
_FLOAT64_FIX = (
    "If it comes from an env, build that env on the CPU and pass it to torchrl_devicekit.make_env, which downcasts "
    "before it moves. Otherwise convert it to float32 first: NumPy's arrays are float64 unless told otherwise."
)

INDEXING = frozenset({"index", "index_put", "_index_put_impl", "_unsafe_index", "_unsafe_index_put"})

# Besides the pointwise operators, these read a 0-dim CPU tensor as a number.
_TAKE_A_SCALAR = frozenset({"fill", "masked_fill", "index_fill", "floor_divide", "rsub", "linspace", "logspace"})

_UNIQUE = ("_unique", "_unique2", "unique_dim", "unique_consecutive", "unique_dim_consecutive")
# Their result is a Python value, or has a shape that depends on the data.
WAITING = frozenset({"_local_scalar_dense", "equal", "allclose", "nonzero", "masked_select", "bincount", *_UNIQUE})


class Operand(NamedTuple):
    """A tensor that is passed to an operator, with its argument in the operator's schema."""

    argument: torch.Argument
    tensor: torch.Tensor
    on_device: bool

    @property
    def is_written(self) -> bool:
        return self.argument.alias_info is not None and self.argument.alias_info.is_write


def list_dtypes(sim: Simulation) -> set[torch.dtype]:
    """Return the dtypes that the device can hold."""
    if sim.kind == "cuda":
        return {*_MPS_DTYPES, torch.float64, torch.complex128, torch.float8_e4m3fn, torch.float8_e5m2}
    return {*_MPS_DTYPES, *(dtype for dtype, since in _LATER_MPS_DTYPES.items() if sim.release >= since)}


def check_process(sim: Simulation) -> None:
    if sim.kind == "cuda" and sim.in_bad_fork:
        error = RuntimeError(
            "Cannot re-initialize CUDA in forked subprocess. To use CUDA with multiprocessing, you must use the "
            "'spawn' start method"
        )
        sim.faults.refuse("unsupported-operation", error, "Start the workers with the 'spawn' method.")


def require_dtype(sim: Simulation, dtype: torch.dtype) -> torch.dtype:
    """Return ``dtype`` if the device can hold it. If not, refuse it, and return the dtype that repairs it."""
    if sim.kind != "mps" or dtype in _MPS_DTYPES or dtype in list_dtypes(sim) or _is_torch_upcasting():
        return dtype
    if dtype in (torch.float64, torch.complex128):
        error = TypeError(
            "Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support float64. "
            "Please use float32 instead."
        )
        sim.faults.refuse("float64", error, _FLOAT64_FIX)
    else:
        name = str(dtype).removeprefix("torch.").capitalize()
        error = TypeError(f"Trying to convert {name} to the MPS backend but it does not have support for that dtype.")
        sim.faults.refuse("unsupported-dtype", error, "Convert it to float32 on the host.")
    return torch.complex64 if dtype.is_complex else torch.float32


def _is_torch_upcasting() -> bool:
    node = torch._C._current_autograd_node()
    return upcasting.get() or (node is not None and node.name() == "RenormBackward0")


def check_layout(tensor: torch.Tensor) -> None:
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        raise DeviceKitError(
            "The simulated device holds dense tensors only, and this one is sparse, nested or quantized. "
            "Keep it on the CPU, or run on real hardware.",
            code="not-simulated",
        )


def check_pinning(sim: Simulation) -> None:
    if sim.kind == "mps":
        raise DeviceKitError(
            "Pinned memory cannot be simulated on MPS, where what it does depends on the torch release. "
            "Pin memory only for CUDA.",
            code="not-simulated",
        )


def check_index(sim: Simulation, index: int | None) -> None:
    if index:
        error = RuntimeError(f"Invalid device 'mps:{index}': there is one MPS device, 'mps:0'.")
        if sim.kind == "cuda":
            error = torch.AcceleratorError("CUDA error: invalid device ordinal")
        sim.faults.refuse("absent-device", error, f"Name the device {sim.kind!r}, without an index.")


def check_generator(sim: Simulation, generator: torch.Generator) -> None:
    if generator._cdata not in device_generators:  # type: ignore[attr-defined]
        error = RuntimeError(f"Expected a '{sim.kind}' device type for generator but found 'cpu'")
        sim.faults.refuse("wrong-device", error, "Make the generator with torch.Generator(device).")


def get_family(op: OpOverload) -> str:
    """Return the name that an operator shares with its in-place and ``out=`` forms."""
    name = op._schema.name.partition("::")[2]
    return name if name.endswith("__") else name.removesuffix("_")


@functools.cache
def _is_pointwise(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet is not None else []
    return name.startswith("__") or any(torch.Tag.pointwise in overload.tags for overload in overloads)


def check_mixed(sim: Simulation, op: OpOverload, operands: list[Operand]) -> bool:
    """Refuse host operands that ``op`` does not take. Return whether the caller is to move them."""
    message = _describe_mismatch(sim, op, operands)
    if message is None:
        return False
    # Autograd has recorded the operands already. One that needs a gradient is moved by ``repairs``, above autograd.
    retried = sim.retrying_thread is threading.current_thread() and torch.is_grad_enabled()
    movable = [operand.tensor for operand in operands if not operand.on_device and not operand.is_written]
    retried = retried and any(tensor.requires_grad for tensor in movable)
    sim.faults.refuse("wrong-device", RuntimeError(message), MOVE_FIX, repairable=not retried)
    return True


def _describe_mismatch(sim: Simulation, op: OpOverload, operands: list[Operand]) -> str | None:
    name = get_family(op)
    if name in INDEXING:
        if not operands[0].on_device and "put" not in name:
            return "indices should be either on cpu or on the same device as the indexed tensor (cpu)"
        operands = [operand for operand in operands if operand.argument.name != "indices"]
        if not operands[0].on_device and all(not there or tensor.dim() == 0 for _, tensor, there in operands):
            return None  # A write takes its indices, and a 0-dim value, from anywhere.
    elif name == "bernoulli" and op._schema.is_mutable and operands[0].on_device:
        return None
    iterates = name in INDEXING or name in _TAKE_A_SCALAR or _is_pointwise(name)
    scalars_left = (len(operands) if name == "where" else 1) if iterates else 0
    for tensor, is_written in ((each.tensor, each.is_written) for each in operands if not each.on_device):
        if tensor.dim() == 0 and scalars_left and not is_written:
            scalars_left -= 1
        elif iterates or sim.kind == "mps":
            first, second = (sim.device, tensor.device) if operands[0].on_device else (tensor.device, sim.device)
            return f"{_SAME_DEVICE}, but found at least two devices, {first} and {second}!"
        else:
            odd = next(operand for operand in operands if operand.on_device != operands[0].on_device)
            found, common = (sim.device, tensor.device) if odd.on_device else (odd.tensor.device, sim.device)
            return (
                f"{_SAME_DEVICE}, but got {odd.argument.name} is on {found}, different from other tensors on {common} "
                f"(when checking argument in method wrapper_CUDA__{name})"
            )
    return None
