"""``WorkerGroup``: the learner's side of a collector's workers."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import nn
from torchrl.envs import EnvBase

from torchrl_devicekit.collect.buffers import BufferLog
from torchrl_devicekit.collect.episodes import Request
from torchrl_devicekit.collect.host.acting import Acting
from torchrl_devicekit.collect.host.choice import Choice, find_device
from torchrl_devicekit.collect.trajectories import Trajectories
from torchrl_devicekit.collect.turns import Turns
from torchrl_devicekit.collect.workers import updates
from torchrl_devicekit.collect.workers.env_functions import EnvFunctions, WorkerSeed, spread_seed
from torchrl_devicekit.collect.workers.host_pickle import HostPickle, find_networks
from torchrl_devicekit.collect.workers.learner_env import close_until_used
from torchrl_devicekit.collect.workers.pool import BackendStarter, Pool
from torchrl_devicekit.collect.workers.worker import (
    Answer,
    Changes,
    EnvReport,
    Order,
    Worker,
    describe_env,
    require_device_env,
)
from torchrl_devicekit.compat.torchrl_compat import Policy
from torchrl_devicekit.core.arguments import require_count
from torchrl_devicekit.core.arrays import Array
from torchrl_devicekit.core.devices import HOST, is_host
from torchrl_devicekit.core.layers import list_layers
from torchrl_devicekit.core.seeds import mix_seeds
from torchrl_devicekit.engine import Batch
from torchrl_devicekit.env import wrapped
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.libs.common.attributes import SubEnvs
from torchrl_devicekit.state import episode_state, statistics, sub_envs


class WorkerGroup:
    """Stands in for ``RunningEpisodes``, of which each worker has one. A batch has a row for each worker.

    ``env`` is the learner's copy of the first worker's env, and its base env stays closed unless the user steps it. The
    workers follow its state and the attributes of its transforms, and their statistics are merged into it.
    """

    def __init__(self, functions: EnvFunctions, size: int, start_backend: BackendStarter) -> None:
        self._functions, self.size, self._start_backend = functions, size, start_backend
        #: The dimensions that a batch has before the env's.
        self.rows: tuple[int, ...] = (size,)
        self.device_env = env = require_device_env(functions.get_maker(0)())
        statistics.refuse_unmergeable(env)
        self._own_transforms = len(updates.list_transforms(env))
        self._seed = int(torch.randint(2**31, (), device=HOST)) if env.last_seed is None else env.last_seed
        #: The workers that have yet to get the state of the learner's env.
        self._lacking_state: set[int] = set()
        self._is_started = False

    def start(
        self, env: EnvBase, policy: Policy | None, trajectories: Trajectories, turns: Turns, resumable: bool
    ) -> WorkerGroup:
        """Start the workers. ``env`` is ``device_env`` with what the stock constructor has added, such as primers."""
        self.env, self._policy, self.trajectories, self._turns = env, policy, trajectories, turns
        #: For the few calls that the policy gets in this process, which are made where it is.
        place = Choice("cpu" if is_host(find_device(policy) or env.device) else "device", f"in {self.size} workers")
        self.acting = Acting(env, policy, lambda: place, False, turns)
        self.batch_size, self._envs_each = torch.Size([*self.rows, *env.batch_size]), env.batch_size.numel()
        _ = env.observation_spec  # Normalisers make their empty statistics with the specs.
        before = copy.deepcopy(statistics.read([env]))
        with torch.no_grad():
            self.example = env.reset().clear_device_()
        statistics.write([env], before)  # That reset is in no batch.
        self._networks = find_networks(policy)
        self._updates, self._buffers = updates.UpdatePickler(env), BufferLog(nn.ModuleList(self._networks))
        self._epoch, self._spec_changes = self.device_env.cast.epoch, 0
        seeds = spread_seed(self._seed, self.size, self._envs_each)
        # These two need the learner's base env open, and the workers may need it closed.
        makers, reachable = self._pickle_workers(seeds, resumable), _count_reachable(self.device_env)
        close_until_used(self.device_env, self._functions.get_maker(0))
        self.pool, self._is_started = Pool(self._start_backend(makers), self.size, reachable), True
        setattr(self.device_env, sub_envs.WORKER_POOL, self.pool)
        reports: list[EnvReport] = self.pool.call_all("prepare", [(self._read_changes(None),)] * self.size)
        if not self._functions.are_alike:
            _require_same_layout(describe_env(env), reports)
        self.pool.ask_for_statistics()
        #: What is due with each worker's next batch: its seed, and, for those in the set, a reset.
        self._seeds: list[WorkerSeed | None] = list(seeds)
        self._restarting = set(range(self.size))
        if self._functions.give_own_seeds(found := [report.seed for report in reports]):
            self._seeds = [None if own is None else seeds[index]._replace(env=own) for index, own in enumerate(found)]
        self.follow_loaded_state()
        return self

    def collect(self, request: Request) -> Batch:
        """Have each worker take the next steps, and put their batches together."""
        changes = self._prepare_batch(request)
        orders = [(self._make_order(index, changes, request),) for index in range(self.size)]
        with self._turns.release_device():
            answers = self.pool.call_all("collect", orders)
        self._learn_from(answers, changes)
        self.trajectories.cut(np.array([answer.has_restarted for answer in answers]))
        batch = Batch.whole(TensorDict.maybe_dense_stack([answer.batch for answer in answers]))
        self.trajectories.label(batch)
        return batch

    def reset(self, marked: Array | None = None, **options: Any) -> None:
        """Start new episodes in all workers at the next batch."""
        if marked is not None or options:
            raise DeviceKitError("A collector with workers resets all its envs at once. Call reset() alone.")
        self._restarting = set(range(self.size))

    def set_seed(self, seed: int, static_seed: bool) -> int:
        """Start new episodes at the next batch, env ``i`` of all the workers' envs with ``seed + i``."""
        if static_seed:
            raise DeviceKitError("static_seed=True would make all workers collect the same data. Leave it out.")
        require_count("seed", seed, least=0)
        self._seed, self._seeds = int(seed), list(spread_seed(int(seed), self.size, self._envs_each))
        self.reset()
        return seed + self.size * self._envs_each

    def start_anew(self, frames: int) -> None:
        """Have a run that resumes after ``frames`` frames start episodes that are not those with which it began."""
        seed = mix_seeds(*np.ravel(self._seed).tolist(), frames)
        self._seeds = list(spread_seed(seed, self.size, self._envs_each))

    def follow_loaded_state(self) -> None:
        """Restart the workers from the state of the learner's env. Those with functions of their own keep theirs."""
        self._lacking_state = set(range(self.size)) if self._functions.are_alike else set()
        self.reset()

    def save(self) -> dict[str, Any]:
        """Return each worker's state. They first take the learner's changes, so that none is under way in it."""
        workers = self.pool.call_all("save", [(self._read_changes(self._policy),)] * self.size)
        self._lacking_state = set()
        if any(worker["must_restart"] for worker in workers):
            self.reset()
        return {
            "workers": workers,
            "transforms": episode_state.save_episode_state(self.env),
            "restart": bool(self._restarting),
            "seeds": [seed and list(seed) for seed in self._seeds],
        }

    def check(self, saved: Mapping[str, Any]) -> None:
        """Raise unless :meth:`load` can take ``saved``. Nothing is changed."""
        for index, mismatch in enumerate(self.pool.call_all("find_mismatch", [(own,) for own in saved["workers"]])):
            if mismatch is not None:
                raise DeviceKitError(f"Worker {index} cannot resume. {mismatch}")
        episode_state.check_episode_state(self.env, saved["transforms"])

    def load(self, saved: Mapping[str, Any], frames: int) -> list[str | None]:
        """Resume the saved episodes. Return, for each env, why it starts a new one instead, or ``None``."""
        episode_state.load_episode_state(self.env, saved["transforms"])
        changes = self._read_changes(self._policy)
        by_worker = self.pool.call_all("load", [(changes, own, frames) for own in saved["workers"]])
        self._lacking_state, self._restarting = set(), set(range(self.size) if saved["restart"] else ())
        self._seeds = [seed and WorkerSeed(*seed) for seed in saved["seeds"]]
        self.trajectories.cut(np.array(by_worker, object).astype(bool).reshape(self.trajectories.ids.shape))
        return [reason for reasons in by_worker for reason in reasons]

    def close(self) -> None:
        """End the workers. Doing so again does nothing."""
        if self._is_started:
            self.pool.close()

    def _prepare_batch(self, request: Request) -> Changes:
        policy = None if request.random_frames > 0 else self._policy
        if policy is not None and any(map(torch.nn.parameter.is_lazy, getattr(policy, "parameters", list)())):
            self.acting.call(policy, self.example.copy())  # Or each worker would make weights of its own.
        return self._read_changes(self._policy)

    def _learn_from(self, answers: list[Answer], sent: Changes) -> None:
        """Take what the workers' batches have added to the statistics, and the first worker's buffers."""
        statistics.merge([self.env, *self._networks], sent.statistics, [answer.statistics for answer in answers])
        self._buffers.take(answers[0].buffers, sent.buffer_changes)

    def _make_order(self, index: int, changes: Changes, request: Request) -> Order:
        """Return the order for a worker's next batch, with all that is due. The caller must send it."""
        changes = changes if index in self._lacking_state else changes._replace(state=None)
        order = Order(changes, request._replace(policy=None), index in self._restarting, self._seeds[index])
        self._seeds[index] = None
        self._restarting.discard(index)
        self._lacking_state.discard(index)
        return order

    def _read_changes(self, policy: Policy | None) -> Changes:
        env = self.device_env
        if env.cast.epoch is not self._epoch:
            self._epoch, self._spec_changes = env.cast.epoch, self._spec_changes + 1
        with self.pool.hide_statistics():  # Each worker has its wrappers' statistics itself.
            return Changes(
                self._updates.dump(policy, [] if policy is None else self._networks),
                copy.deepcopy(statistics.read([self.env, *self._networks])),
                self._buffers.count_changes(),
                state=env.state_dict() if self._lacking_state else None,
                step_mark=(id(list_layers(env)[-1]), wrapped.find_step_version(env)),
                spec_changes=self._spec_changes,
            )

    def _pickle_workers(self, seeds: Sequence[WorkerSeed], resumable: bool) -> list[partial[Worker]]:
        appended = [part.clone() for part in updates.list_transforms(self.device_env)[self._own_transforms :]]
        around = [] if self.env is self.device_env else [self.env.transform.clone()]
        try:
            count = 1 if self._functions.are_alike else self.size
            parts = [HostPickle((self._functions.get_maker(index), appended, around)) for index in range(count)]
        except Exception as error:
            raise updates.make_send_error("env function", error) from error
        return [partial(Worker, i, parts[i % count], seed.global_generators, resumable) for i, seed in enumerate(seeds)]


