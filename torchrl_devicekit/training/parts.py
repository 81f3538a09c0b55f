"""The objects of a checkpoint: how each kind is saved, and how they are restored together."""

from __future__ import annotations

import contextlib
import copy
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.checkpoint import GlobalRNGState

from torchrl_devicekit.core.devices import HOST, list_available_devices
from torchrl_devicekit.errors import DeviceKitError, StateError
from torchrl_devicekit.state.values.tensors import copy_state
from torchrl_devicekit.training import buffers

_ABSENT = object()


def save_parts(value: Any, name: str = "") -> Any:
    """Return ``value`` with each object in it replaced by its state, and each NumPy scalar by a number."""
    if isinstance(value, np.generic):
        return value.item()
    try:
        value = save_part(value)
    except Exception as error:
        raise DeviceKitError(f"state{name}, a {type(value).__name__}, cannot be saved: {error!r}") from error
    if isinstance(value, Mapping):
        result = copy.copy(value) if isinstance(value, dict) else {}  # A state dict has attributes too.
        result.clear()
        for key, item in value.items():
            result[save_parts(key)] = save_parts(item, f"{name}[{key!r}]")
        return result
    if type(value) in (list, tuple, set):
        return type(value)(save_parts(item, f"{name}[{index}]") for index, item in enumerate(value))
    return value


def restore_parts(parts: Mapping[str, Any], saved: Mapping[str, Any], path: object) -> None:
    """Restore all of ``parts``, or none. Generators come last, since loading another part may draw from them."""
    matches = sorted(_match(parts, saved, ""), key=lambda match: isinstance(match[1], GlobalRNGState))
    if absent := [name for name, _, state in matches if state is _ABSENT]:
        raise StateError(f"{path} lacks {', '.join(absent)}; it has {list(saved)}. Leave that out of into.")
    previous = []
    for name, part, state in matches:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # They would speak of a save that the user has not asked for.
                previous.append((part, copy_state(save_part(part), HOST)))
            load_part(part, state)
        except Exception as error:
            for each, before in reversed(previous):
                with contextlib.suppress(Exception):  # A lazy module cannot lose its shapes again.
                    load_part(each, before)
            raise StateError(
                f"{name} of the checkpoint {path} does not fit this {type(part).__name__}: {error}\n"
                "Build it as in the run that saved it."
            ) from error


def save_part(part: Any) -> Any:
    """Return the state of an object, which may share its memory. A value that has no state is returned as it is."""
    if isinstance(part, TensorDictBase):
        return part.to_dict()
    if buffers.is_stock_buffer(part):
        return buffers.save_buffer(part)
    if isinstance(part, GlobalRNGState) and "mps" in list_available_devices():
        return part.state_dict() | {"torch_mps": torch.mps.get_rng_state()}  # TorchRL has it only once it is seeded.
    return part.state_dict() if _has_state(part) else part


def load_part(part: Any, state: Any) -> None:
    """Give one object the state that :func:`save_part` gave."""
    if isinstance(part, torch.Tensor):
        if state.shape != part.shape:
            raise DeviceKitError(f"its shape is {tuple(state.shape)}, expected {tuple(part.shape)}")
        part.detach().copy_(state)
    elif buffers.is_stock_buffer(part):
        buffers.load_buffer(part, state)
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


def _has_state(value: object) -> bool:
    """A TensorDict has a ``state_dict`` too, but is saved and restored as the mapping that it is."""
    return callable(getattr(value, "state_dict", None)) and not isinstance(value, (type, TensorDictBase))


def _match(part: Any, saved: Any, name: str) -> Iterator[tuple[str, Any, Any]]:
    """Yield the name of each object, as ``['agent']['policy']``, the object, and its saved state."""
    if _has_state(part) or isinstance(part, torch.Tensor):
        yield name, part, saved
    elif isinstance(part, (Mapping, list, tuple)):
        states = saved if isinstance(saved, Mapping) else dict(enumerate(saved)) if type(saved) in (list, tuple) else {}
        for key, item in part.items() if isinstance(part, Mapping) else enumerate(part):
            yield from _match(item, states.get(key, _ABSENT), f"{name}[{key!r}]")
    elif part is not None:
        raise DeviceKitError(
            f"into{name} is {part!r:.60}, expected a tensor or an object with a state_dict. "
            "Leave it out, and read it from what load returns."
        )
