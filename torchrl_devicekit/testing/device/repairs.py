"""Keeping going after a fault. Kernels mend most faults themselves; this has what must be done above them."""

from __future__ import annotations

import threading
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from torchrl_devicekit.testing.device import memory, rules, state
from torchrl_devicekit.testing.device.faults import FaultLog, fault_of
from torchrl_devicekit.testing.device.patches import Patches


def install(patches: Patches, sim: state.Simulation, log: FaultLog) -> None:
    """Have ``sim`` write its faults to ``log`` and mend them."""
    sim.faults.log = log
    patches.enter_context(_MoveAndRetry(sim))
    sim.retrying_thread = threading.current_thread()
    if sim.kind == "mps":
        _stand_in_for_cuda(patches, sim)
        _narrow_what_is_loaded(patches)


def _stand_in_for_cuda(patches: Patches, sim: state.Simulation) -> None:
    """The ways to CUDA that pass no ``device=`` to a tensor. Naming it to ``to_carrier`` notes the fault."""
    restore = torch.serialization.default_restore_location

    def restore_location(storage: Any, location: str) -> Any:
        if location.startswith("cuda"):
            memory.to_carrier(location)
            location = sim.kind
        return restore(storage, location)

    def current_device() -> int:
        memory.to_carrier("cuda")
        return 0

    def set_device(device: Any) -> None:
        memory.to_carrier("cuda")

    def synchronize(device: Any = None) -> None:
        memory.to_carrier("cuda")
        torch.mps.synchronize()

    patches.set(torch.Tensor, cuda=lambda self, device=None, *args, **kwargs: self.to("cuda", *args, **kwargs))
    patches.set(torch.cuda, current_device=current_device, set_device=set_device, synchronize=synchronize)
    patches.set(torch.serialization, default_restore_location=restore_location)


def _narrow_what_is_loaded(patches: Patches) -> None:
    """``torch.load`` lays a tensor over bytes that are on the device already, which a narrowed dtype would misread."""
    rebuild: Any = torch._utils._rebuild_tensor

    def rebuild_tensor(storage: Any, *layout: Any) -> torch.Tensor:
        stored = storage._untyped_storage
        if storage.dtype in rules.dtypes("mps") or memory.true_storage_device(stored) != memory.CARRIER:
            return rebuild(storage, *layout)
        host = torch.empty(0, dtype=storage.dtype, device="cpu")
        return host.set_(memory.host_bytes(stored).untyped_storage(), *layout).to(memory.CARRIER)

    patches.set(torch._utils, _rebuild_tensor=rebuild_tensor)


class _MoveAndRetry(TorchFunctionMode):
    """Moves the host operands that a kernel cannot: those that need a gradient, and those that C++ refuses earlier."""

    def __init__(self, sim: state.Simulation) -> None:
        super().__init__()
        self.sim = sim

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        __tracebackhide__ = True
        try:
            return func(*args, **(kwargs or {}))
        except RuntimeError as error:
            fault = fault_of(error)
            if fault is not None and fault.code == "wrong-device":
                needs_gradient = True
            elif fault is None and "same device" in str(error) and str(memory.CARRIER) in str(error):
                needs_gradient = False
                refusal = RuntimeError(str(error).replace(str(memory.CARRIER), str(self.sim.device)))
                self.sim.faults.refuse("wrong-device", refusal, rules.MOVE_IT)
            else:
                raise
        named = {name: self._moved(value, needs_gradient) for name, value in (kwargs or {}).items()}
        return func(*self._moved(args, needs_gradient), **named)

    def _moved(self, value: Any, needs_gradient: bool) -> Any:
        __tracebackhide__ = True
        if type(value) in (list, tuple):
            return type(value)(self._moved(item, needs_gradient) for item in value)
        if not isinstance(value, torch.Tensor) or not value.is_cpu:
            return value
        if value.requires_grad or (value.is_floating_point() and not needs_gradient):
            return value.to(rules.holdable(self.sim, value.dtype)).to(memory.CARRIER)
        return value