class AsyncWorkerGroup(WorkerGroup):
    """A batch is one worker's. That worker gets the present weights and starts its next as this one is handed over."""

    def __init__(self, functions: EnvFunctions, size: int, start_backend: BackendStarter) -> None:
        super().__init__(functions, size, start_backend)
        self.rows = ()
        #: What each worker was sent with its running batch.
        self._sent: dict[int, Changes] = {}

    def collect(self, request: Request) -> Batch:
        """Return the batch that is ready first."""
        self._start_idle_workers(request, handed_over=0)
        with self._turns.release_device():
            index, answer = self.pool.receive()
        self._learn_from([answer], self._sent[index])
        if answer.has_restarted:
            self.trajectories.cut(index)
        self.trajectories.label(batch := Batch.whole(answer.batch), index)
        self._start_idle_workers(request, handed_over=1)
        return batch

    def reset(self, marked: Array | None = None, **options: Any) -> None:
        """Start new episodes in all workers, and drop the batches that continue the old ones."""
        super().reset(marked, **options)
        while self.pool.busy:
            self.pool.receive()

    def _start_idle_workers(self, request: Request, handed_over: int) -> None:
        """No batch is started that the run would not deliver, and the first that are started are the random ones."""
        for index in sorted(set(range(self.size)) - self.pool.busy):
            ahead = (len(self.pool.busy) + handed_over) * request.steps * self.batch_size.numel()
            if ahead and ahead >= request.frames_left:
                return
            own = request._replace(random_frames=request.random_frames - ahead)
            order = self._make_order(index, self._prepare_batch(own), own)
            self._sent[index] = order.changes
            self.pool.send(index, "collect", order)


def _count_reachable(env: EnvBase) -> int | None:
    """Return the number of sub-envs of ``env``, or ``None`` if no task can be run on them."""
    with contextlib.suppress(DeviceKitError):
        if isinstance(found := sub_envs.find_sub_envs(env), SubEnvs):
            return found.count_envs()
    return None


def _require_same_layout(expected: dict[str, str], reports: list[EnvReport]) -> None:
    for index, report in enumerate(reports):
        for name in {**expected, **report.description}:
            found, wanted = (side.get(name, "nothing") for side in (report.description, expected))
            if found != wanted:
                raise DeviceKitError(
                    f"For {name}, the env of worker {index} has {found}, expected {wanted}, as the first has. One "
                    "batch holds the data of all workers, so give their envs the same keys, shapes and transforms."
                )
