"""Where a part runs, and the form that values have there.

On the host a value is a NumPy array if it can be: not if it has a gradient, or is not a tensor. Elsewhere it is a
tensor. No part writes into a value that it is given.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.data import Composite
from torchrl.envs import EnvBase

from torchrl_devicekit.compat import torch_compat
from torchrl_devicekit.compat.torchrl_compat import StockHook
from torchrl_devicekit.core.arrays import Shape
from torchrl_devicekit.core.devices import HOST, is_host
from torchrl_devicekit.core.dtypes import to_numpy_dtype
from torchrl_devicekit.core.flat import Flat, Groups, Value, as_value, flatten, nest
from torchrl_devicekit.core.keys import Key, as_path
from torchrl_devicekit.core.transfer import UploadCache, move_tensordict

T = TypeVar("T")

#: The one key of a flat dict that stands for a tensordict which cannot be taken apart, such as a lazy stack.
WHOLE: Key = ()

#: Reads flat dicts, and leaves its results in them.
Hook = Callable[..., None]
#: Makes the fallback's hook for a part at a placement.
HookMaker = Callable[[Any, "Placement"], Hook]
#: Wraps a hook of a part of the CPU copy. It takes the part, the hook's name, the hook, its maker and the placement.
Guard = Callable[[object, str, Hook, HookMaker, "Placement"], Hook]
#: Runs the reset that it is given, with what must happen before and after it, and returns its result.
AroundReset = Callable[[Callable[[], Flat]], Flat]

_ARRAY, _from_numpy = np.ndarray, torch.from_numpy


class Placement:
    """A device, with what parts need to make and move the values of ``env`` there."""

    def __init__(self, env: EnvBase, device: torch.device | None, upload_cache: UploadCache | None = None) -> None:
        self.env, self.device, self.on_host = env, device, is_host(device)
        self.batch_size: torch.Size = env.batch_size
        self.groups, self.upload_cache = _find_groups(env), upload_cache or UploadCache()

    def at(self, device: torch.device | None) -> Placement:
        """Return the same env's placement on another device."""
        placement = copy.copy(self)
        placement.device, placement.on_host = device, is_host(device)
        return placement

    def run(self, function: Callable[..., T], *arguments: object) -> T:
        """Call code of the user's: on the host, a default device must not capture its tensors."""
        if self.on_host and torch_compat.default_device_may_be_set():
            with HOST:
                return function(*arguments)
        return function(*arguments)

    def full(self, shape: Shape, value: float, dtype: torch.dtype) -> Value:
        """Return a new array or tensor that is filled with ``value``."""
        if self.on_host:
            return np.full(shape, value, to_numpy_dtype(dtype)) if value else np.zeros(shape, to_numpy_dtype(dtype))
        return torch.full(shape, value, dtype=dtype, device=self.device)

    def fetch(self, flat: Flat, keys: Iterable[Key] | None = None, unchanged: Container[Key] = ()) -> None:
        """Bring the entries under ``keys``, or all, here, in as few copies as can be.

        Those in ``unchanged`` are not downloaded if they show no change since their upload.
        """
        if self.device is None:
            return
        away = {}
        for key in flat if keys is None else keys:
            value = flat.get(key)
            if type(value) is _ARRAY:
                if not self.on_host:
                    away[key] = torch.from_numpy(value)
            elif isinstance(value, torch.Tensor):
                if not (value.is_cpu if self.on_host else value.device == self.device):
                    away[key] = value
            elif value is not None and value.device != self.device:
                flat[key] = move_tensordict(value, self.device)
        if away and self.on_host:
            moved = self.upload_cache.fetch(away, self.device, only=unchanged)
            flat.update({key: as_value(tensor) for key, tensor in moved.items()})
        elif away:
            flat.update(self.upload_cache.send(away, self.device))

    def nest(self, flat: Flat) -> TensorDictBase:
        """Return a tensordict over the values, which must be on this device."""
        if WHOLE in flat:
            return flat[WHOLE]
        tensors = {key: torch.from_numpy(value) if type(value) is _ARRAY else value for key, value in flat.items()}
        return nest(tensors, self.batch_size, self.device, self.groups)

    def flatten(self, tensordict: TensorDictBase) -> Flat:
        """Return the values of a tensordict, on whichever devices they are."""
        plain = tensordict if type(tensordict) is TensorDict else tensordict.to_tensordict()
        return {key: as_value(value) for key, value in flatten(plain, self.groups).items()}

    def call(self, function: StockHook, *flats: Flat) -> None:
        """Call ``function`` with a tensordict for each flat dict, and keep all that it changes in them.

        A tensordict that it returns takes the place of the last.
        """
        given, tensors = [], []
        for flat in flats:
            entries = flat.copy()
            for key, value in flat.items():
                if type(value) is _ARRAY:
                    entries[key] = _from_numpy(value)
            tensors.append(entries)
            given.append(nest(entries, self.batch_size, self.device, self.groups))
        result = self.run(function, *given)
        if result is not None:
            given[-1] = result if type(result) is TensorDict else result.to_tensordict()
        for flat in reversed(flats):
            before, after = tensors.pop(), flatten(given.pop(), self.groups)
            for key, value in after.items():
                if value is not before.pop(key, None):
                    flat[key] = as_value(value)
            for key in before:
                del flat[key]


def join_reads(reads: Sequence[Sequence[Key] | None]) -> list[Key] | None:
    """Return the keys that any of several parts reads. ``None`` stands for all keys."""
    return None if None in reads else list({key: None for keys in reads for key in keys or ()})


def _find_groups(env: EnvBase) -> Groups:
    return {
        as_path(key): node.shape
        for spec in (env.full_action_spec, env.full_done_spec, env.full_reward_spec, env.full_observation_spec)
        for key, node in spec.items(True)
        if isinstance(node, Composite)
    }
