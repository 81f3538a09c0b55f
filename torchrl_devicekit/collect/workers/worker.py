"""``Worker``: the collector that runs in a worker process, on the CPU."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.envs import EnvBase, ExplorationType

from torchrl_devicekit.collect.saving import DeviceCollector
from torchrl_devicekit.collect.workers import statistics, updates, worker_state
from torchrl_devicekit.collect.workers.env_functions import EnvSeed, WorkerSeed
from torchrl_devicekit.collect.workers.generators import WorkerGenerators
from torchrl_devicekit.collect.workers.host_pickle import HostPickle
from torchrl_devicekit.collect.workers.merge import Merger
from torchrl_devicekit.collect.workers.statistics import Statistics
from torchrl_devicekit.core.devices import HOST, is_host
from torchrl_devicekit.env import DeviceEnv
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.libs.common.attributes import Task
from torchrl_devicekit.state import sub_envs
from torchrl_devicekit.state.values.generators import seed_global_generators
from torchrl_devicekit.transforms.chain import flatten_specs


@dataclass
class EnvSource:
    """What a worker builds its env from."""

    #: The env function, and the transforms that the learner's collector has appended to its result.
    parts: HostPickle
    #: For the global generators, from which the function may draw.
    seed: int


@dataclass
class EnvReport:
    """What a worker says of the env that it has built."""

    seed: EnvSeed | None
    #: See :func:`describe_env`.
    description: dict[str, str]


@dataclass
class Changes:
    """What brings a worker up to date with the learner."""

    #: An ``updates.Update``.
    update: HostPickle
    statistics: Statistics
    #: The state of the learner's env, to start from.
    state: Mapping[str, Any] | None
    #: Whether the learner's own env has stepped, so that its transforms may hold another episode's state.
    learner_stepped: bool
    #: Whether the learner's env has made its specs anew.
    new_specs: bool


@dataclass
class BatchRequest:
    """What a worker needs for one batch."""

    changes: Changes
    exploration_type: ExplorationType
    at_random: bool
    reset: bool
    seed: WorkerSeed | None


@dataclass
class BatchResult:
    """A worker's answer to a ``BatchRequest``."""

    batch: TensorDictBase
    #: The request's, with the batch added.
    statistics: Statistics
    restarted: bool


