"""``DeviceCollector``: TorchRL's ``Collector`` as a face over ``RunningEpisodes``, or over workers that each have one.

The stock class reads the options and assembles whole trajectories. All that the package uses of its protected names
is here.
"""

from __future__ import annotations

import functools
import itertools
import math
import os
import sys
import threading
import warnings
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import nn
from torchrl.collectors import Collector
from torchrl.envs import EnvBase

from torchrl_devicekit.collect.buffers import DeviceCopy
from torchrl_devicekit.collect.episodes import Request, RunningEpisodes
from torchrl_devicekit.collect.host.acting import Acting
from torchrl_devicekit.collect.host.choice import ActOn
from torchrl_devicekit.collect.trajectories import IDS, Trajectories
from torchrl_devicekit.collect.turns import Turns
from torchrl_devicekit.collect.workers.group import WorkerGroup
from torchrl_devicekit.compat.torchrl_compat import Policy
from torchrl_devicekit.core.devices import HOST, is_host
from torchrl_devicekit.core.frame_counter import count_frames, restart_clock
from torchrl_devicekit.core.keys import Key, as_path
from torchrl_devicekit.core.transfer import iter_tensors
from torchrl_devicekit.engine import Batch
from torchrl_devicekit.engine.placement import WHOLE
from torchrl_devicekit.env import DeviceEnv, wrapped
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.state import collector_state, replay
from torchrl_devicekit.state.collector_state import BATCH_KEY, EPISODES_KEY
from torchrl_devicekit.state.policy_memory import load_policy_memory, save_policy_memory
from torchrl_devicekit.state.snapshot import restore_on_error
from torchrl_devicekit.state.values.generators import preserve_global_generators


