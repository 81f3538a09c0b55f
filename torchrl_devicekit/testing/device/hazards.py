"""Calls that a backend's kernels refuse or get wrong, each in the torch releases that do so.

A ``Check`` takes an operator's arguments. Under ``--keep-going`` it returns them repaired, as the user would repair
them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch

from torchrl_devicekit.testing.device.state import Simulation

__tracebackhide__ = True

Arguments = tuple[Any, ...]
Check = Callable[["Simulation", Arguments], Arguments]

# The first torch release in which MPS gets each of these right.
KEEPS_COPIED_MEMORY_ALIVE = (2, 13)  # pytorch#181017
READS_SCALAR_VIEWS = (2, 14)  # pytorch#187229
DOWNLOADS_THROUGH_VIEWS = (2, 14)  # pytorch#189572, #189966; reported in #189961, #189563, #194344
MAX_POOLS_ANY_SIZE = (2, 14)  # pytorch#189659
AVERAGE_POOLS_ANY_SIZE = (2, 16)
DOWNLOADS_TO_ANY_ADDRESS = (2, 16)

_ARITHMETIC = frozenset({"add", "sub", "rsub", "mul", "div"})
_MOST_DIMENSIONS = 16
_TO_FLOAT = "Convert it with .float() first."


def check_dimensions(sim: Simulation, tensor: torch.Tensor) -> None:
    if tensor.dim() > _MOST_DIMENSIONS:
        error = RuntimeError(f"MPS supports tensors with dimensions <= {_MOST_DIMENSIONS}, but got {tensor.dim()}.")
        sim.faults.refuse("unsupported-operation", error, "Merge some of its dimensions, or keep it on the CPU.")


def check_host_scalars(sim: Simulation, name: str, scalars: Iterable[torch.Tensor]) -> None:
    """Check the 0-dim CPU operands of the operator ``name``. MPS converts a float64 first, so that one is safe."""
    if sim.kind != "mps" or sim.release >= READS_SCALAR_VIEWS or name not in _ARITHMETIC:
        return
    if any(scalar.storage_offset() and scalar.dtype not in (torch.float64, torch.complex128) for scalar in scalars):
        found = (
            "A 0-dim CPU view such as table[4] is in arithmetic with an MPS tensor. Before torch 2.14, MPS silently "
            "reads table[0] in its place."
        )
        sim.faults.report("unsafe-copy", found, "Use its .item() or .clone(), or move the table to the device.")


def check_download(sim: Simulation, destination: torch.Tensor, source: torch.Tensor) -> None:
    """Check a copy from MPS. A side that is neither contiguous nor strided like the other goes through a temporary."""
    alike = destination.stride() == source.expand_as(destination).stride()
    # A cast to a wider dtype is made in a temporary too, and not over the source, so it may go to any offset.
    sides = (source,) if destination.element_size() > source.element_size() else (source, destination)
    direct = [tensor for tensor in sides if alike or tensor.is_contiguous()]
    fix = "Download it whole with .cpu(), and then convert or copy it on the host."
    unaligned = (alike or destination.is_contiguous()) and destination.data_ptr() % 4
    if unaligned and sim.release < DOWNLOADS_TO_ANY_ADDRESS:
        error = RuntimeError(
            'destOffset % 4 == 0 INTERNAL ASSERT FAILED at "aten/src/ATen/native/mps/operations/Copy.mm", please '
            "report a bug to PyTorch. Unaligned blit request"
        )
        sim.faults.refuse("unsafe-copy", error, fix)
    elif sim.release >= DOWNLOADS_THROUGH_VIEWS:
        return
    elif alike and _has_gaps(destination):
        found = "A download goes between two views with the same gaps. Before torch 2.14, MPS ignores the gaps."
        sim.faults.report("unsafe-copy", found, fix)
    elif destination.dtype != source.dtype and any(tensor.storage_offset() for tensor in direct):
        found = (
            "A download changes the dtype, and one side is a view with an offset. Before torch 2.14, MPS then reads "
            "other values or overwrites the source."
        )
        sim.faults.report("unsafe-copy", found, fix)


def _has_gaps(tensor: torch.Tensor) -> bool:
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return span > tensor.numel()


def _check_pooling(sim: Simulation, args: Arguments, *, averages: bool = False) -> Arguments:
    pairs = list(zip(args[0].shape[-2:], args[1], strict=False))
    fixed_in = AVERAGE_POOLS_ANY_SIZE if averages else MAX_POOLS_ANY_SIZE
    if sim.release >= fixed_in or not all(given and wanted for given, wanted in pairs):
        return args
    shrinks = all(given >= wanted for given, wanted in pairs)
    if not shrinks and any(given > wanted for given, wanted in pairs):
        text = "Input height and width must both be greater than, or equal to, or lesser than output height and width"
    elif averages and any(max(pair) % min(pair) for pair in pairs):
        larger, smaller = ("input", "output") if shrinks else ("output", "input")
        text = (
            f"{larger} sizes must be divisible by {smaller} sizes. Non-divisible input sizes are not implemented on "
            "MPS device yet. For now, you can manually transfer tensor to cpu in this case. Please refer to "
            "[this issue](https://github.com/pytorch/pytorch/issues/96056)"
        )
    else:
        return args
    fix = "Choose an output size that divides the input's, or pool on the CPU."
    sim.faults.refuse("unsupported-operation", NotImplementedError(f"Adaptive pool MPS: {text}"), fix)
    return args


def _check_linear(sim: Simulation, args: Arguments) -> Arguments:
    for tensor, what in zip(args, ("inputs", "weights", "bias"), strict=False):
        if tensor is not None and not _is_float(tensor):
            error = RuntimeError(f"MPS device does not support linear for non-float {what}")
            sim.faults.refuse("operand-dtype", error, _TO_FLOAT)
            return _convert_to_float(args)
    return args


def _check_convolution(sim: Simulation, args: Arguments) -> Arguments:
    if _is_float(args[0]):
        return args
    sim.faults.refuse("operand-dtype", RuntimeError("Convolution is supported only for Floating types"), _TO_FLOAT)
    return _convert_to_float(args)


def _is_float(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _convert_to_float(args: Arguments) -> Arguments:
    return tuple(arg.float() if isinstance(arg, torch.Tensor) and not _is_float(arg) else arg for arg in args)


_check_average_pooling = partial(_check_pooling, averages=True)

#: The check for each operator, by the name that its in-place and ``out=`` forms share.
MPS_CHECKS: dict[str, Check] = {
    "_adaptive_avg_pool2d": _check_average_pooling,
    "adaptive_avg_pool2d": _check_average_pooling,
    "adaptive_max_pool2d": _check_pooling,
    "convolution": _check_convolution,
    "linear": _check_linear,
}
RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")


def forbid_backward(sim: Simulation, results: Iterable[torch.Tensor]) -> None:
    """Refuse a backward pass through the results of an RNN in eval mode, as cuDNN does."""
    error = RuntimeError("cudnn RNN backward can only be called in training mode")

    def refuse(gradient: torch.Tensor) -> None:
        sim.faults.refuse("unsupported-operation", error, "Call .train() on the RNN before its forward pass.")

    for result in results:
        if result.requires_grad:
            result.register_hook(refuse)
