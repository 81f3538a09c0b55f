"""The device's kernels: each checks the backend's rules, then runs the CPU's kernel on the same memory."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_map

from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.testing.device import hazards, locations, memory, operators, refusals, state, transfers
from torchrl_devicekit.testing.device.capture import Capture
from torchrl_devicekit.testing.device.memory import CARRIER, CPU_KEYS, adopt, host_view, true_device

__tracebackhide__ = True

Kernel = Callable[..., Any]

_CPU = torch.device("cpu")
_NOTHING = contextlib.nullcontext()
#: Each device operand of a call, with its host view.
_Views = list[tuple[Tensor, Tensor]]
_KEYS_WITH_A_CPU_KERNEL = ("CPU", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")

# These keep torch's generic kernels. They alias their input without saying so, ignore an operand's device, or keep
# their lengths on the host.
_GENERIC = (
    *("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "lift", "is_same_size", "is_pinned", "copy"),
    *("_has_same_storage_numel", "_pack_padded_sequence", "resize_as", "_pin_memory"),
)
_ALLOCATING = ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")


def _run(op: OpOverload, waits: bool, /, *args: Any, **kwargs: Any) -> Any:
    """Run the CPU's kernel of ``op`` on the device tensors' memory. ``waits`` says that the host needs the result."""
    sim = state.current
    views: _Views = []
    host_operands: list[Tensor] = []
    host_args = _to_host(args, views, host_operands)
    host_kwargs = dict(zip(kwargs, _to_host(kwargs.values(), views, host_operands), strict=True)) if kwargs else kwargs
    stays = True
    if kwargs:
        if kwargs.get("device") is not None:
            stays = memory.to_carrier(kwargs["device"]) == CARRIER
            if stays:
                host_kwargs["device"] = _CPU
        if stays and kwargs.get("pin_memory"):
            raise RuntimeError("Only dense CPU tensors can be pinned")
        if sim is not None and stays and kwargs.get("generator") is not None:
            refusals.check_generator(sim, kwargs["generator"])
    if sim is not None:
        if host_operands and views:
            operands = list(_iter_operands(op, args, kwargs))
            if refusals.check_mixed(sim, op, operands):
                return _run_moved(op, waits, operands, args, kwargs)
            hazards.check_host_scalars(sim, refusals.get_family(op), host_operands)
        if waits:
            sim.wait()
    if sim is not None and stays and _queues_a_kernel(op, sim.kind):
        if sim.capture is not None:
            return _to_device(_capture(sim.capture, op, host_args, host_kwargs, host_operands), views)
        sim.record(operators=1)
    result = op._op(*host_args, **host_kwargs)
    return _to_device(result, views) if stays else result


def _capture(
    capture: Capture, op: OpOverload, args: list[Any], kwargs: dict[str, Any], host_operands: list[Tensor]
) -> Any:
    """Add the CPU's kernel of ``op`` to a CUDA graph. A 0-dim host operand keeps the value that it has now."""
    name = refusals.get_family(op)
    frozen = {id(operand): operand.detach().clone() for operand in host_operands}
    fills_from_device = name == "masked_fill" and isinstance(args[2], Tensor) and id(args[2]) not in frozen
    if fills_from_device or name == "_linalg_check_errors":  # CUDA's kernels call item() for these.
        capture.refuse_wait()
    # Indexing uploads even a 0-dim value, unless it can become masked_fill_.
    is_indexed = name in refusals.INDEXING and any(i is not None and i.dtype != torch.bool for i in args[1])
    if any(is_indexed or operand.dim() for operand in host_operands):
        capture.refuse_pageable_copy()
    args, kwargs = tree_map(lambda value: frozen.get(id(value), value), (args, kwargs))
    # The schemas of batch norm do not say that it writes its running statistics.
    written = [each.tensor for each in _iter_operands(op, args, kwargs) if each.is_written or "batch_norm" in name]
    generators = (value for value in (*args, *kwargs.values()) if isinstance(value, torch.Generator))
    generator = next(generators, torch.default_generator) if torch.Tag.nondeterministic_seeded in op.tags else None
    return capture.add(partial(op._op, *args, **kwargs), written, generator)


