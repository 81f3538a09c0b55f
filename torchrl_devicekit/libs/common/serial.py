"""``SerialBatch``: envs of any library, stepped one after another in this process."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from torchrl_devicekit.core.arrays import Array
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.libs.common.attributes import SubEnvs, Task
from torchrl_devicekit.libs.common.info import InfoEntry
from torchrl_devicekit.libs.common.logged import LoggedArrayEnv
from torchrl_devicekit.libs.common.protocol import ArrayEnv, Options, Seeds
from torchrl_devicekit.libs.common.schema import allocate_rows, merge_schemas, store_row
from torchrl_devicekit.state.simulators.episode_log import LogTask


class SerialBatch(SubEnvs):
    """An :class:`EnvBatch` of ``envs``. In a child process, ``first`` is the first one's index in the whole batch."""

    wrappers = None

    def __init__(self, envs: Sequence[ArrayEnv], first: int = 0) -> None:
        self.envs, self.size = list(envs), len(envs)
        self.schema = merge_schemas({index: env.schema for index, env in enumerate(envs, first)})
        self.rows = allocate_rows(self.schema.step_outputs, self.size)
        if len({id(getattr(env.env, "unwrapped", env.env)) for env in envs}) < len(envs):
            raise DeviceKitError("The env function returned the same env twice, expected a new one at each call.")

    def run_tasks(self, tasks: Sequence[Task]) -> list[Any]:
        return [task(env.env) for task, env in zip(tasks, self.envs, strict=True)]

    def run_on_logs(self, tasks: Sequence[LogTask]) -> list[Any]:
        self.envs[:] = logs = [env if isinstance(env, LoggedArrayEnv) else LoggedArrayEnv(env) for env in self.envs]
        return [task(log) for task, log in zip(tasks, logs, strict=True)]

    def reset(self, seeds: Seeds, options: Options, fresh: bool = True) -> None:
        for index, seed in seeds.items():
            store_row(self.schema.outputs, self.envs[index].reset(seed, options), self.rows, index)

    def step(self, indices: Sequence[int], actions: list[Array]) -> None:
        columns = [codec.unbatch(column) for codec, column in zip(self.schema.action_columns, actions, strict=True)]
        # This is store_row, with its look-ups taken out of the loop.
        targets = [(codec.key, codec.encode, self.rows[codec.key]) for codec in self.schema.step_outputs]
        for index, *action in zip(indices, *columns, strict=True):
            values = self.envs[index].step(action)
            for key, encode, rows in targets:
                rows[index] = encode(values[key])

    def list_infos(self) -> Sequence[InfoEntry]:
        return [entry for env in self.envs for entry in env.schema.infos]

    def close(self) -> None:
        _close_all(self.envs)


def build_serial_batch(makers: Sequence[Callable[[], ArrayEnv]], first: int = 0) -> SerialBatch:
    """Build the envs and their batch. If that fails or is interrupted, those that were built are closed."""
    envs: list[ArrayEnv] = []
    try:
        envs.extend(make() for make in makers)
        return SerialBatch(envs, first)
    except BaseException:
        _close_all(envs)
        raise


def _close_all(envs: Sequence[ArrayEnv]) -> None:
    """Close each env in order, even if closing another raises."""
    with contextlib.ExitStack() as stack:
        for env in reversed(envs):
            stack.callback(env.env.close)
