"""``Worker``: the collector in a worker process, which knows the host alone."""

from __future__ import annotations

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from torchrl_devicekit.collect.local import DeviceCollector
from torchrl_devicekit.collect.workers import settings, statistics
from torchrl_devicekit.collect.workers.generators import Generators
from torchrl_devicekit.collect.workers.host_pickle import HostPickle
from torchrl_devicekit.collect.workers.merge import Merge
from torchrl_devicekit.collect.workers.statistics import Statistics
from torchrl_devicekit.core.devices import HOST, is_host, stay_on_host
from torchrl_devicekit.env import sub_envs
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.libs.common.attributes import Task


@dataclass
class Request:
    """What a worker needs for one batch."""

    #: What ``settings.Sender`` packs.
    learner: HostPickle
    exploration_type: Any
    statistics: Statistics
    at_random: bool
    #: The state of the learner's env, to start from.
    state: Any = None
    seed: int | None = None
    reset: bool = False
    #: Whether the learner's own env has stepped, so that changes in its transforms may be an episode's.
    moved: bool = False
    #: Whether the learner's env has made its specs anew.
    new_specs: bool = False


@dataclass
class Answer:
    """What a worker gives for a request."""

    batch: TensorDictBase
    #: The request's, with the batch added.
    statistics: Statistics
    restarted: bool


class Worker(DeviceCollector):
    """Builds the host side of an env, and keeps one replica of the policy, into which it merges each request's."""

    def __init__(self, recipe: HostPickle, policy: Any = None, **kwargs: Any) -> None:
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
        self._replica = None

    def __repr__(self) -> str:
        return "Worker"  # Ray starts each line that an actor prints with this.

    def __bool__(self) -> bool:
        return True  # Ray asks as it reports an error, and the stock __len__ raises for an endless collector.

    def ready(self, index: int, learner: HostPickle) -> None:
        """Note how the learner's env started out. An answer shows that this one has been built."""
        self._generators, self._learner = Generators(index), learner
        self._generators.follow(learner.generator_states())

    def run_tasks(self, tasks: Sequence[Task]) -> list[Any]:
        """The result of each simulator's task."""
        return sub_envs.reachable(self._given).run_tasks(tasks)

    @torch.no_grad()
    def collect(self, request: Request) -> Answer:
        """One batch."""
        if request.new_specs:
            self._given.empty_cache()
            self.env.empty_cache()
        if request.state is not None:
            self._given.load_state_dict(request.state)
        env_has_changed = self._follow(request.learner)
        statistics.write(self.env, request.statistics)
        if request.seed is not None:
            self.set_seed(request.seed)
            # The env function may have seeded these, alike in every worker.
            torch.manual_seed(request.seed)
            random.seed(request.seed)
            np.random.seed(request.seed % 2**32)
        if restart := request.reset or (request.moved and env_has_changed):
            self._carrier = self.env.reset()
        self.exploration_type = request.exploration_type
        batch = self._gather(None if request.at_random else self._replica).on(HOST)
        self._interrupted = False
        return Answer(batch, statistics.read(self.env), restart)

    def _follow(self, learner: HostPickle) -> bool:
        """Take what the learner has changed since its last request. Return whether any of that is the env's."""
        self._generators.follow(learner.generator_states())
        shared, generators = settings.shared_parts(self.env), self._generators.own
        # The new one last: opening a class that came by value also sets the globals that its methods read.
        old_policy, old_attributes, old_parameters = self._learner.open(shared, generators)
        new_policy, new_attributes, new_parameters = learner.open(shared, generators)
        merge = Merge({id(part) for part in (*shared.values(), *generators.values())})
        own = map(vars, settings.transforms_of(self.env))
        for versions in zip(own, old_attributes, new_attributes, strict=True):
            merge(*versions)
        merge(list(self.env.parameters()), old_parameters, new_parameters)
        env_has_changed = bool(merge.changes)
        self._replica, self._learner = merge(self._replica, old_policy, new_policy), learner
        merge.finish()
        return env_has_changed
