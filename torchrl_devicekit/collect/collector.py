"""``BatchCollector``: TorchRL's ``Collector`` as a face over ``RunningEpisodes``, or over workers that each have one.

The stock class reads the options and assembles whole trajectories. All that the package uses of its protected names
is here and in ``saving.py``.
"""

from __future__ import annotations

import functools
import itertools
import math
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import nn
from torchrl.collectors import Collector
from torchrl.envs import EnvBase

from torchrl_devicekit.collect.buffers import MovedPolicy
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


class BatchCollector(Collector):
    """Makes and delivers batches. Its subclass ``DeviceCollector`` adds saving and loading."""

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
        self._asked_act_on, self._has_policy = act_on, policy is not None
        #: Whether steps have been taken that no batch has delivered: during a batch, and after one that failed.
        self._has_undelivered_steps = False
        self._has_begun = self._stop = False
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
        self._user_policy, self._moved_policy = self.policy, None
        if isinstance(policy, nn.Module) and self.policy is not policy:
            self._moved_policy = MovedPolicy(policy, self.policy)
            self._user_policy = self._policy_w_state_dict = policy  # Where the stock class loads and updates weights.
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
            with self._turns.take():
                # Another thread may be waiting in shutdown().
                box = [] if self._stop and not self.closed else list(itertools.islice(batches, 1))
            if not box:
                return
            yield box.pop()  # A variable would keep this batch alive while the next is made.

    def next(self) -> TensorDictBase | None:
        """Return the next batch, or ``None`` after the last."""
        try:
            return super().next()
        except BaseException:
            self._iterator = None  # An exception has ended it.
            raise

    def iterator(self) -> Iterator[TensorDictBase | None]:
        """Yield each batch, or ``None`` once it is in the replay buffer. A batch is new, so it needs no copy."""
        while self._pending is not None or self._frames < self.total_frames:
            yield self._deliver_batch()

    def rollout(self) -> TensorDictBase:
        """Collect one batch, before ``postproc``."""
        with self._turns.take():
            batch = self._collect()
            self._has_undelivered_steps = False
        return batch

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
        with self._turns.hold():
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
        with self._turns.hold():
            return (self._workers or self.env).set_seed(seed, static_seed=static_seed)

    def shutdown(self, timeout: float | None = None, close_env: bool = True, raise_on_error: bool = True) -> None:
        """Stop collecting, and end any workers. Doing so again does nothing.

        Args:
            timeout: How many seconds to wait for a collector that was started with ``start()``.
            close_env: Whether to close the env.
            raise_on_error: Whether an error on the way is raised.
        """
        self._stop = True
        self._turns.stop(getattr(self, "_thread", None))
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
            with self._turns.hold():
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
        is_written = self.replay_buffer is not None and not self._ignore_rb
        with self._turns.take():
            batch, self._pending = self._pending, None
            if batch is None:
                batch = self._process(self._collect())
                if self.post_collect_hook is not None:
                    self._call_post_collect_hook(batch, is_written)
            for part in self._split_for_buffer(batch) if is_written else ():
                self.replay_buffer.extend(part)
                self._record_replay_write(part.numel())
            self._has_undelivered_steps = False
        return None if is_written else batch

    @count_frames
    def _collect(self) -> TensorDictBase:
        if self.closed:
            raise DeviceKitError("The collector has been shut down. Make a new one.")
        with torch.no_grad():
            if self.pre_collect_hook is not None:
                self.pre_collect_hook()
            if self._has_undelivered_steps:  # The last batch was lost.
                self._episodes.trajectories.cut()
            self._has_undelivered_steps = self._has_begun = True
            with nullcontext() if self._moved_policy is None else self._moved_policy.synced():
                batch = self._add_stock_keys(self._episodes.collect(self._make_request()))
            self._record_stepped_frames(batch.shape.numel())
            self._env_state.refresh()
            self._may_have_private_keys = _may_be_private(tuple(batch.columns))
            return self._maybe_set_truncated(batch.on(self._batch_device))

    def _call_post_collect_hook(self, batch: TensorDictBase, is_written: bool) -> None:
        """For a state that the hook saves, the batch counts as delivered, or is carried."""
        try:
            self._pending, self._has_undelivered_steps = batch if is_written else None, False
            self.post_collect_hook(batch)
        finally:
            self._pending, self._has_undelivered_steps = None, True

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
        done_keys = self.env.done_keys if self.track_traj_ids else []
        trajectories = Trajectories(shape, done_keys, self._drop_partial_trajectories)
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
