"""``Worker``: what runs in a worker process, on the CPU, and the messages that it exchanges with the learner."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from tensordict import TensorDictBase
from torch import nn
from torchrl.envs import EnvBase, Transform, TransformedEnv

from torchrl_devicekit.collect.buffers import BufferKey, BufferLog, Buffers, list_buffers, write_buffer
from torchrl_devicekit.collect.episodes import Request, RunningEpisodes
from torchrl_devicekit.collect.trajectories import Trajectories
from torchrl_devicekit.collect.turns import Turns
from torchrl_devicekit.collect.workers import updates
from torchrl_devicekit.collect.workers.env_functions import EnvSeed, WorkerSeed
from torchrl_devicekit.collect.workers.generators import WorkerGenerators
from torchrl_devicekit.collect.workers.host_pickle import HostPickle
from torchrl_devicekit.collect.workers.merge import Merger
from torchrl_devicekit.compat.torchrl_compat import Policy
from torchrl_devicekit.core.devices import HOST, is_host
from torchrl_devicekit.env import DeviceEnv
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.libs.common.attributes import Task
from torchrl_devicekit.state import collector_state, replay, statistics, sub_envs
from torchrl_devicekit.state.policy_memory import load_policy_memory, save_policy_memory
from torchrl_devicekit.state.statistics import Statistics
from torchrl_devicekit.state.values.generators import (
    read_global_generators,
    seed_global_generators,
    write_global_generators,
)
from torchrl_devicekit.state.values.tensors import TensorEncoder
from torchrl_devicekit.transforms.chain import flatten_specs


class EnvReport(NamedTuple):
    """What a worker says of the env that it has built."""

    seed: EnvSeed | None
    #: See :func:`describe_env`.
    description: dict[str, str]


class Changes(NamedTuple):
    """What brings a worker up to date with the learner."""

    #: An ``updates.Update``.
    update: HostPickle
    statistics: Statistics
    #: How often the learner has changed each of the policy's buffers.
    buffer_changes: dict[BufferKey, int]
    #: The state of the learner's env, to start from.
    state: Mapping[str, Any] | None
    #: This changes when the learner's own env steps, so that its transforms may hold another episode's state.
    step_mark: object
    #: How often the learner's env has made its specs anew.
    spec_changes: int


class Order(NamedTuple):
    """What a worker needs for one batch."""

    changes: Changes
    #: Without its policy, which is in ``changes``.
    request: Request
    restarts: bool
    seed: WorkerSeed | None


class Answer(NamedTuple):
    """A worker's answer to an ``Order``."""

    batch: TensorDictBase
    #: The order's, with the batch added.
    statistics: Statistics
    #: Whether the batch does not continue the worker's last.
    has_restarted: bool
    #: From the first worker alone: the policy's buffers that the batch has changed.
    buffers: Buffers