class DeviceCollector(Collector):
    """What :func:`make_collector` returns. ``act_on`` tells where the policy acts, and ``act_on_reason`` why."""

    env: EnvBase
    frames_per_batch: int
    requested_frames_per_batch: int
    _frames: int
    _iter: int
    _episodes: RunningEpisodes | WorkerGroup

    def __init__(
        self,
        env: EnvBase,
        policy: Policy | None,
        *,
        act_on: ActOn = "auto",
        resumable: bool = False,
        workers: WorkerGroup | None = None,
        **options: Any,
    ) -> None:
        self.closed, self._workers, self._turns = True, workers, Turns()
        self.resumable, self.num_workers = resumable, 0 if workers is None else workers.size
        self._given_env, self._asked_act_on, self._has_policy = env, act_on, policy is not None
        #: Whether steps have been taken that no batch has delivered: during a batch, and after one that failed.
        self._has_undelivered_steps = self._has_begun = self._stop = False
        #: The batch that is on its way to the replay buffer, and the one that ``return_same_td`` fills again.
        self._pending: TensorDictBase | None = None
        self._reused: TensorDictBase | None = None
        if isinstance(policy, nn.Module) and not any(hasattr(m, "make_tensordict_primer") for m in policy.modules()):
            # Or the stock class warns that a policy without memory needs an InitTracker.
            options.setdefault("auto_register_policy_transforms", False)
        try:
            with self._turns.take():
                super().__init__(env, policy, **options)
                self._require_room()
                self._episodes.acting.log(self._acting_policy)
        except BaseException:
            self.shutdown(close_env=False, raise_on_error=False)
            raise
        self.__dict__.pop("state_dict", None)  # Our env gives one to each stock Collector. This class needs none.
        #: The caller's policy. The stock constructor copies it if an option names another accelerator.
        self._own_policy, self._copy = self.policy, None
        if isinstance(policy, nn.Module) and self.policy is not policy:
            self._copy = DeviceCopy(policy, self.policy)
            self._own_policy = self._policy_w_state_dict = policy  # Where the stock class loads and updates weights.
        # A recurrent policy's next state is in no root key once an episode has ended.
        self._compacted = [key for key in self._compact_next_keys if key not in self._policy_output_keys]
        self._examples = dict(iter_tensors(self._final_rollout)) if self._use_buffers else {}
        device_env = wrapped.find_device_env(self.env)
        self._placed = self.env if device_env is None else device_env.cast
        self._env_state = collector_state.EnvState(env if isinstance(env, DeviceEnv) else self.env, workers is None)

    @property
    def act_on(self) -> str:
        """Where the policy acts: ``"cpu"`` or ``"device"``."""
        return "cpu" if self._workers else self._episodes.acting.choice.act_on

    @property
    def act_on_reason(self) -> str:
        """Why the policy acts there. It names the module and the attribute that keep it on the device, if any do."""
        return self._episodes.acting.choice.reason

    @property
    def device_lock(self) -> threading.RLock:
        """Held while the collector uses the device. A learner in another thread holds it while it does."""
        return self._turns.device_lock

    @device_lock.setter
    def device_lock(self, lock: threading.RLock) -> None:
        self._turns.device_lock = lock

    def __iter__(self) -> Iterator[TensorDictBase]:
        """Yield the batches, each made in one turn. Unlike the stock class, it can go on after an exception."""
        self._iteration_started = True
        by_frames = self.trajs_per_batch is None and self.replay_write_mode != "trajectory"
        batches = self.iterator() if by_frames else self._iter_by_trajectories()
        while True:
            try:
                with self._turns.take():
                    # Another thread may be waiting in shutdown().
                    box = [] if self._stop and not self.closed else list(itertools.islice(batches, 1))
            except BaseException:
                self._iterator = None
                if self._workers is not None and self._workers.pool.is_closed:  # A worker has failed, or Ctrl-C came.
                    self.shutdown()
                raise
            if not box:
                return
            yield box.pop()  # A variable would keep this batch alive while the next is made.

    def iterator(self) -> Iterator[TensorDictBase | None]:
        """Yield each batch, or ``None`` once it is in the replay buffer. A batch is new, so it needs no copy."""
        while self._pending is not None or self._frames < self.total_frames:
            yield self._deliver_batch()

    @count_frames
    def rollout(self) -> TensorDictBase:
        """Collect one batch, before ``postproc``."""
        if self.closed:
            raise DeviceKitError("The collector has been shut down. Make a new one.")
        is_part_of_a_turn = self._turns.collecting == threading.get_ident()
        with nullcontext() if is_part_of_a_turn else self._turns.take(), torch.no_grad():
            if self.pre_collect_hook is not None:
                self.pre_collect_hook()
            if self._has_undelivered_steps:
                self._episodes.trajectories.cut()
            self._has_undelivered_steps = self._has_begun = True
            with nullcontext() if self._copy is None else self._copy.synced():
                batch = self._episodes.collect(self._make_request())
            self._record_stepped_frames(batch.shape.numel())
            result = self._maybe_set_truncated(self._add_stock_keys(batch).on(self._batch_device))
            self._env_state.refresh()
            self._has_undelivered_steps = is_part_of_a_turn
        self._may_have_private_keys = _may_be_private(tuple(batch.columns))
        return result

    def pause(self) -> AbstractContextManager[None]:
        """Return a context in which no batch is collected or written, for use under ``start()``.

        Entering it waits for the running batch. A state that is saved inside it resumes exactly.

        Raises:
            DeviceKitError: In a hook or under ``device_lock``, where that wait would never end.
        """
        return self._turns.pause()

    def reset(self, index: Any = None, **kwargs: Any) -> None:
        """Start new episodes.

        Args:
            index: The envs of a batch to reset, or ``None`` for all. With workers it must be ``None``.
            **kwargs: Passed to the env's ``reset``.
        """
        marked = None
        with self.device_lock:
            if index is None:
                self._flush_trajectory_assembly()
            else:
                marked = torch.zeros(*self.env.batch_size, 1, dtype=torch.bool, device=self.env.device or HOST)
                marked[index] = True
            self._episodes.reset(None if marked is None else marked[..., 0].numpy(force=True), **kwargs)

    def set_seed(self, seed: int, static_seed: bool = False) -> int:
        """Seed the env, and return a seed for another. Workers start new episodes, their env ``i`` with ``seed + i``.

        Args:
            seed: The seed.
            static_seed: Whether all envs of a batch get the same seed. Workers refuse that.
        """
        return (self._workers or self.env).set_seed(seed, static_seed=static_seed)

    def state_dict(self) -> OrderedDict[str, Any]:
        """Return the stock entries. With ``resumable=True``, ``"episodes"`` also holds the running episodes.

        It can be called at any moment. While a batch is under way, the state leaves the episodes out and warns. In a
        ``post_collect_hook``, it carries the batch that has yet to reach the replay buffer.
        """
        with self.device_lock, self._hide_wrapper_statistics():
            episodes = self._save_episodes() if self.resumable else None
            state: OrderedDict[str, Any] = OrderedDict()
            if isinstance(self.policy, nn.Module):
                state["policy_state_dict"] = self._own_policy.state_dict()
            state["env_state_dict"] = self._env_state.read(not (self._has_undelivered_steps or self.closed))
            state.update(frames=self._frames, iter=self._iter, collector_progress=self._progress_state_dict())
            if self.track_traj_ids:
                state["traj_pool"] = {"traj_id": torch.tensor(self._episodes.trajectories.next_id, device=HOST)}
            if self.policy_version_tracker is not None:
                state["policy_version"] = self.policy_version
            if self._pending is not None:
                state[BATCH_KEY] = collector_state.save_batch(self._pending, self._batch_device or HOST)
        return state if episodes is None else OrderedDict({**state, EPISODES_KEY: episodes})

    def load_state_dict(self, state_dict: Mapping[str, Any], **kwargs: Any) -> None:
        """Load a saved state, on any device. If it is damaged or does not fit, the collector stays as it was.

        Args:
            state_dict: What :meth:`state_dict` gave. A resumable collector replays the episodes in it.
            **kwargs: Passed to the ``load_state_dict`` of the env and of the policy, as ``strict`` is.
        """
        collector_state.require_stock_entries(
            state_dict, isinstance(self.policy, nn.Module), kwargs.get("strict", True)
        )
        episodes = state_dict.get(EPISODES_KEY) if self.resumable else None
        pending = state_dict.get(BATCH_KEY) if self.replay_buffer is not None else None
        with self.device_lock, self._hide_wrapper_statistics(), preserve_global_generators(self.env.device):
            if pending is not None:
                pending = collector_state.load_batch(pending, self._batch_device or HOST)
            if episodes is not None:
                self._check_episodes(episodes)
            self._load_stock_entries(state_dict, kwargs)
            if episodes is not None:
                self._load_episodes(episodes)
            elif self._frames and not self._has_begun:
                self._episodes.start_anew(self._frames)
                self._has_begun = True
                if self.resumable or EPISODES_KEY in state_dict:
                    reason = "the state has no episodes" if self.resumable else "this collector lacks resumable=True"
                    collector_state.warn_of_new_episodes([reason])
            self._pending = pending
            self._env_state.refresh()

    def shutdown(self, timeout: float | None = None, close_env: bool = True, raise_on_error: bool = True) -> None:
        """Stop collecting, and end any workers. Doing so again does nothing.

        Args:
            timeout: How many seconds to wait for a collector that was started with ``start()``.
            close_env: Whether to close the env.
            raise_on_error: Whether an error on the way is raised.
        """
        self._stop = True
        self._turns.stop()
        try:
            super().shutdown(timeout, close_env, raise_on_error)
        finally:
            if self._workers is not None:
                self._workers.close()

    def async_shutdown(self, timeout: float | None = None, close_env: bool = True) -> None:
        """``shutdown()``, under the name that goes with ``start()``."""
        self.shutdown(timeout, close_env)

    def close(self) -> None:
        """``shutdown()``."""
        self.shutdown()

    def fake_tensordict(self) -> TensorDictBase:
        """Return a batch of zeros."""
        if not hasattr(self, "_final_rollout"):
            with self._turns.take():
                self._maybe_make_final_rollout(make_rollout=True)
        zeros = self._final_rollout.expand(*self._batch_shape).clone().zero_().refine_names(..., "time")
        return self._postproc(self._maybe_set_truncated(zeros))

    @property
    def _acting_policy(self) -> Policy | None:
        """``None`` where the stock class has put in a ``RandomPolicy`` of its own."""
        return self._wrapped_policy if self._has_policy else None

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        return *self._episodes.batch_size, self.frames_per_batch

    @property
    def _batch_device(self) -> torch.device | None:
        return self.storing_device or self._placed.device

    # One batch.

    def _make_request(self) -> Request:
        random_frames = self.init_random_frames - self._frames
        if random_frames > 0 and self.replay_buffer is not None:  # As in stock, a filled buffer ends the warm-up.
            random_frames = min(random_frames, self.init_random_frames - self.replay_buffer.write_count)
        if random_frames > 0:
            restart_clock()  # For devicekit compare: these frames say nothing about the speed of training.
        policy, left = self._acting_policy, self.total_frames - self._frames
        return Request(
            self.frames_per_batch, policy, self.exploration_type, self.reset_at_each_iter, random_frames, left
        )

    def _add_stock_keys(self, batch: Batch) -> Batch:
        """Those of a policy that has not acted yet are zeros."""
        for key in self._examples.keys() - batch.columns.keys():
            if batch.get(key) is None:
                example = self._examples[key]
                shape = (*batch.shape, *example.shape[self._final_rollout.ndim :])
                batch.set(key, torch.zeros(shape, dtype=example.dtype, device=HOST))
        batch.drop(self._compacted)
        return batch

    def _deliver_batch(self) -> TensorDictBase | None:
        """Return the next batch, or write it to the replay buffer. One that a loaded state has carried comes first."""
        if self._pending is None:
            batch = self._process(self.rollout())
            is_written = self.replay_buffer is not None and not self._ignore_rb
            self._pending, self._has_undelivered_steps = batch if is_written else None, False
            try:
                if self.post_collect_hook is not None:
                    self.post_collect_hook(batch)
            except BaseException:
                self._pending, self._has_undelivered_steps = None, True
                raise
            if not is_written:
                return batch
        self._has_undelivered_steps, batch, self._pending = True, self._pending, None
        for part in self._split_for_buffer(batch):
            self.replay_buffer.extend(part)
            self._record_replay_write(part.numel())
        self._has_undelivered_steps = False
        return None

    def _process(self, batch: TensorDictBase) -> TensorDictBase:
        """Count a batch, and apply the options that change it."""
        self._iter, self._frames = self._iter + 1, self._frames + batch.numel()
        if self._frames >= self.total_frames and not self.resumable:  # A resumable one has yet to save its episodes.
            self.env.close()
        if self.split_trajs or self.postproc is not None or self._may_have_private_keys:
            batch = self._postproc(batch)  # Its search for private keys takes as long as two steps.
        if self.return_same_td:
            fits = self._reused is not None and self._reused.shape == batch.shape
            batch = self._reused = self._reused.update(batch) if self._reused is not None and fits else batch
        return batch

    def _split_for_buffer(self, batch: TensorDictBase) -> list[TensorDictBase]:
        """As under ``MultiSyncCollector``, each worker's part is written alone, unless the storage fits the whole."""
        # split_trajs or postproc may have reshaped the batch.
        if not (self._workers and self._workers.rows) or self.split_trajs or batch.shape != self._batch_shape:
            return [batch]
        storage_ndim = getattr(getattr(self.replay_buffer, "storage", None), "ndim", 1)
        return list(batch.unbind(0)) if storage_ndim < batch.ndim else [batch]

    # Saving and loading.

    def _save_episodes(self) -> dict[str, Any] | None:
        """Return the entry. If there can be none now, warn, so that the rest of the state is still saved."""
        try:
            self._require_between_batches()
            entries = {
                "layout": self._describe_layout(),
                "envs": self._episodes.save(),
                "trajectory_ids": self._episodes.trajectories.ids.tolist(),
                "next_trajectory_id": self._episodes.trajectories.next_id,
                "interrupted": self._has_undelivered_steps,
                "gave_up_cpu": self._episodes.acting.fallback_reason,
                "policy_memory": save_policy_memory(self.policy, self.env.device),
            }
            return collector_state.seal(entries)
        except DeviceKitError as error:
            message = f"This state leaves the episodes out, so a run that loads it starts new episodes. {error}"
            warnings.warn(message, stacklevel=3)
            return None

    def _require_between_batches(self) -> None:
        if self.closed:
            raise DeviceKitError("The collector has been shut down.")
        if self.is_running() and not self._turns.is_own_turn_or_pause():
            raise DeviceKitError("The collector's thread is running: save inside `with collector.pause():`.")
        if self._has_undelivered_steps and (self._turns.collecting is not None or self._episodes.is_in_step()):
            raise DeviceKitError("A batch is under way, or was cut short: save between batches to keep the episodes.")

    def _check_episodes(self, saved: Mapping[str, Any]) -> None:
        collector_state.require_whole(EPISODES_KEY, saved)
        try:
            if saved["layout"] != (expected := self._describe_layout()):
                raise DeviceKitError(f"The episodes were saved with {saved['layout']}, but this has {expected}.")
            self._episodes.check(saved["envs"])
        except DeviceKitError as error:
            fix = f"To load the rest and start new episodes, delete the state's {EPISODES_KEY!r} entry."
            raise DeviceKitError(f"{error} {fix}") from error

    def _load_stock_entries(self, state: Mapping[str, Any], options: dict[str, Any]) -> None:
        with restore_on_error(self._own_policy, self.env):
            if not isinstance(self.policy, nn.Module) and "env_state_dict" in state:
                # The stock method would insist on the state of a policy that has none.
                self.env.load_state_dict(state["env_state_dict"], **options)
                state = {key: value for key, value in state.items() if key != "env_state_dict"}
                options = {**options, "strict": False}
            super().load_state_dict(state, **options)
        if state.get("traj_pool") is not None:
            self._episodes.trajectories.next_id = int(state["traj_pool"]["traj_id"])
        self._episodes.trajectories.cut()
        if self._workers is not None:
            self._workers.follow_loaded_state()

    def _load_episodes(self, saved: Mapping[str, Any]) -> None:
        trajectories, self._has_begun = self._episodes.trajectories, True
        trajectories.ids, trajectories.next_id = (
            np.array(saved["trajectory_ids"], np.int64),
            saved["next_trajectory_id"],
        )
        for policy in (self.policy, self._own_policy):
            load_policy_memory(policy, saved.get("policy_memory", {}), self.env.device)
        reasons = self._episodes.load(saved["envs"], self._frames)
        self._has_undelivered_steps = saved["interrupted"]
        if saved["gave_up_cpu"] is not None:
            self._episodes.acting.move_to_device(saved["gave_up_cpu"])
        collector_state.warn_of_new_episodes(reasons)

    def _describe_layout(self) -> str:
        return f"workers={self.num_workers} and an env of batch size {list(self.env.batch_size)}"

    def _hide_wrapper_statistics(self) -> AbstractContextManager[None]:
        """The learner's env warns that it lacks the statistics of the workers' wrappers. Saved episodes have them."""
        return self._workers.pool.hide_statistics() if self._workers and self.resumable else nullcontext()

    def _require_room(self) -> None:
        """A batch that cannot fit would end in the system killing the process, hours later."""
        step = sum(tensor.numel() * tensor.element_size() for _, tensor in iter_tensors(self._carrier))
        needed = 2 * step * self.requested_frames_per_batch // self.n_env
        if sys.platform != "win32" and needed > (memory := os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")):
            raise DeviceKitError(
                f"frames_per_batch is {self.requested_frames_per_batch:,}, which takes {needed / 1e9:,.0f} GB; "
                f"expected a batch within this machine's {memory / 1e9:,.0f} GB. Pass less."
            )

    # What the stock class calls.

    def _get_policy_and_device(self, policy: Policy) -> tuple[Policy, object]:
        """The stock class's copy would follow only the weights. On the host our CPU copy acts, which follows all."""
        return (policy, None) if is_host(self.policy_device) else super()._get_policy_and_device(policy)

    def _setup_frames_per_batch(self, frames_per_batch: int) -> None:
        """In the stock class, ``frames_per_batch`` counts an env's steps, and ``n_env`` the envs of one batch."""
        self.n_env = self.env.batch_size.numel() * math.prod(self._workers.rows if self._workers else ())
        super()._setup_frames_per_batch(frames_per_batch)
        self.n_env = self.env.batch_size.numel()

    def _make_carrier(self) -> None:
        """Start the episodes, now that the env has all its transforms. The carrier serves only as an example."""
        shape = self.env.batch_size if self._workers is None else (self.num_workers, *self.env.batch_size)
        trajectories = Trajectories(shape, self.env.done_keys * self.track_traj_ids, self._drop_partial_trajectories)
        policy, steps = self._acting_policy, self.frames_per_batch
        if self._workers is None:
            if self.resumable:
                replay.record_episodes(self.env)
            self._episodes = RunningEpisodes(self.env, policy, steps, self._asked_act_on, trajectories, self._turns)
        else:
            self._episodes = self._workers.start(self.env, policy, trajectories, self._turns, self.resumable)
        self._carrier = self._episodes.example.copy()
        if self.track_traj_ids:
            self._carrier.set(IDS, torch.zeros(self.env.batch_size, dtype=torch.int64, device=HOST))

    def _maybe_make_final_rollout(self, make_rollout: bool) -> None:
        """The stock class keeps a buffer of a whole batch; one step is enough to know its keys.

        If it calls the policy, that call shows whether the policy can act on the host.
        """
        steps, self.frames_per_batch, policy = self.frames_per_batch, 1, self._wrapped_policy
        if self._has_policy:
            self._wrapped_policy_maybe_compiled = _Routed(policy, self._episodes.acting)
        try:
            super()._maybe_make_final_rollout(make_rollout)
        finally:
            self.frames_per_batch, self._wrapped_policy_maybe_compiled = steps, policy

    def _maybe_fallback_update(self, policy_or_weights: object = None, *, model_id: str | None = None) -> None:
        """What ``update_policy_weights_`` does. Without weights that is nothing: each batch takes the policy's own."""
        if policy_or_weights is None and model_id in (None, "policy"):
            return
        if isinstance(policy_or_weights, nn.Module):  # The stock method is documented to take one, and fails on it.
            policy_or_weights = TensorDict.from_module(policy_or_weights)
        super()._maybe_fallback_update(policy_or_weights, model_id=model_id)


class _Routed:
    """A policy that is called where it will act."""

    def __init__(self, policy: Policy, acting: Acting) -> None:
        self._policy, self._acting = policy, acting

    def __call__(self, tensordict: TensorDictBase) -> TensorDictBase:
        return self._acting.call(self._policy, tensordict)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._policy, name)


@functools.lru_cache(16)
def _may_be_private(keys: tuple[Key, ...]) -> bool:
    return WHOLE in keys or any(name.startswith("_") for key in keys for name in as_path(key))
