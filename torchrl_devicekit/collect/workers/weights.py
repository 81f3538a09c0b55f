"""The warning for a policy that reaches the workers without any weights."""

from __future__ import annotations

import contextlib
import io
import warnings

import gymnasium
import numpy as np
import torch
from torch import nn
from torchrl.data import TensorSpec
from torchrl.envs import EnvBase
from torchrl.modules import RandomPolicy

from torchrl_devicekit.collect.workers.generators import Generator
from torchrl_devicekit.core.libraries import get_library
from torchrl_devicekit.processes import pickling

_NO_WEIGHTS = TensorSpec | gymnasium.Space | gymnasium.Env | EnvBase | Generator


def warn_if_no_weights(policy: object) -> None:
    """A function of an importable module is pickled by its name, so a worker imports an untrained network with it."""
    if policy is None or isinstance(policy, RandomPolicy):
        return
    finder = _WeightFinder(io.BytesIO())
    with contextlib.suppress(Exception):  # What cannot be pickled gets its own error, at the first batch.
        finder.dump(policy)
    if not finder.found:
        warnings.warn(
            "No weights were found in the policy, so the workers cannot follow its training. If it uses a network, "
            "pass a module that holds that network, such as TensorDictModule(network, in_keys, out_keys).",
            stacklevel=4,
        )


class _WeightFinder(pickling.Pickler):
    """Any parameter, tensor or array in a pickle counts, but for the bounds and schedules of TorchRL's own objects."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.found = False
        self._settings: set[int] = set()

    def persistent_id(self, value: object) -> bool | None:
        """Return ``True`` for what need not be looked into."""
        if isinstance(value, (nn.Parameter, torch.jit.ScriptModule)):
            self.found = True
        elif isinstance(value, (torch.Tensor, np.ndarray)):
            self.found |= id(value) not in self._settings
            return True
        elif isinstance(value, nn.Module) and get_library(type(value)) in ("torchrl", "tensordict"):
            self.found |= any(True for _ in value.parameters())
            for held in vars(value).values():
                self._settings.update(map(id, held.values() if type(held) is dict else [held]))
        return self.found or isinstance(value, _NO_WEIGHTS) or None