class Worker:
    """Collects from an env of its own with a replica of the policy, into which it merges the learner's changes.

    Args:
        index: Its number.
        parts: The env function, the transforms that the learner's collector has appended to that function's result,
            and those that it has wrapped around it.
        seed: For the global generators, from which the function may draw.
        resumable: Whether its episodes can be saved.
    """

    def __init__(self, index: int, parts: HostPickle, seed: int, resumable: bool) -> None:
        make, appended, around = parts.load()
        seed_global_generators(seed)
        self._device_env = self.env = require_device_env(make())
        self._index, self._turns, self._generators = index, Turns(), WorkerGenerators(index)
        self._replica: Policy | None = None
        self._networks: list[nn.Module] = []
        try:
            self._start_episodes(appended, around, resumable)
        except BaseException:
            self.close()
            raise

    def prepare(self, changes: Changes) -> EnvReport:
        """Take the learner's present state, against which its later changes are found."""
        self._last = changes
        self._generators.follow(changes.update.get_generator_states())
        return EnvReport(self._device_env.last_seed, describe_env(self.env))

    def run_tasks(self, tasks: Sequence[Task]) -> list[Any]:
        """Run a task on each sub-env, for the learner's ``call``, ``get_attr`` and ``set_attr``."""
        return sub_envs.find_sub_envs(self._device_env).run_tasks(tasks)

    @torch.no_grad()
    def collect(self, order: Order) -> Answer:
        """Follow the learner, and collect one batch."""
        must_restart = self._follow(order.changes)
        self._cut_ids.clear()
        if order.seed is not None:
            self._device_env.set_seed(order.seed.env)
            seed_global_generators(order.seed.global_generators)  # The env function may have seeded all alike.
        if must_restart or order.restarts:
            self._episodes.reset()
        buffers = BufferLog(nn.ModuleList(self._networks if self._index == 0 else []))
        buffers.find_changed()
        with self._turns.take():
            batch = self._episodes.collect(order.request._replace(policy=self._replica)).on(HOST)
        return Answer(batch, statistics.read([self.env, *self._networks]), bool(self._cut_ids), buffers.find_changed())

    @torch.no_grad()
    def save(self, changes: Changes) -> dict[str, Any]:
        """Follow the learner, and return all that this worker then has of its own."""
        must_restart = self._follow(changes)
        learner_policy = changes.update.load(updates.find_shared_objects(self.env), self._generators.by_number).policy
        return {
            "must_restart": must_restart,
            "envs": self._episodes.save(),
            "policy": collector_state.find_own_entries(self._replica, learner_policy),
            "policy_memory": save_policy_memory(self._replica),
            "generators": self._generators.save(list(changes.update.get_generator_states())),
            "global_generators": TensorEncoder().encode(read_global_generators()),
        }

    def find_mismatch(self, saved: Mapping[str, Any]) -> str | None:
        """Say why :meth:`load` cannot take ``saved``, if it cannot. An exception would end all workers."""
        try:
            self._episodes.check(saved["envs"])
        except DeviceKitError as error:
            return str(error)
        return None

    @torch.no_grad()
    def load(self, changes: Changes, saved: Mapping[str, Any], frames: int) -> list[str | None]:
        """Go on from what :meth:`save` returned. Return, for each env, why it starts a new episode, or ``None``."""
        self._replica = None
        self._follow(changes)
        collector_state.load_own_entries(self._replica, saved["policy"])
        load_policy_memory(self._replica, saved.get("policy_memory", {}))
        self._generators.load(list(changes.update.get_generator_states()), saved["generators"])
        reasons = self._episodes.load(saved["envs"], frames)
        write_global_generators(TensorEncoder().decode(saved["global_generators"]))
        return reasons

    def close(self) -> None:
        """Close the env."""
        self.env.close(raise_if_closed=False)

    def _start_episodes(self, appended: list[Transform], around: list[Transform], resumable: bool) -> None:
        if not is_host((env := self._device_env).device):
            raise DeviceKitError(
                f"The env function builds its env on {env.device}, but workers stay on the host. "
                "Build the base env on the CPU and pass the device to make_env, or leave out workers."
            )
        for transform in appended:
            env.append_transform(transform)
        self.env = TransformedEnv(env, *around) if around else env
        if resumable:
            replay.record_episodes(env)
        self._cut_ids: list[int] = []
        trajectories = Trajectories(
            env.batch_size, [], self._cut_ids.extend
        )  # The learner gives the batches their ids.
        self._episodes = RunningEpisodes(self.env, None, 1, "auto", trajectories, self._turns)
        self._episodes.first_reset = None  # The first order restarts the episodes anyway.

    def _follow(self, changes: Changes) -> bool:
        """Take the learner's changes. Return whether they have spoilt the running episodes."""
        last, self._last = self._last, changes
        if changes.spec_changes != last.spec_changes:
            self._device_env.empty_cache()
            self.env.empty_cache()
        if changes.state is not None:
            self._device_env.load_state_dict(changes.state)
        env_has_changed = self._merge(last, changes)
        statistics.write([self.env, *self._networks], changes.statistics)
        return changes.step_mark != last.step_mark and env_has_changed

    def _merge(self, last: Changes, changes: Changes) -> bool:
        """Merge what the learner has changed since its last update. Return whether any of that is the env's."""
        self._generators.follow(changes.update.get_generator_states())
        shared, generators = updates.find_shared_objects(self.env), self._generators.by_number
        # The new one last: loading a class that came by value also sets the globals that its methods read.
        old: updates.Update = last.update.load(shared, generators)
        new: updates.Update = changes.update.load(shared, generators)
        own = None if self._replica is None else (self._replica, self._networks)
        # A buffer that the learner has only taken from the first worker must not go on to the others.
        buffers = list_buffers(nn.ModuleList(new.networks))
        counts, counts_before = changes.buffer_changes, last.buffer_changes
        changed = {key for key in buffers if own is None or counts.get(key) != counts_before.get(key)}
        kept = {id(value) for key, value in buffers.items() if key not in changed and value is not None}
        merger = Merger({id(part) for part in (*shared.values(), *generators.values())}, kept)
        own_attributes = map(vars, updates.list_transforms(self.env))
        for versions in zip(own_attributes, old.attributes, new.attributes, strict=True):
            merger.merge(*versions)
        merger.merge(list(self.env.parameters()), old.env_parameters, new.env_parameters)
        env_has_changed = bool(merger.changes)
        before = None if own is None else (old.policy, old.networks)
        self._replica, self._networks = merger.merge(own, before, (new.policy, new.networks))
        merger.finish()
        for key in changed:  # Also one that the learner has set back to the value that it last sent.
            write_buffer(nn.ModuleList(self._networks), key, buffers[key])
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
