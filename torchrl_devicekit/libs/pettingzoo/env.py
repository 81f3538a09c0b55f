"""``PettingZooEnv``: the TorchRL face of a PettingZoo env."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.data import Composite

from torchrl_devicekit.core.arguments import require_flag
from torchrl_devicekit.core.devices import HOST, host_default
from torchrl_devicekit.core.dtypes import Arrays, Key
from torchrl_devicekit.core.flat import as_key, as_path, nest
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.libs.common import info
from torchrl_devicekit.libs.common.attributes import Reachable, Task
from torchrl_devicekit.libs.common.host_env import HostEnv, as_entry
from torchrl_devicekit.libs.pettingzoo.arrays import AgentArrays
from torchrl_devicekit.libs.pettingzoo.game import is_pettingzoo
from torchrl_devicekit.libs.pettingzoo.groups import FLAGS, MASK, Group, Specs, flag_spec
from torchrl_devicekit.libs.pettingzoo.pool import LocalPool, WorkerPool
from torchrl_devicekit.libs.pettingzoo.table import Table


class PettingZooEnv(Reachable, HostEnv):
    """A TorchRL env on the host, in the env's own floats, over a PettingZoo env or a function that returns one.

    Its groups, keys and episode ends are those of ``PettingZooWrapper(use_mask=True, done_on_any=False)``, and its
    arguments are :func:`make_env`'s. Like that wrapper it resets each env once, to learn what ``info`` holds.
    """

    arrays: AgentArrays

    def __init__(
        self,
        env: Any,
        *,
        num_envs: int | None = None,
        parallel: bool | int = False,
        info_keys: info.InfoKeys = (),
        frame_skip: int = 1,
        categorical_action_encoding: bool = False,
    ) -> None:
        require_flag("categorical_action_encoding", categorical_action_encoding)
        make = functools.partial(_table, env, bool(categorical_action_encoding), info.normalise(info_keys), frame_skip)
        with host_default():
            pool = _open(make, is_pettingzoo(env), num_envs, parallel)
            try:
                arrays = AgentArrays(pool, num_envs)
            except BaseException:
                if parallel:
                    pool.close()
                raise
            super().__init__(device=HOST, batch_size=arrays.batch)
            self.arrays, groups = arrays, arrays.groups
            #: The agents of each group, in the order of its rows.
            self.group_map = {group.name: [seat.agent for seat in group.seats] for group in groups}
            #: The observation keys that come from ``info``.
            self.info_keys = [entry.leaf.key for group in groups for entry in group.infos]
            self.action_masks = {(g.name, "action"): (g.name, MASK) for g in groups if g.seats[0].mask is not None}
            self.observation_spec = self._spec(lambda group: group.observation_specs)
            self.full_action_spec = self._spec(lambda group: group.action_specs)
            self.full_reward_spec = self._spec(lambda group: group.reward_specs)
            self.full_done_spec = self._spec(lambda group: group.done_specs, **{flag: flag_spec(1) for flag in FLAGS})
        self.is_closed = False

    @property
    def pettingzoo_env(self) -> Any:
        """The PettingZoo env underneath; with ``num_envs``, the list of envs (``None`` if parallel)."""
        if not isinstance(self.arrays.pool, LocalPool):
            return None
        envs = [table.env for table in self.arrays.pool.tables.values()]
        return envs if self.arrays.batch else envs[0]

    def render(self) -> Any:
        """What the env draws in its ``render_mode``; a tuple of those for a batch."""
        frames = self.call("render")
        return frames if self.arrays.batch else frames[0]

    def count_envs(self) -> int:
        """How many PettingZoo envs it steps."""
        return self.arrays.size

    def run_tasks(self, tasks: Sequence[Task]) -> list[Any]:
        """The result of each PettingZoo env's task."""
        return list(self.arrays.pool.run("run_task", {index: (task,) for index, task in enumerate(tasks)}).values())

    def __repr__(self) -> str:
        groups = ", ".join(f"{name}: {len(agents)}" for name, agents in self.group_map.items())
        return f"PettingZooEnv({groups}, batch_size={list(self.batch_size)})"

    def _wrap(self, arrays: Arrays) -> TensorDictBase:
        entries: dict[Key, Any] = {flag: torch.from_numpy(arrays[flag]) for flag in FLAGS}
        for group in self.arrays.groups:
            paths = ((as_path(key), array) for key, array in arrays.items())
            values = {as_key(path[1:]): as_entry(array) for path, array in paths if path[0] == group.name}
            entries[group.name] = nest(values, torch.Size([*self.batch_size, group.size]), HOST)
        return TensorDict(entries, self.batch_size, HOST)

    def _close(self) -> None:
        self.arrays.pool.close()

    def _spec(self, specs_of: Callable[[Group], Specs], **root: Any) -> Composite:
        composite = Composite(root, device=HOST)
        for group in self.arrays.groups:
            composite[group.name] = Composite(shape=(group.size,), device=HOST)
            for key, spec in specs_of(group).items():
                composite[key] = spec.clone()
        return composite.expand(*self.batch_size) if self.batch_size else composite


def _open(make: Callable[[], Table], built: bool, num_envs: int | None, parallel: bool | int) -> LocalPool | WorkerPool:
    if parallel and num_envs is None:
        raise DeviceKitError(f"parallel={parallel} needs num_envs: pass the number of envs, as in num_envs=4.")
    if built and (parallel or num_envs not in (None, 1)):
        raise DeviceKitError(
            f"num_envs={num_envs}{f' with parallel={parallel}' if parallel else ''} needs envs of its own, but got one "
            "PettingZoo env that is built already. Pass a callable that returns a new env."
        )
    makers = dict.fromkeys(range(num_envs or 1), make)
    if not parallel:
        return LocalPool(makers)
    return WorkerPool(makers, len(makers) if isinstance(parallel, (bool, np.bool_)) else min(parallel, len(makers)))


def _table(env: Any, *options: Any) -> Table:
    return Table(env if is_pettingzoo(env) else env(), *options)
