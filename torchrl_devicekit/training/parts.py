"""Finds the objects in a checkpoint's state, and restores them together. Plain data needs no TorchRL."""

from __future__ import annotations

import contextlib
import copy
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from torchrl_devicekit.core.devices import HOST
from torchrl_devicekit.errors import DeviceKitError, StateError
from torchrl_devicekit.state.values.tensors import copy_state

_ABSENT = object()


def save_parts(value: Any, name: str = "") -> Any:
    """Return ``value`` with each object in it replaced by its state, and each NumPy scalar by a number."""
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, TensorDictBase):
        value = value.to_dict()
    elif _has_state(value):
        from torchrl_devicekit.training.objects import save_part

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
    from torchrl_devicekit.training.objects import GlobalRNGState, load_part, save_part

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
