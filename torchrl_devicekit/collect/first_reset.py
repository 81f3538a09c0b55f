"""``FirstReset``: lets statistics that are loaded into a built collector's env apply to its first observation."""

from __future__ import annotations

import torch
from tensordict import TensorDictBase
from torch import nn
from torchrl.envs import EnvBase

from torchrl_devicekit.compat import torch_compat
from torchrl_devicekit.core.layers import get_step_version
from torchrl_devicekit.env import DeviceEnv, wrapped
from torchrl_devicekit.state.values.generators import preserve_global_generators
from torchrl_devicekit.state.values.tensors import compute_checksum


class FirstReset:
    """The reset that a collector makes as it is built. State that is loaded after it must still apply to its data."""

    def __init__(self, env: EnvBase) -> None:
        self._core: DeviceEnv | None = wrapped.find_device_env(env)
        self._uses_seed = get_step_version(env) == 0
        self._checksum: int | None = None

    def note(self, env: EnvBase) -> None:
        """Call this after each reset that comes before the first batch."""
        self._uses_seed = self._uses_seed and self._checksum is None
        self._checksum = self._read_transforms(env)

    def is_outdated(self, env: EnvBase) -> bool:
        """Return whether the transforms' state has changed since :meth:`note`."""
        return self._checksum != self._read_transforms(env)

    def repeat(self, env: EnvBase) -> TensorDictBase:
        """Reset again, into the same episode if the env's seed had chosen it."""
        if self._uses_seed and self._core is not None and self._core.last_seed is not None:
            with preserve_global_generators(env.device):
                self._core.set_seed(self._core.last_seed)
        with torch.no_grad():
            data = env.reset()
        self.note(env)
        return data

    @staticmethod
    def _read_transforms(env: EnvBase) -> int:
        """A buffer on the device shows a load in its version, which needs no download."""
        states = [nn.Module.state_dict(part, keep_vars=True) for side in wrapped.list_sides(env) for part in side]
        entries = [value for state in states for value in state.values()]
        is_away = [isinstance(value, torch.Tensor) and not value.is_cpu for value in entries]
        return compute_checksum(
            [torch_compat.get_version(value) if away else value for value, away in zip(entries, is_away, strict=True)]
        )
