"""``WorkerCollector``: batches from worker processes, put together and sent to the device in the learner's."""

from __future__ import annotations

import copy
import sys
import warnings
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.envs import Transform

from torchrl_devicekit.collect.host.choice import Choice, find_device
from torchrl_devicekit.collect.saving import DeviceCollector
from torchrl_devicekit.collect.workers import statistics, updates
from torchrl_devicekit.collect.workers.env_functions import EnvFunctions, WorkerSeed, derive_resume_seed, spread_seed
from torchrl_devicekit.collect.workers.host_pickle import HostPickle
from torchrl_devicekit.collect.workers.learner_env import close_until_used
from torchrl_devicekit.collect.workers.pool import Backend, PoolAccess, count_reachable
from torchrl_devicekit.collect.workers.weights import warn_if_no_weights
from torchrl_devicekit.collect.workers.worker import (
    BatchRequest,
    Changes,
    EnvReport,
    EnvSource,
    describe_env,
    require_device_env,
)
from torchrl_devicekit.compat.torchrl_compat import Policy
from torchrl_devicekit.core.arguments import require_count
from torchrl_devicekit.core.devices import HOST, is_host
from torchrl_devicekit.core.layers import list_layers
from torchrl_devicekit.engine import Batch
from torchrl_devicekit.env import wrapped
from torchrl_devicekit.errors import DeviceKitError, WorkerError
from torchrl_devicekit.state import episode_state, sub_envs
from torchrl_devicekit.transforms.chain import iter_transforms

_WORKER_OPTIONS = ("max_frames_per_traj", "reset_at_each_iter", "resumable")


