"""Repairs for ``--keep-going`` that must be made above the kernels. The kernels repair all other faults themselves."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from torchrl_devicekit.testing.device import memory, refusals, state
from torchrl_devicekit.testing.device.faults import FaultLog, get_fault
from torchrl_devicekit.testing.device.patches import Patches

__tracebackhide__ = True


def install(patches: Patches, sim: state.Simulation, log: FaultLog) -> None:
    """Have ``sim`` write its faults to ``log`` and repair them."""
    sim.faults.log = log
    patches.enter_context(_MoveAndRetry(sim))
    sim.retrying_thread = threading.current_thread()
    if sim.kind == "mps":
        _redirect_cuda(patches, sim)
        _downcast_loaded_tensors(patches, sim)


def _redirect_cuda(patches: Patches, sim: state.Simulation) -> None:
    """Send ``.cuda()`` and the like to simulated MPS. Their calls to ``to_carrier`` log the fault."""
    restore = torch.serialization.default_restore_location

    def restore_location(storage: Any, location: str) -> Any:
        if location.startswith("cuda"):
            memory.to_carrier(location)
            location = sim.kind
        return restore(storage, location)

    def redirect(replacement: Callable[[], object], *args: object, **kwargs: object) -> object:
        memory.to_carrier("cuda")
        return replacement()

    patches.set(torch.Tensor, cuda=lambda self, device=None, *args, **kwargs: self.to("cuda", *args, **kwargs))
    patches.set(torch.cuda, current_device=partial(redirect, lambda: 0), set_device=partial(redirect, lambda: None))
    patches.set(torch.cuda, synchronize=partial(redirect, torch.mps.synchronize))
    patches.set(torch.serialization, default_restore_location=restore_location)


def _downcast_loaded_tensors(patches: Patches, sim: state.Simulation) -> None:
    """Downcast what ``torch.load`` builds. It uploads raw bytes first, which must still be read in their own dtype."""
    rebuild: Any = torch._utils._rebuild_tensor

    def rebuild_tensor(storage: Any, *layout: Any) -> torch.Tensor:
        stored = storage._untyped_storage
        if storage.dtype in refusals.list_dtypes(sim) or memory.true_storage_device(stored) != memory.CARRIER:
            return rebuild(storage, *layout)
        host = torch.empty(0, dtype=storage.dtype, device="cpu")
        return host.set_(memory.view_bytes(stored).untyped_storage(), *layout).to(memory.CARRIER)

    patches.set(torch._utils, _rebuild_tensor=rebuild_tensor)


class _MoveAndRetry(TorchFunctionMode):
    """Moves host operands and calls again, where a kernel cannot: they need a gradient, or C++ refuses first."""

    def __init__(self, sim: state.Simulation) -> None:
        super().__init__()
        self.sim = sim

    def __torch_function__(self, func: Callable[..., object], types: object, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return func(*args, **(kwargs or {}))
        except RuntimeError as error:
            fault = get_fault(error)
            if fault is not None and fault.code == "wrong-device":
                needs_gradient = True
            elif fault is None and "same device" in str(error) and str(memory.CARRIER) in str(error):
                needs_gradient = False
                refusal = RuntimeError(str(error).replace(str(memory.CARRIER), str(self.sim.device)))
                self.sim.faults.refuse("wrong-device", refusal, refusals.MOVE_FIX)
            else:
                raise
        named = {name: self._move(value, needs_gradient) for name, value in (kwargs or {}).items()}
        return func(*self._move(args, needs_gradient), **named)

    def _move(self, value: Any, needs_gradient: bool) -> Any:
        if type(value) in (list, tuple):
            return type(value)(self._move(item, needs_gradient) for item in value)
        if not isinstance(value, torch.Tensor) or not value.is_cpu:
            return value
        if value.requires_grad or (value.is_floating_point() and not needs_gradient):
            return value.to(refusals.require_dtype(self.sim, value.dtype)).to(memory.CARRIER)
        return value
