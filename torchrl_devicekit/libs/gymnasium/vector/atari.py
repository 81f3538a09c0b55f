"""ALE's ``AtariVectorEnv``."""

from __future__ import annotations

import sys

import numpy as np
from gymnasium.vector import VectorEnv
from torch.torch_version import TorchVersion

from torchrl_devicekit.core.arrays import Array
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.libs.common.protocol import Seeds
from torchrl_devicekit.libs.gymnasium.vector.driver import ONE_LINE_FIX, Driver

#: Earlier releases hang at a reset of some sub-envs.
_OLDEST = "0.12.1"
_NO_SEED = -1


def is_atari(core: object) -> bool:
    """Whether this is ALE's own vector env."""
    return "ale_py.vector_env" in sys.modules and isinstance(core, sys.modules["ale_py.vector_env"].AtariVectorEnv)


class AtariDriver(Driver):
    resets_chosen = True
    keeps_final_info = False

    def __init__(self, env: VectorEnv) -> None:
        super().__init__(env)
        self._require_whole_batches(self.core.batch_size)

    def _seed(self, seeds: Seeds) -> Array:
        # One for each sub-env that is reset, as a C int.
        return np.array([_NO_SEED if seed is None else seed % 2**31 for _, seed in sorted(seeds.items())])

    def _require_partial_resets(self) -> None:
        if TorchVersion(found := sys.modules["ale_py"].__version__) < _OLDEST:
            raise DeviceKitError(
                f"The vector env of ale-py {found} cannot reset one sub-env alone, expected {_OLDEST} or later. "
                f"Upgrade it. Or: {ONE_LINE_FIX}"
            )
