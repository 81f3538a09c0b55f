"""Gymnasium's ``AsyncVectorEnv``."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from gymnasium import Env
from gymnasium.vector import AutoresetMode

from torchrl_devicekit.compat import gymnasium_compat
from torchrl_devicekit.core.keys import Key
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.libs.common.protocol import Options, Seeds
from torchrl_devicekit.libs.common.schema import allocate_rows, store_row
from torchrl_devicekit.libs.gymnasium.array_env import Reset, sample_actions
from torchrl_devicekit.libs.gymnasium.schema import GymSchema
from torchrl_devicekit.libs.gymnasium.vector.driver import Driver, are_equal

_TRIALS = 8


class AsyncDriver(Driver):
    resets_chosen = casts_infos = True
    _trusts_final_values = False

    def reset(self, seeds: Seeds, options: Options, ended: set[int] | None) -> Reset:
        settled = {index: self._settle(index) for index in self._pending(ended) if index in seeds}
        with self._answering({i: made for i, made in settled.items() if seeds[i] is None and options is None}):
            return super().reset(seeds, options, ended)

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

    def _pending(self, ended: set[int] | None) -> set[int]:
        """The workers that will reset at their next step: without shared memory, even after an explicit reset."""
        if self.core.shared_memory or self.mode != AutoresetMode.NEXT_STEP:
            return set()
        return gymnasium_compat.find_pending_autoresets(self.core) if ended is None else ended

    def _settle(self, index: int) -> Reset:
        """Have a worker make its pending autoreset now."""
        self.core.parent_pipes[index].send(("step", None))
        result, success = self.core.parent_pipes[index].recv()
        if not success:
            raise DeviceKitError(f"Sub-env {index} failed to reset:\n{self.core.error_queue.get()[-1]}")
        return result[0], result[-1]

    @contextlib.contextmanager
    def _answering(self, settled: Mapping[int, Reset]) -> Iterator[None]:
        """Let resets that have been made pass through the vector wrappers, without making them a second time."""
        pipes = self.core.parent_pipes
        real = {index: pipes[index] for index in settled}
        try:
            for index, result in settled.items():
                pipes[index] = _Answered(result)
            yield
        finally:
            for index, pipe in real.items():
                pipes[index] = pipe


class _Answered:
    """Stands in for the pipe of a worker that has made the reset which it is about to be asked for."""

    def __init__(self, result: Reset) -> None:
        self.result = result

    def send(self, message: object) -> None:
        pass

    def recv(self) -> tuple[Reset, bool]:
        return self.result, True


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
