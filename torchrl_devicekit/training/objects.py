"""How each kind of object in a checkpoint is saved. A stock replay buffer is saved as its rows in use."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch.nn.parameter import is_lazy
from torchrl.checkpoint import GlobalRNGState
from torchrl.data import PrioritizedSampler, ReplayBuffer, TensorStorage

from torchrl_devicekit.compat import training_compat
from torchrl_devicekit.core.devices import HOST, list_available_devices
from torchrl_devicekit.core.libraries import get_library
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.state.values.tensors import TensorEncoder, copy_state


def save_part(part: Any) -> Any:
    """Return the state of an object, which may share its memory."""
    if isinstance(part, torch.Tensor):
        return part
    if is_stock_buffer(part):
        return save_buffer(part)
    if isinstance(part, GlobalRNGState) and "mps" in list_available_devices():
        return part.state_dict() | {"torch_mps": torch.mps.get_rng_state()}  # TorchRL has it only once it is seeded.
    return part.state_dict()


def load_part(part: Any, state: Any) -> None:
    """Give one object the state that :func:`save_part` gave."""
    if isinstance(part, torch.Tensor):
        if state.shape != part.shape:
            raise DeviceKitError(f"its shape is {tuple(state.shape)}, expected {tuple(part.shape)}")
        part.detach().copy_(state)
    elif is_stock_buffer(part):
        load_buffer(part, state)
    else:
        part.load_state_dict(_fit_generators(state) if isinstance(part, GlobalRNGState) else state)


def _fit_generators(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out the generators of the devices that this machine lacks, which TorchRL would refuse."""
    if "cpu" in saved:  # The tutorials of earlier releases saved one generator for each type of device.
        by_type = {kind: state if kind in ("cpu", "mps") else [state] for kind, state in saved.items()}
        saved = GlobalRNGState().state_dict() | {f"torch_{kind}": state for kind, state in by_type.items()}
    present = [f"torch_{kind}" for kind in list_available_devices()]
    state = {key: value for key, value in saved.items() if key in present or not key.startswith("torch_")}
    for kind in ("cuda", "xpu"):
        if (key := f"torch_{kind}") in state:
            state[key] = state[key][: torch.get_device_module(kind).device_count()]
    return state


def is_stock_buffer(part: object) -> bool:
    """Whether ``part`` is a buffer over a tensor storage, and neither has a ``state_dict`` of the user's."""
    if not isinstance(part, ReplayBuffer) or not isinstance(getattr(part, "storage", None), TensorStorage):
        return False
    return get_library(part.state_dict) == get_library(part.storage.state_dict) == "torchrl"


def save_buffer(buffer: ReplayBuffer) -> dict[str, Any]:
    """Return a copy of the buffer's state, on the host."""
    storage, sampler, generator = buffer.storage, buffer.sampler, training_compat.get_generator(buffer)
    with training_compat.lock_buffer(buffer):
        rows = storage.get(slice(None)) if len(storage) else None
        has_trees = isinstance(sampler, PrioritizedSampler)
        state = {
            "writer": buffer.writer.state_dict(),
            "sampler": training_compat.read_priorities(sampler, len(storage)) if has_trees else sampler.state_dict(),
            "transform": buffer.transform.state_dict(keep_vars=True),
            "generator": {} if generator is None else {generator.device.type: generator.get_state()},
            "held": TensorEncoder(storage.device).encode(training_compat.read_held_steps(buffer)),
            "marks": training_compat.read_marks(buffer),
            "slots": None if rows is None else training_compat.count_rows_and_slots(storage, rows)[1],
        }
        return {"rows": TensorEncoder(storage.device).encode(rows), **copy_state(state, HOST, plain=True)}


def load_buffer(buffer: ReplayBuffer, state: Mapping[str, Any]) -> None:
    """Load what :func:`save_buffer` gave. Format 1 of the SAC tutorial has only the rows, writer and sampler."""
    storage, sampler, generator = buffer.storage, buffer.sampler, training_compat.get_generator(buffer)
    if "rows" not in state:  # The user has saved buffer.state_dict().
        training_compat.allocate_for(storage, state)
        return buffer.load_state_dict(state)
    encoder = TensorEncoder(HOST if storage.device == "auto" else storage.device)
    training_compat.drop_prefetched(buffer)
    with training_compat.lock_buffer(buffer):
        buffer.empty()
        if state["rows"]:
            _write_rows(storage, encoder, state["rows"], state.get("slots"))
        training_compat.write_marks(buffer, *state.get("marks", [None]))
        buffer.writer.load_state_dict(state["writer"])
        if isinstance(sampler, PrioritizedSampler):
            training_compat.write_priorities(sampler, storage, state["sampler"])
        else:
            sampler.load_state_dict(state["sampler"])
        _load_transform(buffer, state.get("transform", {}))
        if "held" in state:
            training_compat.write_held_steps(buffer, encoder.decode(state["held"]))
        if generator is not None and generator.device.type in state.get("generator", {}):
            generator.set_state(state["generator"][generator.device.type])


def _write_rows(storage: TensorStorage, encoder: TensorEncoder, saved: Any, saved_slots: int | None) -> None:
    if isinstance(saved, dict):  # Format 1 of the SAC tutorial.
        rows = TensorDict.from_dict(saved, auto_batch_size=True, batch_dims=1).to(encoder.device)
    else:
        rows = encoder.decode(saved)
    count, slots = training_compat.count_rows_and_slots(storage, rows)
    if saved_slots not in (None, slots) and count >= min(slots, saved_slots):  # The writer's place would be wrong.
        raise DeviceKitError(f"it has {count} rows in a storage for {saved_slots}, but this storage is for {slots}")
    storage.set(slice(0, count), rows)
    if isinstance(rows, TensorDictBase):
        found, expected = (set(each.keys(True, True)) for each in (rows, storage.get(slice(0, 1))))
        if found != expected:
            raise DeviceKitError(f"only one of the saved rows and the storage has the keys {found ^ expected}")


def _load_transform(buffer: ReplayBuffer, saved: Mapping[str, Any]) -> None:
    """Buffers that have no shape yet, as those of ``CatFrames``, are not saved."""
    missing, unexpected = buffer.transform.load_state_dict(saved, strict=False)
    lazy = {name for name, value in buffer.transform.named_buffers() if is_lazy(value)}
    if different := {*missing, *unexpected} - lazy:
        raise DeviceKitError(f"only one of the saved transforms and the buffer's has {sorted(different)}")
