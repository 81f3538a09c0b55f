"""The digits of an env's float64 state that float32 does not show."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from torchrl_devicekit.core.dtypes import Key
from torchrl_devicekit.core.flat import as_key, as_path

#: By key, arrays or tensors.
Values = dict[Key, Any]

#: The dtypes whose values are rounded on their way out.
ROUNDED = (torch.float64, torch.complex128)


class ExactState:
    """State that lives in the data leaves as float32 and comes back so. Rounded at every step, it would drift or stall.

    This keeps what the env last gave. An element that comes back as it was shown is the env's own again, and any
    other is the caller's.
    """

    def __init__(self) -> None:
        self._latest: Values = {}
        #: What the last step started from, so that a second step from the same data starts there too.
        self._previous: Values = {}
        self._owner: int | None = None

    def of(self, env: object) -> ExactState:
        """This, unless it is another env's. TorchRL's clones of a transform share it, in its env and in others."""
        state = self if self._owner in (None, id(env)) else ExactState()
        state._owner = id(env)
        return state

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_owner": None}

    def keep(self, keys: Iterable[Key], outputs: Any, reset_inputs: Any = None) -> None:
        """Note the state in a step's or a reset's ``outputs``; of a partial reset, only that of the envs it marks."""
        for key in keys:
            if (value := outputs.get(key, None)) is None:
                continue
            mask, old = None if reset_inputs is None else _reset_mask(key, reset_inputs), self._latest.get(key)
            if mask is not None and old is not None and old.shape == value.shape:
                value, mask = _tensor(value), _tensor(mask).any(-1)
                mask = mask.reshape(*mask.shape, *[1] * (value.ndim - mask.ndim))
                value = torch.where(mask.to(value.device), value, _tensor(old))
            self._latest[key] = _copy(value)
        if reset_inputs is not None:
            self._previous = {}

    def restore(self, shown: Values) -> Values:
        """The env's own values for those of ``shown`` that it has kept. Each is of the type that it came in."""
        shown = {key: value for key, value in shown.items() if key in self._latest}
        for known in (self._latest, self._previous):
            if all(_looks_like(known.get(key), value) for key, value in shown.items()):
                self._previous = {key: known[key] for key in shown}
                return {key: _like(value, known[key].copy()) for key, value in shown.items()}
        latest = self._latest
        exact = {key: _merged(latest[key], value) for key, value in shown.items() if _fits(latest[key], value)}
        self._previous = {key: _copy(value) for key, value in exact.items()}
        return exact


def _reset_mask(key: Key, inputs: Any) -> Any:
    """As in TorchRL, the outermost mask above ``key`` decides."""
    path = as_path(key)
    masks = (inputs.get(as_key((*path[:depth], "_reset")), None) for depth in range(len(path)))
    return next((mask for mask in masks if mask is not None), None)


def _copy(value: Any) -> Any:
    if type(value) is np.ndarray:
        return value.copy()
    return value.numpy(force=True).copy() if value.is_cpu else value.detach().clone()


def _like(model: Any, array: Any) -> Any:
    return array if type(model) is np.ndarray else torch.from_numpy(array)


def _looks_like(exact: Any, shown: Any) -> bool:
    """The usual case, which needs no arithmetic. It is not looked for where that would be a wait or lose a gradient."""
    if type(shown) is not np.ndarray:
        if not shown.is_cpu or shown.requires_grad or shown.dtype != torch.float32:
            return False
        shown = shown.numpy()
    fits = type(exact) is np.ndarray and exact.shape == shown.shape and shown.dtype == np.float32
    return fits and exact.astype(np.float32).tobytes() == shown.tobytes()


def _fits(exact: Any, shown: Any) -> bool:
    exact, shown = _tensor(exact), _tensor(shown)
    narrow = torch.complex64 if exact.is_complex() else torch.float32
    return (shown.shape, shown.device, shown.dtype) == (exact.shape, exact.device, narrow)


def _merged(exact: Any, shown: Any) -> Any:
    exact, given = _tensor(exact), _tensor(shown)
    wide = given.to(exact.dtype)
    # A sum, so that a gradient passes. It is exact, since its first term is the rounding of its result.
    result = torch.where((exact.to(given.dtype) == given) & (exact != wide), wide + (exact - wide.detach()), wide)
    return result.numpy() if type(shown) is np.ndarray else result


def _tensor(value: Any) -> torch.Tensor:
    return torch.from_numpy(value) if type(value) is np.ndarray else value
