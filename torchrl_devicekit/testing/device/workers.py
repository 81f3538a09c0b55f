"""Other processes: children that are not plain forks join the simulation, and CUDA tensors can be sent to them."""

from __future__ import annotations

import multiprocessing.spawn
import pickle
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

from torchrl_devicekit.processes.pickling import Call
from torchrl_devicekit.testing.device import memory, state
from torchrl_devicekit.testing.device.patches import Patches


def install(patches: Patches, sim: state.Simulation, join: Callable[..., None]) -> None:
    """Have each child call `join(kind, log)` before it imports the main module or unpickles its work."""
    original = multiprocessing.spawn.get_preparation_data

    def get_preparation_data(name: str) -> dict[str, Any]:
        return {**original(name), "devicekit_simulation": Call(join, sim.kind, sim.faults.log)}

    patches.set(multiprocessing.spawn, get_preparation_data=get_preparation_data)
    if sim.kind == "cuda" or sim.faults.log is not None:
        reducers = ForkingPickler._extra_reducers  # type: ignore[attr-defined]
        for cls in (torch.Tensor, torch.nn.Parameter):
            patches.set_item(reducers, cls, _reduce_tensor)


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
