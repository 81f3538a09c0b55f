"""Keeps an env's float64 state exact while the caller sees it as float32."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import torch

from torchrl_devicekit.core.flat import Entries, Flat, Value, as_tensor
from torchrl_devicekit.core.keys import Key, as_key, as_path

#: The dtypes whose values are rounded on their way out.
ROUNDED_DTYPES = (torch.float64, torch.complex128)


class ExactState:
    """The float64 state that an env last gave, for envs whose state lives in the data.

    That state leaves as float32 and comes back as the next step's input. Rounded at every step, it would drift or
    stall. So each element that comes back unedited gets its float64 value again. If the caller edits an element, or
    passes state to ``reset``, the env uses the caller's float32 value.
    """

    def __init__(self) -> None:
        self._latest: Flat = {}
        #: What the last step started from, so that a second step from the same data starts there too.
        self._previous: Flat = {}
        self._owner: int | None = None

    def claim(self, env: object) -> ExactState:
        """Return this object for the first env that asks, and a new one for any other: clones share it at first."""
        state = self if self._owner in (None, id(env)) else ExactState()
        state._owner = id(env)
        return state

    def get_memory(self) -> dict[str, Flat]:
        """Return the live dicts of the values that it has kept."""
        return {"latest": self._latest, "previous": self._previous}

    def __getstate__(self) -> dict[str, object]:
        return {**self.__dict__, "_owner": None}

    def keep(self, keys: Iterable[Key], outputs: Entries, reset_inputs: Entries | None = None) -> None:
        """Note the state in a step's or a reset's ``outputs``; of a partial reset, only that of the envs it marks."""
        for key in keys:
            if (value := outputs.get(key, None)) is None:
                continue
            mask, old = None if reset_inputs is None else _find_reset_mask(key, reset_inputs), self._latest.get(key)
            if mask is not None and old is not None and old.shape == value.shape:
                value, mask = as_tensor(value), as_tensor(mask).any(-1)
                mask = mask.reshape(*mask.shape, *[1] * (value.ndim - mask.ndim))
                value = torch.where(mask.to(value.device), value, as_tensor(old))
            self._latest[key] = _copy(value)
        if reset_inputs is not None:
            self._previous = {}

    def restore(self, shown: Flat) -> Flat:
        """Return the saved float64 values for the float32 ones in ``shown``, with the caller's edits applied."""
        shown = {key: value for key, value in shown.items() if key in self._latest}
        for known in (self._latest, self._previous):
            if all(_is_unchanged(known.get(key), value) for key, value in shown.items()):
                self._previous = {key: known[key] for key in shown}
                return {key: known[key].copy() for key in shown}
        pairs = {key: (as_tensor(self._latest[key]), as_tensor(value)) for key, value in shown.items()}
        exact = {key: _merge(*pair) for key, pair in pairs.items() if _fits(*pair)}
        self._previous = {key: _copy(value) for key, value in exact.items()}
        return exact


def _find_reset_mask(key: Key, inputs: Entries) -> Value | None:
    """As in TorchRL, the outermost mask above ``key`` decides."""
    path = as_path(key)
    masks = (inputs.get(as_key((*path[:depth], "_reset")), None) for depth in range(len(path)))
    return next((mask for mask in masks if mask is not None), None)


def _copy(value: Value) -> Value:
    if isinstance(value, np.ndarray):
        return value.copy()
    return value.numpy(force=True).copy() if value.is_cpu else value.detach().clone()


def _is_unchanged(exact: Value | None, shown: Value) -> bool:
    """Whether ``shown`` is ``exact`` rounded. Says no if comparing would wait for a device or lose a gradient."""
    if not isinstance(shown, np.ndarray):
        if not shown.is_cpu or shown.requires_grad or shown.dtype != torch.float32:
            return False
        shown = shown.numpy()
    if not isinstance(exact, np.ndarray) or exact.shape != shown.shape or shown.dtype != np.float32:
        return False
    return exact.astype(np.float32).tobytes() == shown.tobytes()


def _fits(exact: torch.Tensor, shown: torch.Tensor) -> bool:
    single = torch.complex64 if exact.is_complex() else torch.float32
    return (shown.shape, shown.device, shown.dtype) == (exact.shape, exact.device, single)


def _merge(exact: torch.Tensor, shown: torch.Tensor) -> torch.Tensor:
    """Take each element from ``exact`` if it rounds to the one in ``shown``, and else from ``shown``."""
    wide = shown.to(exact.dtype)
    # A sum, so that a gradient passes. It is exact, since its first term is the rounding of its result.
    return torch.where((exact.to(shown.dtype) == shown) & (exact != wide), wide + (exact - wide.detach()), wide)
