"""EnvPool's pools."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv, VectorWrapper

from torchrl_devicekit.dtypes import Array
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.gym.vector.driver import Driver, Seeds
from torchrl_devicekit.gym.vector.wrappers import wrappers_of

_MODULE = "envpool.python.envpool"


def is_envpool(core: object) -> bool:
    """Whether this is one of EnvPool's pools, of any ``env_type``."""
    return _MODULE in sys.modules and isinstance(core, sys.modules[_MODULE].EnvPoolMixin)


class EnvPoolDriver(Driver):
    resets_chosen = True

    def __init__(self, env: VectorEnv[Any, Any, Any]) -> None:
        super().__init__(env)
        config = self.core.config
        self._require_whole_batches(config["batch_size"])
        if config["max_num_players"] != 1:
            raise DeviceKitError(
                f"The pool has max_num_players={config['max_num_players']}, expected 1: its rows are players, and "
                "not envs. Pass a PettingZoo env for a game of several."
            )

    def reset(self, seeds: Seeds, options: Any, ended: set[int] | None) -> tuple[Any, Any]:
        if any(seed is not None for seed in seeds.values()):
            self._put_under_wrappers(self._seeded_pool(seeds))
        with contextlib.nullcontext() if len(seeds) == self.size else self._padded():
            return self.env.reset(options=self._options(seeds, options))

    def _seeded_pool(self, seeds: Seeds) -> Any:
        """A pool takes seeds only as it is made, so this makes another like it."""
        given = [seed for index in range(self.size) if (seed := seeds.get(index)) is not None]
        if len(given) < self.size:
            raise DeviceKitError(
                f"EnvPool seeds all of its {self.size} envs at once, but only {sorted(seeds)} are being reset. "
                "Call reset() right after set_seed()."
            )
        signed = np.array([seed % 2**32 for seed in given], np.uint32).view(np.int32).tolist()
        old = self.core
        new = type(old)(type(old.spec)(old.spec.config._replace(seed=signed[0], env_seed=signed)))
        vars(new).update(vars(old) | vars(new))  # Such as its render mode.
        return new

    @contextlib.contextmanager
    def _padded(self) -> Iterator[None]:
        pool = self.core
        self._put_under_wrappers(_Padded(pool))
        try:
            yield
        finally:
            self._put_under_wrappers(pool)

    def _put_under_wrappers(self, env: VectorEnv[Any, Any, Any]) -> None:
        if layers := [layer for layer in wrappers_of(self.env) if not isinstance(layer, _Padded)]:
            layers[-1].env = env
        else:
            self.env = env


class _Padded(VectorWrapper):
    """A pool returns only the rows that it has reset, and wrappers expect all. The others repeat one of those."""

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, Any]:
        rows = np.maximum(np.cumsum(options["reset_mask"]) - 1, 0)
        observations, infos = self.env.reset(seed=seed, options=options)
        return _taken(observations, rows), _taken(infos, rows)


def _taken(batch: Any, rows: Array) -> Any:
    return {name: _taken(part, rows) for name, part in batch.items()} if isinstance(batch, Mapping) else batch[rows]
