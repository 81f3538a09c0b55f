"""``PettingZooEnv``: the TorchRL env over a PettingZoo env or a batch of them."""

from __future__ import annotations

import functools
from typing import Any

from torchrl_devicekit.core.devices import host_default
from torchrl_devicekit.core.seeds import Seed
from torchrl_devicekit.libs.common.batches import list_makers, open_batch
from torchrl_devicekit.libs.common.host_env import HostEnv
from torchrl_devicekit.libs.common.info import InfoKeys, parse_info_keys
from torchrl_devicekit.libs.pettingzoo.array_env import PettingZooArrayEnv
from torchrl_devicekit.libs.pettingzoo.game import is_pettingzoo


class PettingZooEnv(HostEnv):
    """A TorchRL env on the host, in the env's own floats, over a PettingZoo env or a function that returns one.

    Its groups, keys and episode ends are those of ``PettingZooWrapper(use_mask=True, done_on_any=False)``, and its
    arguments are :func:`make_env`'s. Like that wrapper it resets each env once, to learn what ``info`` holds.
    """

    def __init__(
        self,
        env: Any,
        *,
        num_envs: int | None = None,
        parallel: bool | int = False,
        info_keys: InfoKeys = (),
        seed: Seed = None,
        frame_skip: int = 1,
        categorical_action_encoding: bool = False,
    ) -> None:
        makers = list_makers(env, is_pettingzoo(env), num_envs, parallel)
        adapt = functools.partial(
            PettingZooArrayEnv,
            categorical=bool(categorical_action_encoding),
            info_keys=parse_info_keys(info_keys),
            frame_skip=frame_skip,
        )
        with host_default():
            batch = open_batch(makers, parallel, adapt, seed)
        super().__init__(batch, num_envs is not None)
        self._set_seed(seed)

    @property
    def group_map(self) -> dict[str, list[Any]]:
        """The agents of each group, in the order of its rows."""
        return {name: list(agents) for name, agents in self.runner.schema.groups.items()}

    @property
    def pettingzoo_env(self) -> Any:
        """The PettingZoo env underneath; with ``num_envs``, the list of envs (``None`` if parallel)."""
        return self.get_library_envs()

    def __repr__(self) -> str:
        groups = ", ".join(f"{name}: {len(agents)}" for name, agents in self.group_map.items())
        return f"PettingZooEnv({groups}, batch_size={list(self.batch_size)})"
