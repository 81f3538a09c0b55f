"""EnvPool's pools."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv, VectorWrapper
from gymnasium.vector.utils import create_empty_array

from torchrl_devicekit.core.arrays import Array
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.libs.common.layers import list_gym_layers
from torchrl_devicekit.libs.common.protocol import Options, Seeds
from torchrl_devicekit.libs.gymnasium.array_env import Reset
from torchrl_devicekit.libs.gymnasium.vector.driver import Driver, VectorStep


class EnvPoolDriver(Driver):
    resets_chosen = True

    def __init__(self, env: VectorEnv) -> None:
        super().__init__(env)
        config = self.core.config
        self._require_whole_batches(config["batch_size"])
        if config["max_num_players"] != 1:
            raise DeviceKitError(
                f"The pool has max_num_players={config['max_num_players']}, expected 1: its rows are players, and "
                "not envs. Pass a PettingZoo env for a game of several."
            )
        #: The pool that runs each env. They differ only after a seed, until every env has been reset.
        self._pools = [self.core] * self.size
        #: The envs that are still new in the latest pool, each with the seed that it has there.
        self._unused: dict[int, int] = {}
        #: Whether each env's episode is over as the pool sees it.
        self._done = np.zeros(self.size, bool)

    def step(self, actions: object) -> VectorStep:
        if not isinstance(self.env, VectorWrapper):
            result = self.env.step(actions)
            self._done = result[2] | result[3]
            return result
        self._put_under_wrappers(rows := _AllRows(self.core, self._pools, ()))
        try:
            return self.env.step(actions)
        finally:
            self._done = rows.done
            self._put_back()

    def reset(self, seeds: Seeds, options: Options, ended: set[int] | None) -> Reset:
        given = {index: seed for index, seed in seeds.items() if seed is not None}
        for index, seed in given.items():
            if self._unused.get(index) != seed:
                # The envs that are reset later will most likely bring seeds in the same sequence.
                self._make_pool({other: seed - index + other for other in range(self.size)} | given)
            self._pools[index] = self.core
            del self._unused[index]
        # Not those that a wrapper has ended: the pool would step them.
        pending = {i for i in ended or () if i in seeds and i not in given and options is None and self._done[i]}
        if pending or len(seeds) < self.size or not self._has_one_pool():
            self._put_under_wrappers(_AllRows(self.core, self._pools, pending))
        try:
            return self.env.reset(options=self._add_reset_mask(seeds, options))
        finally:
            self._put_back()

    def _put_back(self) -> None:
        if self._has_one_pool():
            self._put_under_wrappers(self.core)

    def _has_one_pool(self) -> bool:
        return all(pool is self.core for pool in self._pools)

    def _make_pool(self, seeds: dict[int, int]) -> None:
        """A pool takes seeds only as it is made, so this makes another like it."""
        signed = np.array([seed % 2**32 for seed in seeds.values()], np.uint32).view(np.int32).tolist()
        old = self.core
        new = type(old)(type(old.spec)(old.spec.config._replace(seed=signed[0], env_seed=signed)))
        vars(new).update(vars(old) | vars(new))  # Such as its render mode.
        self._put_under_wrappers(new)
        self._unused = seeds

    def _put_under_wrappers(self, env: VectorEnv) -> None:
        if layers := [layer for layer in list_gym_layers(self.env)[:-1] if not isinstance(layer, _AllRows)]:
            layers[-1].env = env
        else:
            self.env = env


class _AllRows(VectorWrapper):
    """Runs each env in its own pool, and gives the row for each that wrappers expect.

    A pool returns only the rows that it has reset. The others repeat one of those. The envs in ``pending`` have ended,
    and are left to the pool's autoreset: after a lost life that goes on with the game, which a reset would start anew.
    """

    def __init__(self, latest: VectorEnv, pools: list[Any], pending: Collection[int]) -> None:
        super().__init__(latest)
        self._pools, self._pending = pools, pending
        self.done = np.zeros(len(pools), bool)

    def reset(self, *, seed: Any = None, options: Options = None) -> Any:
        if unknown := set(options or ()) - {"reset_mask"}:
            raise DeviceKitError(f"reset got the options {sorted(unknown)}, but EnvPool takes none. Leave them out.")
        chosen = (options or {}).get("reset_mask", np.ones(self.num_envs, bool))
        return self._gather(np.flatnonzero(chosen), self._restart)

    def step(self, actions: object) -> Any:
        if all(pool is self.env for pool in self._pools):
            result = self.env.step(actions)
        else:
            result = self._gather(
                np.arange(self.num_envs), lambda pool, ids: pool.step(_take_rows([actions], ids), ids)
            )
        self.done = result[2] | result[3]
        return result

    def _restart(self, pool: Any, ids: Array) -> Any:
        """Reset these envs of a pool. Either all of them wait for an autoreset, or none does."""
        if ids[0] not in self._pending:
            return pool.reset(ids)
        observations, *_, infos = pool.step(create_empty_array(pool.single_action_space, len(ids)), ids)
        return observations, infos

    def _gather(self, envs: Array, run: Callable[[Any, Array], Any]) -> Any:
        groups: dict[tuple[int, bool], list[int]] = {}
        for index in envs.tolist():
            groups.setdefault((id(self._pools[index]), index in self._pending), []).append(index)
        results = [run(self._pools[ids[0]], np.array(ids, np.int32)) for ids in groups.values()]
        rows = np.zeros(self.num_envs, int)
        rows[np.concatenate(list(groups.values()))] = range(len(envs))
        return tuple(_take_rows(batches, rows) for batches in zip(*results, strict=True))


def _take_rows(batches: Sequence[Any], rows: Array) -> Any:
    """Concatenate the batches, and return these rows of the result."""
    if isinstance(batches[0], Mapping):
        return {name: _take_rows([batch[name] for batch in batches], rows) for name in batches[0]}
    return np.concatenate(batches)[rows]