class Worker(DeviceCollector):
    """Collects from an env of its own with a replica of the policy, into which it merges the learner's changes.

    Args:
        source: What it builds its env from.
        options: Those of ``DeviceCollector``.
    """

    def __init__(self, source: EnvSource, **options: Any) -> None:
        self.closed = True  # For __del__, if the constructor raises.
        make, transforms = source.parts.load()
        seed_global_generators(source.seed)
        env = require_device_env(make())
        if not is_host(env.device):
            raise DeviceKitError(
                f"The env function builds its env on {env.device}, but workers stay on the host. "
                "Build the base env on the CPU and pass the device to make_env, or leave out workers."
            )
        for transform in transforms:
            env = env.append_transform(transform)
        super().__init__(env, **{**options, "track_traj_ids": False})
        self._replica = self._first_reset = None

    def prepare(self, index: int, update: HostPickle) -> EnvReport:
        """Take this worker's number, and the first update, against which the learner's changes are found."""
        self._generators, self._last_update = WorkerGenerators(index), update
        self._generators.follow(update.get_generator_states())
        return EnvReport(self._given.last_seed, describe_env(self.env))

    def run_tasks(self, tasks: Sequence[Task]) -> list[Any]:
        """Run a task on each sub-env, for the learner's ``call``, ``get_attr`` and ``set_attr``."""
        return sub_envs.find_sub_envs(self._given).run_tasks(tasks)

    @torch.no_grad()
    def collect(self, request: BatchRequest) -> BatchResult:
        """Follow the learner, and collect one batch."""
        restart = self._follow(request.changes) or request.reset
        if request.seed is not None:
            self._given.set_seed(request.seed.env)
            seed_global_generators(request.seed.global_generators)  # The env function may have seeded all alike.
        if restart:
            self._carrier = self.env.reset()
        self.exploration_type = request.exploration_type
        batch = self._gather(None if request.at_random else self._replica).on(HOST)
        return BatchResult(batch, statistics.read(self.env), restart)

    @torch.no_grad()
    def save(self, changes: Changes) -> dict[str, Any]:
        """Follow the learner, and return all that this worker then has of its own."""
        must_restart = self._follow(changes)
        shared = updates.find_shared_objects(self.env)
        learner_policy = changes.update.load(shared, self._generators.by_number).policy
        return {
            "must_restart": must_restart,
            "envs": self._save_envs(),
            "policy": worker_state.find_own_entries(self._replica, learner_policy),
            "generators": self._generators.save(list(changes.update.get_generator_states())),
            "global_generators": worker_state.save_global_generators(),
        }

    def find_mismatch(self, saved: Mapping[str, Any]) -> str | None:
        """Say why :meth:`load` cannot take ``saved``, if it cannot. An exception would end all workers."""
        try:
            self._check_envs(saved["envs"])
        except DeviceKitError as error:
            return str(error)
        return None

    @torch.no_grad()
    def load(self, changes: Changes, saved: Mapping[str, Any], frames: int) -> list[str | None]:
        """Go on from what :meth:`save` returned. Return, for each env, why it starts a new episode, or ``None``."""
        self._replica, self._frames = None, frames
        self._follow(changes)
        worker_state.load_own_entries(self._replica, saved["policy"])
        self._generators.load(list(changes.update.get_generator_states()), saved["generators"])
        reasons = self._load_envs(saved["envs"])
        worker_state.load_global_generators(saved["global_generators"])
        return reasons

    def _follow(self, changes: Changes) -> bool:
        """Take the learner's changes. Return whether they have spoilt the running episodes."""
        if changes.new_specs:
            self._given.empty_cache()
            self.env.empty_cache()
        if changes.state is not None:
            self._given.load_state_dict(changes.state)
        env_has_changed = self._apply(changes.update)
        statistics.write(self.env, changes.statistics)
        return changes.learner_stepped and env_has_changed

    def _apply(self, update: HostPickle) -> bool:
        """Merge what the learner has changed since its last update. Return whether any of that is the env's."""
        self._generators.follow(update.get_generator_states())
        shared, generators = updates.find_shared_objects(self.env), self._generators.by_number
        # The new one last: loading a class that came by value also sets the globals that its methods read.
        old: updates.Update = self._last_update.load(shared, generators)
        new: updates.Update = update.load(shared, generators)
        merger = Merger({id(part) for part in (*shared.values(), *generators.values())})
        own_attributes = map(vars, updates.list_transforms(self.env))
        for versions in zip(own_attributes, old.attributes, new.attributes, strict=True):
            merger.merge(*versions)
        merger.merge(list(self.env.parameters()), old.env_parameters, new.env_parameters)
        env_has_changed = bool(merger.changes)
        old_policy = None if self._replica is None else old.policy
        self._replica, self._last_update = merger.merge(self._replica, old_policy, new.policy), update
        merger.finish()
        return env_has_changed


def require_device_env(env: object) -> DeviceEnv:
    """Return what an env function has built, if workers can use it."""
    if not isinstance(env, DeviceEnv):
        raise DeviceKitError(
            f"The env function returned a {type(env).__name__}, expected what make_env returns, so that "
            "workers can build its host side alone. Add transforms with its append_transform."
        )
    return env


def describe_env(env: EnvBase) -> dict[str, str]:
    """What the envs of all workers must have in common, by name."""
    specs = flatten_specs(env.full_observation_spec, env.full_action_spec, env.full_reward_spec, env.full_done_spec)
    return {
        "the batch size": str(list(env.batch_size)),
        "the transforms": str([type(transform).__name__ for transform in updates.list_transforms(env)]),
        **{repr(key): f"{spec.dtype} of shape {list(spec.shape)}" for key, spec in specs.items()},
    }
