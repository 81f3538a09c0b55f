"""The drivers of Gymnasium's ``SyncVectorEnv`` and ``AsyncVectorEnv``, and of ALE's ``AtariVectorEnv``."""

from __future__ import annotations

import contextlib
import copy
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import Env
from gymnasium.vector import AutoresetMode, VectorEnv
from torch.torch_version import TorchVersion

from torchrl_devicekit.core.arrays import Array
from torchrl_devicekit.core.keys import Key
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.libs.common.attributes import Task
from torchrl_devicekit.libs.common.episode_log import EpisodeLog
from torchrl_devicekit.libs.common.protocol import Seeds
from torchrl_devicekit.libs.common.schema import allocate_rows, store_row
from torchrl_devicekit.libs.gymnasium.array_env import sample_actions
from torchrl_devicekit.libs.gymnasium.logged import add_log
from torchrl_devicekit.libs.gymnasium.schema import GymSchema
from torchrl_devicekit.libs.gymnasium.vector.driver import ONE_LINE_FIX, Driver, VectorStep, are_equal

_TRIALS = 8
#: Earlier releases of ale-py hang at a reset of some sub-envs.
_OLDEST_ALE = "0.12.1"
_NO_SEED = -1


class _GymnasiumDriver(Driver):
    resets_chosen = casts_infos = True

    def _convert_seeds(self, seeds: Seeds) -> list[int | None]:
        return [seeds.get(index) for index in range(self.size)]


class SyncDriver(_GymnasiumDriver):
    def step(self, actions: object) -> VectorStep:
        if self.mode != AutoresetMode.SAME_STEP:
            return self.env.step(actions)
        core = self.core
        envs, core.envs = core.envs, [_FinalCopy(env) for env in core.envs]
        try:
            return self.env.step(actions)
        finally:
            core.envs = envs

    def run_tasks(self, tasks: Sequence[Task]) -> list[Any]:
        return [task(env) for task, env in zip(tasks, self.core.envs, strict=True)]

    def start_logs(self) -> list[EpisodeLog]:
        self.core.envs = [add_log(env) for env in self.core.envs]
        return [env.log for env in self.core.envs]


class _FinalCopy:
    """A sub-env that copies its last observation: if it reuses its array, the autoreset would overwrite that."""

    def __init__(self, env: Env) -> None:
        self._env = env

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)

    def step(self, action: object) -> tuple[Any, ...]:
        observation, reward, terminated, truncated, info = self._env.step(action)
        kept = copy.deepcopy(observation) if terminated or truncated else observation
        return kept, reward, terminated, truncated, info


class AsyncDriver(_GymnasiumDriver):
    _trusts_final_values = False

    def __init__(self, env: VectorEnv) -> None:
        super().__init__(env)
        if self.mode == AutoresetMode.NEXT_STEP and not self.core.shared_memory:
            raise DeviceKitError(
                "An AsyncVectorEnv with shared_memory=False makes its NEXT_STEP autoreset even after a reset, so a "
                "transition would cross a reset. Make it with shared_memory=True or autoreset_mode='Disabled', or "
                "call make_env(env_function, num_envs=N, parallel=True)."
            )

    def check_final_values(self, index: int, schema: GymSchema) -> None:
        """Test a new copy of the sub-env in this process, since its worker cannot be asked."""
        if self._trusts_final_values:
            return
        with contextlib.closing(self.core.env_fns[index]()) as env:
            if (key := _find_overwritten_key(env, schema)) is not None:
                raise DeviceKitError(
                    f"Sub-env {index} reuses the memory of {key!r}, so the SAME_STEP autoreset of "
                    "an AsyncVectorEnv overwrites the last of each episode. Return copies, or use another mode."
                )
        self._trusts_final_values = True

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        # Asked first, since a worker ends at any exception.
        if not all(self.core.call("has_wrapper_attr", name)):
            raise DeviceKitError(f"A sub-env has no attribute {name!r}, nor has a wrapper of it. Check its spelling.")
        return tuple(self.core.call(name, *args, **kwargs))

    def keeps_statistics(self) -> bool:
        names = () if self.core.closed else ("obs_rms", "return_rms")
        return any(any(self.core.call("has_wrapper_attr", name)) for name in names)

    def set_attr(self, name: str, values: object) -> None:
        try:
            self.core.set_attr(name, values)
        except ValueError as error:
            raise DeviceKitError(f"set_attr cannot set {name!r}: {error}") from error


def _find_overwritten_key(env: Env, schema: GymSchema) -> Key | None:
    """A key whose value, as a step returned it, is changed by the reset that follows."""
    env.reset(seed=0)
    rows = allocate_rows(schema.outputs, 2)
    for action in sample_actions(env.action_space, _TRIALS):
        observation, *_, info = env.step(action)
        store_row(schema.outputs, schema.split(observation, info), rows, 0)
        env.reset()
        store_row(schema.outputs, schema.split(observation, info), rows, 1)
        for key, (before, after) in rows.items():
            if not are_equal(before, after):
                return key
    return None


def is_atari(core: object) -> bool:
    """Whether this is ALE's own vector env."""
    return "ale_py.vector_env" in sys.modules and isinstance(core, sys.modules["ale_py.vector_env"].AtariVectorEnv)


class AtariDriver(Driver):
    resets_chosen = True
    keeps_final_info = False

    def __init__(self, env: VectorEnv) -> None:
        super().__init__(env)
        self._require_whole_batches(self.core.batch_size)

    def _convert_seeds(self, seeds: Seeds) -> Array:
        # One for each sub-env that is reset, as a C int.
        return np.array([_NO_SEED if seed is None else seed % 2**31 for _, seed in sorted(seeds.items())])

    def _require_partial_resets(self) -> None:
        if TorchVersion(found := sys.modules["ale_py"].__version__) < _OLDEST_ALE:
            raise DeviceKitError(
                f"The vector env of ale-py {found} cannot reset one sub-env alone, expected {_OLDEST_ALE} or later. "
                f"Upgrade it. Or: {ONE_LINE_FIX}"
            )
