"""``HostEnv``: what the TorchRL faces of simulators over NumPy arrays share."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDictBase, is_non_tensor
from torchrl.envs import EnvBase

from torchrl_devicekit.core.arguments import require_count
from torchrl_devicekit.core.devices import HOST, DeviceLike, host_default, is_host
from torchrl_devicekit.core.dtypes import Array, Arrays, Key, marked_rows, to_array
from torchrl_devicekit.errors import DeviceKitError


class HostEnv(EnvBase):
    """An env on the host over ``arrays``, which has ``seed``, ``reset``, ``step`` and their ``latest`` result."""

    arrays: Any
    is_closed: bool
    #: The key of each action that has a mask, and the key of that mask. Random actions obey it.
    action_masks: dict[Key, Key]

    def set_seed(self, seed: int | None = None, static_seed: bool = False) -> int | None:
        """Seed the next reset. Env ``i`` of a batch gets ``seed + i`` as in Gymnasium, unless ``static_seed``."""
        following = super().set_seed(seed, static_seed)
        self.arrays.seed(seed, same=static_seed)
        return following

    def to(self, device: DeviceLike) -> HostEnv:
        """Refuse to leave the host, where the simulator runs."""
        if not is_host(torch.device(device)):
            raise DeviceKitError(
                f"{type(self).__name__} runs on the host and cannot move to {device}. "
                f"Use make_env(env, device={str(device)!r}), which casts its data and whose .to() is safe."
            )
        return self

    def close(self, *, raise_if_closed: bool = True) -> None:
        """Close the simulators and end any workers. Closing again does nothing."""
        if not self.is_closed:
            self.is_closed = True
            self._close()

    def __del__(self) -> None:
        """Leave the env open: it may be the caller's own. Workers end by themselves when they are collected."""

    def _set_seed(self, seed: int | None) -> None:
        if seed is not None:
            require_count("seed", seed, least=0)
        self.arrays.seed(seed)

    def _reset(self, tensordict: TensorDictBase | None = None, **kwargs: Any) -> TensorDictBase:
        if kwargs.keys() - {"seed", "options"}:
            raise DeviceKitError(f"reset got the arguments {sorted(kwargs)}, expected 'seed' or 'options'.")
        if kwargs.get("seed") is not None:
            self._set_seed(kwargs["seed"])
        self._note_move()
        with host_default():
            return self._wrap(self.arrays.reset(self._mask(tensordict, "_reset"), kwargs.get("options")))

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        actions = {key: _as_array(require_input(tensordict, key)) for key in self.action_keys}
        self._note_move()
        with host_default():
            return self._wrap(self.arrays.step(actions, self._mask(tensordict, "_step")))

    def _note_move(self) -> None:
        """A collector tells by this count that another has moved its env."""
        self.__dict__["moves"] = self.__dict__.get("moves", 0) + 1

    def _mask(self, tensordict: TensorDictBase | None, key: str) -> Array | None:
        mask = None if tensordict is None else tensordict.get(key, None)
        return None if mask is None else marked_rows(mask, self.batch_size.numel())

    def _wrap(self, arrays: Arrays) -> TensorDictBase:
        raise NotImplementedError

    def _close(self) -> None:
        raise NotImplementedError


def require_input(tensordict: Any, key: Key) -> Any:
    """The entry that a step needs, from a tensordict or a flat dict."""
    value = tensordict.get(key, None)
    if value is None:
        raise DeviceKitError(
            f"The env needs {key!r} to step, but got only {list(tensordict.keys())}. "
            "Start from what reset() returns, and make the policy write every key in env.action_keys.",
            code="bad-action",
            key=key,
        )
    return value


def as_entry(array: Array) -> Any:
    """What a tensordict holds for an array of numbers or of text."""
    if array.dtype != object:
        return torch.from_numpy(array)
    if not array.ndim:
        return NonTensorData(array.item(), batch_size=(), device=HOST)
    return NonTensorStack(*(as_entry(array[index, ...]) for index in range(len(array))))


def _as_array(value: Any) -> Array:
    return np.array(value.tolist(), dtype=object) if is_non_tensor(value) else to_array(value)
