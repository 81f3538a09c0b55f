"""Gymnasium's ``AsyncVectorEnv``."""

from __future__ import annotations

import contextlib
from typing import Any

from gymnasium import Env
from gymnasium.vector import AutoresetMode, VectorEnv

from torchrl_devicekit.core.keys import Key
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.libs.common.protocol import Seeds
from torchrl_devicekit.libs.common.schema import allocate_rows, store_row
from torchrl_devicekit.libs.gymnasium.array_env import sample_actions
from torchrl_devicekit.libs.gymnasium.schema import GymSchema
from torchrl_devicekit.libs.gymnasium.vector.driver import Driver, are_equal

_TRIALS = 8


class AsyncDriver(Driver):
    resets_chosen = casts_infos = True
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

    def _seed(self, seeds: Seeds) -> list[int | None]:
        return [seeds.get(index) for index in range(self.size)]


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