class WorkerCollector(DeviceCollector):
    """Gives batches of shape ``[workers, *env.batch_size, time]``.

    Its ``env`` is the learner's copy of the first worker's, and its base env stays closed unless the user steps it.
    The workers follow that env's state and the attributes of its transforms, and the normalisation statistics of all
    that they have seen are merged into it after each batch.
    """

    def __init__(
        self, functions: EnvFunctions, policy: Policy | None, workers: int, backend: Backend, **kwargs: Any
    ) -> None:
        self.closed, self.num_workers = True, workers
        self._pool: PoolAccess | None = None
        env = require_device_env(functions.get_maker(0)())
        if policy is None and "policy_factory" in kwargs:
            policy = kwargs.pop("policy_factory")()
        statistics.refuse_unmergeable(env)
        warn_if_no_weights(policy)
        seed = int(torch.randint(2**31, (), device=HOST)) if env.last_seed is None else env.last_seed
        _ = env.observation_spec  # Normalisers make their empty statistics with the specs.
        transform_count = len(list(iter_transforms(env.transform, by_hooks=True)))
        before = copy.deepcopy(statistics.read(env))
        super().__init__(env, policy, **kwargs)
        statistics.write(env, before)  # The stock constructor's reset is in no batch.
        self._divide_batch(kwargs["frames_per_batch"])
        self._seed, self._ids = seed, np.zeros(self._batch_shape[:-1], np.int64)
        #: Whether the workers take the state of the learner's env. Those with functions of their own keep what these
        #: have set up, and follow only the learner's changes.
        self._shares_state = functions.are_alike
        #: What is due with the next batch: that state, new episodes, and a seed for each worker.
        self._send_state, self._restart = self._shares_state, True
        self._seeds: Sequence[WorkerSeed | None] = ()
        options = {name: value for name, value in kwargs.items() if name in _WORKER_OPTIONS}
        options["frames_per_batch"] = self.requested_frames_per_batch // workers
        # Such as the primers that the stock constructor adds for a recurrent policy.
        appended = [t.clone() for t in list(iter_transforms(env.transform, by_hooks=True))[transform_count:]]
        try:
            self._start_workers(functions, appended, backend, options)
        except BaseException:
            self.shutdown()
            raise

    @property
    def act_on(self) -> str:
        """Always ``"cpu"``: workers stay on the host."""
        return "cpu"

    def set_seed(self, seed: int, static_seed: bool = False) -> int:
        """Start new episodes at the next batch, env ``i`` of all the workers' envs with ``seed + i``."""
        if static_seed:
            raise DeviceKitError("static_seed=True would make all workers collect the same data. Leave it out.")
        require_count("seed", seed, least=0)
        self._seed, self._restart = int(seed), True
        self._seeds = spread_seed(self._seed, self.num_workers, self.n_env)
        return seed + self.num_workers * self.n_env

    def reset(self, index: object = None, **kwargs: Any) -> None:
        """Start new episodes in all workers at the next batch."""
        if index is not None or kwargs:
            raise DeviceKitError("A collector with workers resets all its envs at once. Call reset() alone.")
        self._restart = True

    def shutdown(self, timeout: float | None = None, close_env: bool = True, raise_on_error: bool = True) -> None:
        """End the workers. Doing so again does nothing."""
        if self._pool is not None and self._spares_shutdown():
            return
        try:
            super().shutdown(timeout, close_env, raise_on_error)
        finally:
            if self._pool is not None:
                self._pool.close()

    def state_dict(self) -> OrderedDict[str, Any]:
        """Return the stock entries. With ``resumable=True``, ``"episodes"`` also holds the workers' episodes."""
        with self.device_lock, self._hide_statistics(self.resumable):  # The episodes have them.
            return super().state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any], **kwargs: Any) -> None:
        """Load what :meth:`state_dict` gave. If it does not fit, the collector stays as it was."""
        with self.device_lock, self._hide_statistics(self.resumable):
            super().load_state_dict(state_dict, **kwargs)

    def _hide_statistics(self, hide: bool) -> AbstractContextManager[None]:
        """Silence the warning that the learner's env lacks the statistics of the workers' Gymnasium wrappers."""
        return self._pool.hide_statistics() if hide and self._pool is not None else nullcontext()

    def _start_workers(
        self, functions: EnvFunctions, appended: list[Transform], backend: Backend, options: dict[str, Any]
    ) -> None:
        env, count = self._given, self.num_workers
        self._updates, self._epoch = updates.UpdatePickler(self.env), env.cast.epoch
        self._learner_steps = self._count_learner_steps()
        self._seeds = seeds = spread_seed(self._seed, count, self.n_env)
        # These two need the learner's base env open, and the workers may need it closed.
        sources, envs_each = _pickle_sources(functions, appended, seeds), count_reachable(env)
        close_until_used(env, functions.get_maker(0))
        self._pool = PoolAccess(backend(sources, options), count, envs_each)
        setattr(env, sub_envs.WORKER_POOL, self._pool)
        update = self._updates.dump(None)
        reports: list[EnvReport] = self._call_workers("prepare", [(index, update) for index in range(count)])
        if not functions.are_alike:
            _require_same_layout(describe_env(self.env), reports)
        self._pool.ask_for_statistics()
        if functions.give_own_seeds(found := [report.seed for report in reports]):
            self._seeds = [None if own is None else seeds[index]._replace(env=own) for index, own in enumerate(found)]

    def _spares_shutdown(self) -> bool:
        """A worker's failure, or Ctrl-C, ends all workers. After an error in the learner's process they can go on."""
        error = sys.exc_info()[1]
        return super()._spares_shutdown() and isinstance(error, Exception) and not isinstance(error, WorkerError)

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        return self.num_workers, *super()._batch_shape

    def _choose(self, act_on: str) -> Choice:
        """For the one call that the stock constructor makes here, which stays where the policy is."""
        home = find_device(self.policy)
        return Choice("cpu" if is_host(home or self.env.device) else "device", f"in {self.num_workers} workers")

    def _take_carrier(self) -> None:
        """Nothing to take: the workers have the running episodes."""

    def _update_first_reset(self) -> None:
        """Nothing to update: the workers make their first resets with the first batch."""

    def _load_stock_entries(self, state: Mapping[str, Any], has_policy: bool, options: dict[str, Any]) -> None:
        super()._load_stock_entries(state, has_policy, options)
        self._send_state, self._restart = self._shares_state, True

    def _start_new_episodes(self) -> None:
        self._seeds = spread_seed(derive_resume_seed(self._seed, self._frames), self.num_workers, self.n_env)

    def _save_envs(self) -> dict[str, Any]:
        """The workers first take the learner's changes, so that none is under way when a resumed run loads this."""
        workers = self._call_workers("save", [(self._take_changes(),)] * self.num_workers)
        self._restart |= any(worker["must_restart"] for worker in workers)
        return {
            "workers": workers,
            "transforms": episode_state.save_episode_state(self.env),
            "restart": self._restart,
            "seeds": [seed and list(seed) for seed in self._seeds],
        }

    def _check_envs(self, saved: Mapping[str, Any]) -> None:
        for index, mismatch in enumerate(self._call_workers("find_mismatch", [(own,) for own in saved["workers"]])):
            if mismatch is not None:
                raise DeviceKitError(f"Worker {index} cannot resume. {mismatch}")
        episode_state.check_episode_state(self.env, saved["transforms"])

    def _load_envs(self, saved: Mapping[str, Any]) -> list[str | None]:
        episode_state.load_episode_state(self.env, saved["transforms"])
        changes = self._take_changes()
        by_worker = self._call_workers("load", [(changes, own, self._frames) for own in saved["workers"]])
        self._restart, self._seeds = saved["restart"], [seed and WorkerSeed(*seed) for seed in saved["seeds"]]
        is_new = np.array(by_worker, object).astype(bool).reshape(self._ids.shape)
        if is_new.any():
            self._ids[is_new] = self._draw_ids(int(is_new.sum()))
        return [reason for reasons in by_worker for reason in reasons]

    def _store(self, batch: TensorDictBase) -> None:
        """Write each worker's part by itself, as ``MultiSyncCollector`` does, unless the storage fits the whole."""
        storage_ndim = getattr(getattr(self.replay_buffer, "storage", None), "ndim", 1)
        # split_trajs or postproc may have reshaped the batch.
        is_by_worker = not self.split_trajs and batch.shape == self._batch_shape
        for part in batch.unbind(0) if is_by_worker and storage_ndim < batch.ndim else [batch]:
            super()._store(part)

    def _gather(self, policy: Policy | None) -> Batch:
        if policy is not None and any(map(torch.nn.parameter.is_lazy, getattr(policy, "parameters", list)())):
            self._acting.call(policy, self._carrier.exclude("collector"))  # Or each would make weights of its own.
        common = self._take_changes(), self.exploration_type, policy is None, self._restart
        answers = self._call_workers("collect", [(BatchRequest(*common, seed),) for seed in self._seeds])
        with self.device_lock:
            statistics.merge(self.env, [answer.statistics for answer in answers])
        if any(answer.restarted for answer in answers):
            self._cut_trajectories()
        elif self.reset_at_each_iter:
            self._ids = self._new_ids()
        self._seeds, self._restart = [None] * self.num_workers, False
        return Batch.whole(TensorDict.maybe_dense_stack([answer.batch for answer in answers]))

    def _call_workers(self, method: str, arguments: list[tuple[object, ...]]) -> list[Any]:
        assert self._pool is not None
        return self._pool.call_workers(method, arguments)

    def _take_changes(self) -> Changes:
        """Return what the workers have yet to follow. The caller must send it to them."""
        env, steps = self._given, self._count_learner_steps()
        with self.device_lock, self._hide_statistics(True):  # Each worker has its wrappers' statistics itself.
            changes = Changes(
                self._updates.dump(self._given_policy),
                statistics.read(self.env),
                state=env.state_dict() if self._send_state else None,
                learner_stepped=steps != self._learner_steps,
                new_specs=env.cast.epoch is not self._epoch,
            )
        self._send_state, self._learner_steps, self._epoch = False, steps, env.cast.epoch
        return changes

    def _count_learner_steps(self) -> tuple[int, int]:
        """A value that changes when the user steps the learner's env, which may open another base env."""
        return id(list_layers(self._given)[-1]), wrapped.find_step_version(self._given)

    def _divide_batch(self, frames: int) -> None:
        envs = self.num_workers * self.n_env
        self.frames_per_batch = -(-frames // envs)  # In the stock class this counts steps.
        self.requested_frames_per_batch = self.frames_per_batch * envs
        if frames % envs:
            warnings.warn(
                f"frames_per_batch={frames} is no multiple of the workers' {envs} envs, so a batch has "
                f"{self.requested_frames_per_batch} frames.",
                stacklevel=5,
            )


def _pickle_sources(functions: EnvFunctions, appended: list[Transform], seeds: list[WorkerSeed]) -> list[EnvSource]:
    try:
        count = 1 if functions.are_alike else len(seeds)
        parts = [HostPickle((functions.get_maker(index), appended)) for index in range(count)]
    except Exception as error:
        raise updates.make_send_error("env function", error) from error
    return [EnvSource(parts[index % count], seed.global_generators) for index, seed in enumerate(seeds)]


def _require_same_layout(expected: dict[str, str], reports: list[EnvReport]) -> None:
    for index, report in enumerate(reports):
        for name in {**expected, **report.description}:
            found, wanted = (side.get(name, "nothing") for side in (report.description, expected))
            if found != wanted:
                raise DeviceKitError(
                    f"For {name}, the env of worker {index} has {found}, expected {wanted}, as the first has. One "
                    "batch holds the data of all workers, so give their envs the same keys, shapes and transforms."
                )