@cache
def _queues_a_kernel(op: OpOverload, kind: str) -> bool:
    """Whether ``op`` counts in ``Counts.operators``: it computes, and does so on the device."""
    falls_back = kind == "mps" and op.name().removeprefix("aten::") in operators.list_missing()
    return not falls_back and refusals.get_family(op) not in (*_ALLOCATING, "resize", "_local_scalar_dense")


def _run_moved(op: OpOverload, waits: bool, operands: list[refusals.Operand], args: Any, kwargs: Any) -> Any:
    """Run ``op`` with all of its operands on the device, or on the host if it writes there."""
    on_host = any(operand.is_written and not operand.on_device for operand in operands)
    # A derivative gets the operands of the forward pass, which has reported any float64 among them already.
    repeats = state.current is not None and state.current.kind == "mps" and locations.called_by_autograd()

    def move(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        downcasts = repeats and value.dtype is torch.float64 and not memory.on_device(value)
        return (value.float() if downcasts else value).to(_CPU if on_host else CARRIER)

    run = op if on_host else partial(_run, op, waits)
    return run(*tree_map(move, args), **tree_map(move, kwargs))


def _to_host(values: Iterable[object], views: _Views, host_operands: list[Tensor]) -> list[Any]:
    converted = []
    for value in values:
        if isinstance(value, Tensor):
            if true_device(value) == CARRIER:
                views.append((value, host_view(value)))
                value = views[-1][1]
            else:
                host_operands.append(value)
        elif type(value) is list and value and type(value[0]) is not int:
            value = _to_host(value, views, host_operands)
        converted.append(value)
    return converted


def _to_device(result: object, views: _Views) -> object:
    if isinstance(result, (tuple, list)):
        return type(result)(_to_device(part, views) for part in result)
    if not isinstance(result, Tensor):
        return result
    for tensor, view in views:
        if result is view:
            memory.copy_layout(tensor, view)
            return tensor
    return adopt(result)


def _iter_operands(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[refusals.Operand]:
    for position, argument in enumerate(op._schema.arguments):
        value = args[position] if position < len(args) else kwargs.get(argument.name)
        for tensor in value if isinstance(value, list) else (value,):
            if isinstance(tensor, Tensor):
                yield refusals.Operand(argument, tensor, memory.on_device(tensor))


def _run_indexing(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    """Run an indexing operator. The host waits for a mask on the device, and host indices count as uploads."""
    indices = [index for index in args[1] if index is not None]
    if not memory.on_device(args[0]) and len(args) > 2:
        if state.current is not None:
            refusals.check_mixed(state.current, op, list(_iter_operands(op, args, kwargs)))
        on_host = [index if index is None else index.cpu() for index in args[1]]
        return op(args[0], on_host, args[2].cpu(), *args[3:], **kwargs)
    masks = [index for index in indices if index.dtype in (torch.bool, torch.uint8) and memory.on_device(index)]
    # ``x[mask] = number`` becomes masked_fill_, which needs no positions.
    fills = len(indices) == 1 and len(args) > 2 and args[2].numel() == 1 and not any(args[3:4])
    result = _run(op, bool(masks) and not fills, *args, **kwargs)
    if state.current is not None:
        for index in indices:
            if not memory.on_device(index):
                state.current.record(uploads=1, bytes_up=index.nbytes)
    return result


def _run_repeat_interleave(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    return _run(op, kwargs.get("output_size") is None, *args, **kwargs)


def _run_missing(op: OpOverload, lacking: str, kernel: Kernel, /, *args: Any, **kwargs: Any) -> Any:
    """Run ``op``, for which MPS is ``lacking`` an operator. A fallback to the CPU counts its transfers."""
    sim = state.current
    if sim is None or sim.kind != "mps":
        return kernel(*args, **kwargs)
    operators.fall_back(sim, lacking, args)
    inputs = [operand.tensor for operand in _iter_operands(op, args, kwargs) if operand.on_device]
    sim.record(downloads=len(inputs), bytes_down=sum(tensor.nbytes for tensor in inputs))
    if inputs:
        sim.wait()
    result = kernel(*args, **kwargs)
    outputs = [part for part in (result if isinstance(result, (tuple, list)) else [result]) if type(part) is Tensor]
    sim.record(uploads=len(outputs), bytes_up=sum(tensor.nbytes for tensor in outputs))
    return result


def _one_hot(indices: Tensor, num_classes: int = -1) -> Tensor:
    """Run ``one_hot`` without a wait. Torch's generic kernel downloads the indices, except on CUDA and MPS."""
    return _run(torch.ops.aten.one_hot.default, num_classes == -1, indices, num_classes)


def _set_empty(tensor: Tensor) -> Tensor:
    return tensor.set_(memory.adopt_storage(torch.empty(0, dtype=tensor.dtype, device="cpu")))


def _list_composites() -> dict[OpOverload, Kernel]:
    """Return kernels, above autograd, for operators that torch would split here but that a real backend runs whole."""
    aten: Any = torch.ops.aten
    linear = partial(_run_checked, hazards.MPS_CHECKS["linear"], partial(_decompose, aten.linear.default))
    recurrent = [getattr(getattr(aten, name), form) for name in hazards.RECURRENT for form in ("input", "data")]
    with_tolerances = [aten.linalg_pinv.atol_rtol_float, aten.linalg_matrix_rank.atol_rtol_float]
    composites: dict[OpOverload, Kernel] = {op: partial(_run_recurrent, op) for op in recurrent}
    return composites | {op: partial(_run_upcasting, op) for op in with_tolerances} | {aten.linear.default: linear}


def _run_checked(check: hazards.Check, kernel: Kernel, /, *args: Any, **kwargs: Any) -> Any:
    """Run ``kernel``. On MPS its arguments first go through ``check``, one of ``hazards.MPS_CHECKS``."""
    sim = state.current
    return kernel(*(check(sim, args) if sim is not None and sim.kind == "mps" else args), **kwargs)


def _decompose(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    """Run torch's C++ decomposition of ``op``. ``op.decompose`` would prefer the compiler's Python version."""
    return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def _run_recurrent(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    results = _decompose(op, *args, **kwargs)
    training = args[[argument.name for argument in op._schema.arguments].index("train")]
    if state.current is not None and state.current.kind == "cuda" and not training and torch.backends.cudnn.enabled:
        hazards.forbid_backward(state.current, results)
    return results


def _run_upcasting(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    token = refusals.upcasting.set(True)
    try:
        return _decompose(op, *args, **kwargs)
    finally:
        refusals.upcasting.reset(token)


def _choose_kernel(op: OpOverload) -> Kernel | None:
    """Return the kernel of ``op`` for device tensors, or ``None`` to keep torch's generic one."""
    name = refusals.get_family(op)
    special: dict[str, Kernel] = {
        "aten::copy_": transfers.copy_,
        "aten::_to_copy": transfers.to_copy,
        "aten::one_hot": _one_hot,
        "aten::set_": _set_empty,
        "aten::_efficientzerotensor": partial(_run, torch.ops.aten.zeros.default, False),  # It has no memory.
    }
    if op.name() in special:
        return special[op.name()]
    if name in _GENERIC or name.startswith("_foreach_") or not _has_kernel(op, *_KEYS_WITH_A_CPU_KERNEL):
        return None
    if _is_metadata_only(op):
        return partial(op._handle.redispatch_boxed, CPU_KEYS) if _has_kernel(op, "CPU") else None
    if name in refusals.INDEXING:
        return partial(_run_indexing, op)
    if name == "repeat_interleave":
        return partial(_run_repeat_interleave, op)
    kernel = partial(_run, op, name in refusals.WAITING)
    if lacking := operators.list_missing().get(op.name().removeprefix("aten::")):
        return partial(_run_missing, op, lacking, kernel)
    if name in hazards.MPS_CHECKS:
        return partial(_run_checked, hazards.MPS_CHECKS[name], kernel)
    return kernel


def _is_metadata_only(op: OpOverload) -> bool:
    """Whether ``op`` touches a tensor's metadata and not its values."""
    name = refusals.get_family(op)
    return op.is_view or name in ("set", "is_set_to") or (torch.Tag.inplace_view in op.tags and name != "resize")


def _launch(kernel: Kernel, queues_work: bool, /, *args: Any, **kwargs: Any) -> Any:
    """Enter a kernel from torch. An error keeps only this frame of ours, since a real kernel leaves none."""
    sim = state.current
    try:
        # A scripted function calls its operators with torch function modes still on.
        with torch._C.DisableTorchFunction(), sim.in_use if sim is not None and queues_work else _NOTHING:
            return kernel(*args, **kwargs)
    except (TypeError, RuntimeError, IndexError, DeviceKitError) as error:
        raise error.with_traceback(None)  # noqa: B904


def _has_kernel(op: OpOverload, *keys: str) -> bool:
    return any(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key) for key in keys)


@cache
def _list_kernels() -> dict[OpOverload, Kernel]:
    kernels: dict[OpOverload, Kernel] = {}
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, full_name = qualified.partition("::")
        if namespace == "aten":
            name, _, overload = full_name.partition(".")
            op = getattr(getattr(torch.ops.aten, name), overload or "default")
            if (kernel := _choose_kernel(op)) is not None:
                queues_work = not _is_metadata_only(op) and name not in _ALLOCATING
                kernels[op] = partial(_launch, kernel, queues_work)
    return kernels


@cache
def _list_factories() -> list[OpOverload]:
    """Return the operators whose kernel a ``device=`` argument selects."""
    return [op for op in _list_kernels() if any(a.name == "device" and a.kwarg_only for a in op._schema.arguments)]


@cache
def register_operators() -> tuple[torch.library.Library, ...]:
    """Register the kernels for the life of the process, since device tensors may outlive their simulation."""
    aten = torch.library.Library("aten", "IMPL")
    for op, kernel in _list_kernels().items():
        aten.impl(op, kernel, memory.DISPATCH_KEY)
    for op, kernel in _list_composites().items():
        for key in (memory.DISPATCH_KEY, f"Autograd{memory.DISPATCH_KEY}"):
            aten.impl(op, partial(_launch, kernel, False), key)
    others = torch.library.Library("_", "IMPL")
    others.fallback(lambda op, *args, **kwargs: _launch(_run, True, op, False, *args, **kwargs), memory.DISPATCH_KEY)
    return aten, others


@cache
def run_self_test() -> None:
    """Raise if this torch has the names that the kernels use, but gives them another meaning."""
    with torch._C.DisableTorchFunction():
        tensor = torch.arange(4, device=CARRIER)
        tensor[2:].add_(1)
        if type(tensor) is not Tensor or not memory.on_device(tensor) or tensor.tolist() != [0, 1, 3, 4]:
            raise RuntimeError("a write through a view of a device tensor was lost")


def register_factories(library: torch.library.Library, kind: str) -> None:
    """Make ``device=kind`` produce device tensors for as long as ``library`` lives."""
    with warnings.catch_warnings():
        # A build for this kind of device has kernels already. They come back when the library is destroyed.
        warnings.filterwarnings("ignore", message="(?s).*Overriding a previously registered kernel")
        for key in (kind.upper(), "Lazy"):
            for op in _list_factories():
                library.impl(op, _list_kernels()[op], key, allow_override=True)
