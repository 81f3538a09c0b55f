"""``Worker``: the collector in a worker process, which knows the host alone."""

from __future__ import annotations

import copy
import random
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.envs import EnvBase

from torchrl_devicekit.collect.host_copy import Parcel
from torchrl_devicekit.collect.local import DeviceCollector
from torchrl_devicekit.devices import is_host, stay_on_host
from torchrl_devicekit.dtypes import Key
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.transforms import NormalizeObservation
from torchrl_devicekit.transforms.moments import Moments

#: The statistics of each normaliser of an env.
Statistics = list[dict[Key, Moments]]


@dataclass
class Request:
    """What a worker needs for one batch."""

    #: Opens as the policy, ``None`` for random actions, and the parameters of the env's transforms.
    parcel: Parcel
    exploration_type: Any
    statistics: Statistics
    #: Whether each normaliser gathers statistics.
    gathering: list[bool]
    #: The state of the learner's env, to start from.
    state: Any = None
    seed: int | None = None
    reset: bool = False


class Worker(DeviceCollector):
    """Builds the host side of an env, and collects on request with the policy that comes with the request."""

    def __init__(self, recipe: Parcel, policy: Any = None, **kwargs: Any) -> None:
        self.closed = True
        stay_on_host()
        torch.set_num_threads(1)
        make, transforms = recipe.open()
        env = make()
        if not is_host(env.device):
            raise DeviceKitError(
                f"The env function builds its env on {env.device}, but workers stay on the host. "
                "Build the simulator on the CPU and pass the device to make_env, or leave out workers."
            )
        for transform in transforms:
            env = env.append_transform(transform)
        super().__init__(env, **{**kwargs, "track_traj_ids": False})

    def __repr__(self) -> str:
        return "Worker"  # Ray starts each line that an actor prints with this.

    def __bool__(self) -> bool:
        return True  # Ray asks as it reports an error, and the stock __len__ raises for an endless collector.

    def ready(self) -> None:
        """Answer, which shows that the env has been built."""

    @torch.no_grad()
    def collect(self, request: Request) -> tuple[TensorDictBase, Statistics]:
        """A batch, and the request's statistics with that batch added."""
        if request.state is not None:
            self._given.load_state_dict(request.state)
        policy, parameters = request.parcel.open(self.env)
        for own, given in zip(self.env.parameters(), parameters, strict=True):
            own.copy_(given)
        parts = normalisers(self.env)
        for normaliser, moments, gathering in zip(parts, request.statistics, request.gathering, strict=True):
            normaliser.train(gathering).moments.update(copy.deepcopy(moments))  # Ray gives read-only arrays.
        if request.seed is not None:
            self.set_seed(request.seed)
            # The env function may have seeded these, alike in every worker.
            torch.manual_seed(request.seed)
            random.seed(request.seed)
            np.random.seed(request.seed % 2**32)
        if request.reset:
            self._carrier = self.env.reset()
        self.exploration_type = request.exploration_type
        return self._gather(policy), [normaliser.moments for normaliser in parts]


def normalisers(env: EnvBase) -> list[NormalizeObservation]:
    """The normalisers of ``env``, in order."""
    return [module for module in env.modules() if isinstance(module, NormalizeObservation)]
