"""Patches for saving, copying and sending device tensors, all of which rely on torch's storage class."""

from __future__ import annotations

import pickle
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

from torchrl_devicekit.processes.pickling import Call
from torchrl_devicekit.testing.device import memory, state
from torchrl_devicekit.testing.device.memory import CARRIER, true_storage_device, view_bytes
from torchrl_devicekit.testing.device.patches import Patches

_Storage: Any = torch.UntypedStorage


def _on_device(storage: torch.UntypedStorage) -> bool:
    return true_storage_device(storage) == CARRIER


def install(patches: Patches, sim: state.Simulation) -> None:
    original = {name: getattr(_Storage, name) for name in ("to", "clone", "is_shared", "_write_file", "_set_from_file")}
    if torch.__version__ < "2.13":
        _keep_saved_storages(patches)
    if sim.kind == "cuda" or sim.faults.log is not None:
        for cls in (torch.Tensor, torch.nn.Parameter):
            patches.set_item(ForkingPickler._extra_reducers, cls, _reduce_tensor)  # type: ignore[attr-defined]

    def to(self: torch.UntypedStorage, *, device: object, non_blocking: bool = False) -> Any:
        __tracebackhide__ = True
        if memory.to_carrier(device) != CARRIER:
            return original["to"](self, device=device, non_blocking=non_blocking)
        return self if _on_device(self) else view_bytes(self).to(CARRIER, non_blocking=non_blocking).untyped_storage()

    def to_simulated(self: torch.UntypedStorage, device: object = None, non_blocking: bool = False) -> Any:
        return to(self, device=sim.device if device is None else device, non_blocking=non_blocking)

    def clone(self: torch.UntypedStorage) -> Any:
        # By a kernel, which a CUDA graph captures.
        return memory.adopt(view_bytes(self)).clone().untyped_storage() if _on_device(self) else original["clone"](self)

    def is_shared(self: torch.UntypedStorage) -> bool:
        return sim.kind == "cuda" if _on_device(self) else original["is_shared"](self)

    def write_file(self: torch.UntypedStorage, *args: Any) -> Any:
        return original["_write_file"](self.cpu() if _on_device(self) else self, *args)

    def set_from_file(self: Any, *args: Any) -> Any:
        original["_set_from_file"](self.host.untyped_storage() if _on_device(self) else self, *args)
        return self

    patches.set(
        _Storage,
        device=property(lambda self: sim.device if _on_device(self) else true_storage_device(self)),
        to=to,
        clone=clone,
        is_shared=is_shared,
        _write_file=write_file,
        _set_from_file=set_from_file,
        **{sim.kind: to_simulated},
    )


def _keep_saved_storages(patches: Patches) -> None:
    """``torch.save`` leaves its storages in a garbage cycle, and torch before 2.13 then clears their attributes.

    That would free the memory of a tensor that is still in use, so they stay referenced until the simulation ends.
    """
    location_tag, saved = torch.serialization.location_tag, {}

    def keep_and_tag(storage: Any) -> str:
        if isinstance(storage, torch.UntypedStorage) and _on_device(storage):
            saved[id(storage)] = storage
        return location_tag(storage)

    patches.set(torch.serialization, location_tag=keep_and_tag)


def _reduce_tensor(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Shared host memory stands in for CUDA's IPC handles."""
    if not memory.on_device(tensor) or not tensor.is_leaf:
        return torch.multiprocessing.reductions.reduce_tensor(tensor)
    host: Any = memory.host_view(tensor)
    if state.current is not None and state.current.kind == "mps":  # Only a run that keeps going comes here.
        error = RuntimeError("_share_filename_: only available on CPU")
        state.current.faults.refuse("unshareable", error, "Send its .cpu(): processes cannot share MPS tensors.")
        host = Call(pickle.loads, pickle.dumps(host))  # By value.
    return _rebuild_tensor, (type(tensor), host, tensor.requires_grad)


def _rebuild_tensor(cls: type, host: torch.Tensor, requires_grad: bool) -> torch.Tensor:
    tensor = memory.adopt(host)
    return cls(tensor, requires_grad) if cls is torch.nn.Parameter else tensor.requires_grad_(requires_grad)
