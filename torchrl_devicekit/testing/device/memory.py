"""What a device tensor is: a plain tensor whose storage is host memory under another device's name.

Torch's C++ sees these tensors on ``lazy:0``, which we call the carrier. It is the one device besides the CPU for which
every torch build has a device guard, and for which autograd needs no streams. ``tensor_api`` makes Python report
``mps:0`` or ``cuda:0`` in its place.

They dispatch on the HPU key. That key has no kernels of its own and, unlike Lazy, lets ``.data =`` move a parameter to
or from the CPU. Each storage holds the CPU tensor that owns its memory, so views, version counters and Parameters work
as they always do.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from torchrl_devicekit.testing.device import hazards, refusals, state

__tracebackhide__ = True

CARRIER = torch.device("lazy", 0)
DISPATCH_KEY = "HPU"
CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)

# These two touch only metadata, so their CPU kernels serve for any device.
_alias = torch.ops.aten.alias.default._handle.redispatch_boxed
_set_storage = torch.ops.aten.set_.source_Storage_storage_offset._handle.redispatch_boxed

true_device = torch._C.TensorBase.device.__get__
true_storage_device = torch._C.StorageBase.device.__get__  # type: ignore[attr-defined]
storage_of = torch._C.TensorBase.untyped_storage


class _Seed(torch.Tensor):
    """A wrapper subclass is the only way that Python has to a first tensor on a device without an allocator."""

    __torch_dispatch__ = classmethod(lambda *_: NotImplemented)  # type: ignore[assignment]


@functools.cache
def _make_blank(dtype: torch.dtype, inference: bool) -> torch.Tensor:
    with torch.inference_mode(inference), torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        seed = torch.Tensor._make_wrapper_subclass(_Seed, (0,), dtype=dtype, device=CARRIER)
        backend = torch.device(DISPATCH_KEY.lower())
        return torch.Tensor._make_subclass(torch.Tensor, _alias(CPU_KEYS, seed), device_for_backend_keys=backend)


def on_device(tensor: torch.Tensor) -> bool:
    device = true_device(tensor)
    # A torch function mode, such as a default device, hands the question to the patched property.
    return device == CARRIER or (state.current is not None and device == state.current.device)


def adopt_storage(host: torch.Tensor) -> torch.UntypedStorage:
    """Return a device storage over the memory of ``host``."""
    sim = state.current
    if sim is not None:
        refusals.check_process(sim)
        sim.used = True
    memory = storage_of(host)
    storage: Any = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), CARRIER, memory.nbytes())
    storage.host = host
    return storage


def adopt(host: torch.Tensor) -> torch.Tensor:
    """Return a device tensor over the memory of ``host``, which the caller must not use again."""
    refusals.check_layout(host)
    sim = state.current
    if sim is not None and sim.kind == "mps":
        hazards.check_dimensions(sim, host)
        if (dtype := refusals.require_dtype(sim, host.dtype)) is not host.dtype:
            host = host.to(dtype)
    tensor = _alias(CPU_KEYS, _make_blank(host.dtype, torch.is_inference_mode_enabled()))
    _set_storage(CPU_KEYS, tensor, adopt_storage(host), host.storage_offset(), host.shape, host.stride())
    if host.is_conj():
        torch._C._set_conj(tensor, True)
    return tensor


def host_view(tensor: torch.Tensor) -> torch.Tensor:
    """Return the CPU tensor that shares the memory and the layout of a device tensor."""
    owner = storage_of(tensor).host  # type: ignore[attr-defined]
    if owner.dtype is tensor.dtype and not owner.is_conj():
        view = owner.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    else:
        view = torch.empty(0, dtype=tensor.dtype, device="cpu")
        view.set_(storage_of(owner), tensor.storage_offset(), tensor.shape, tensor.stride())
    if tensor.is_conj():
        torch._C._set_conj(view, True)
    if tensor.is_neg():
        torch._C._set_neg(view, True)
    return view


def copy_layout(tensor: torch.Tensor, view: torch.Tensor) -> None:
    """Give a device tensor the layout of its host view, which a kernel may have resized."""
    if tensor.shape != view.shape or tensor.stride() != view.stride():
        storage = storage_of(tensor)
        if storage.nbytes() != storage_of(view).nbytes():
            storage = adopt_storage(view)
        _set_storage(CPU_KEYS, tensor, storage, view.storage_offset(), view.shape, view.stride())


def view_bytes(storage: Any) -> torch.Tensor:
    """Return the memory of a host or device storage as a CPU tensor of bytes."""
    if true_storage_device(storage) == CARRIER:
        storage = storage_of(storage.host)
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)


def pin(tensor: torch.Tensor) -> torch.Tensor:
    storage_of(tensor).simulated_pin = True  # type: ignore[attr-defined]
    return tensor


def is_pinned(tensor: torch.Tensor) -> bool:
    return torch._C._has_storage(tensor) and hasattr(storage_of(tensor), "simulated_pin")


def to_carrier(device: Any) -> Any:
    """Return ``CARRIER`` if ``device`` names the simulated device, and otherwise ``device`` as it is."""
    sim = state.current
    if sim is None:
        return device
    if type(device) is int:
        parsed = torch.device(sim.kind, device)
    elif isinstance(device, (str, torch.device)):
        parsed = torch.device(device)
    else:
        return device
    if parsed.type == sim.kind:
        refusals.check_index(sim, parsed.index)
    elif (sim.kind, parsed.type) == ("mps", "cuda") and sim.faults.log is not None:
        fix = "Take the device from torchrl_devicekit.detect_device(): a Mac has no CUDA."
        sim.faults.refuse("absent-device", AssertionError("Torch not compiled with CUDA enabled"), fix)
    else:
        return device
    return CARRIER
