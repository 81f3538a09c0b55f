"""``LoopCollector``: the stock ``Collector`` with a loop of its own. Tests compare the two classes' batches.

All that the package uses of the stock class's protected names is here and in the subclasses.
"""

from __future__ import annotations

import functools
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import nn
from torchrl.collectors import Collector
from torchrl.envs import EnvBase
from torchrl.envs.utils import set_exploration_type

from torchrl_devicekit.collect import trajectories
from torchrl_devicekit.collect.first_reset import FirstReset
from torchrl_devicekit.collect.host import choice
from torchrl_devicekit.collect.host.acting import Acting
from torchrl_devicekit.compat.torchrl_compat import TORCHRL, Policy
from torchrl_devicekit.core.arrays import Array
from torchrl_devicekit.core.devices import HOST
from torchrl_devicekit.core.dtypes import to_array
from torchrl_devicekit.core.flat import Flat
from torchrl_devicekit.core.frame_counter import count_frames, restart_clock
from torchrl_devicekit.core.keys import Key, as_path
from torchrl_devicekit.core.layers import advance_step_version, get_step_version, list_layers
from torchrl_devicekit.core.transfer import iter_tensors, move_tensordict
from torchrl_devicekit.engine import Batch, RolloutState
from torchrl_devicekit.engine.placement import WHOLE, Placement
from torchrl_devicekit.env import wrapped
from torchrl_devicekit.errors import DeviceKitError

_IDS = ("collector", "traj_ids")


@functools.lru_cache(16)
def _may_be_private(keys: tuple[Key, ...]) -> bool:
    return WHOLE in keys or any(name.startswith("_") for key in keys for name in as_path(key))


class _Routed:
    """A policy whose calls go through ``Acting``."""

    def __init__(self, policy: Policy, acting: Acting) -> None:
        self._policy, self._acting = policy, acting

    def __call__(self, tensordict: TensorDictBase) -> TensorDictBase:
        return self._acting.call(self._policy, tensordict)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._policy, name)


class LoopCollector(Collector):
    """Collects batches by the engine's loop. Its subclass ``DeviceCollector`` adds saving and loading."""

    num_workers = 0
    frames_per_batch: int
    requested_frames_per_batch: int
    env: EnvBase
    _acting: Acting
    #: The inputs of the next step, while the stock class's methods hold them as a tensordict.
    _opened: TensorDictBase | None
    #: The same as the engine's loop keeps them, and the last of those that no interrupted step has spoilt.
    _rollout_state: RolloutState
    _last_data: Flat
    #: The id of each env's running trajectory.
    _ids: Array
    #: Whether steps have been taken that no batch has delivered.
    _interrupted: bool

    def __init__(
        self, env: EnvBase, policy: Policy | None = None, *, act_on: choice.ActOn = "auto", **kwargs: Any
    ) -> None:
        self.closed = True  # For __del__, if the constructor raises.
        #: Held while the collector uses the device. A learner in another thread holds it while it does.
        self.device_lock = threading.RLock()
        self._given, self._asked, self._has_no_policy = env, act_on, policy is None
        self._core, self._base_env = wrapped.find_device_env(env), list_layers(env)[-1]
        #: The threads that are inside ``__iter__``.
        self._iterating: set[int] = set()
        self._same: TensorDictBase | None = None
        self._may_have_private_keys = True
        if isinstance(policy, nn.Module) and not any(hasattr(m, "make_tensordict_primer") for m in policy.modules()):
            # Or the stock class warns that a policy without memory needs an InitTracker.
            kwargs.setdefault("auto_register_policy_transforms", False)
        #: It is ``None`` from the first batch on.
        self._first_reset: FirstReset | None = (first_reset := FirstReset(env))
        super().__init__(env, policy, **kwargs)
        first_reset.note(self.env)
        #: The caller's policy, if the stock constructor has copied it to another device.
        self._source = policy if isinstance(policy, nn.Module) and self.policy is not policy else None
        self._require_room()
        self._acting.log(self._given_policy)
        # A recurrent policy's next state is in no root key once an episode has ended.
        self._compacted = [key for key in self._compact_next_keys if key not in self._policy_output_keys]
        self._examples = dict(iter_tensors(self._final_rollout)) if self._use_buffers else {}
        self._flags = [("next", *as_path(key)) for key in self.env.done_keys]

    @property
    def act_on(self) -> str:
        """Where the policy acts: ``"cpu"`` or ``"device"``."""
        return self._acting.choice.act_on

    @property
    def act_on_reason(self) -> str:
        """Why the policy acts there. It names the module and the attribute that keep it on the device, if any do."""
        return self._acting.choice.reason

    def __iter__(self) -> Iterator[TensorDictBase]:
        """Unlike the stock class, it can go on after an exception. It holds ``device_lock`` except while envs step."""
        batches = super().__iter__()
        while True:
            self._iterating.add(thread := threading.get_ident())
            try:
                with self.device_lock:
                    box = [next(batches)]
            except StopIteration:
                return
            except BaseException:
                self._iterator, self._interrupted = None, True
                raise
            finally:
                self._iterating.discard(thread)
            yield box.pop()  # A variable would keep this batch alive while the next is made.

    def iterator(self) -> Iterator[TensorDictBase | None]:
        """Yield each batch, or ``None`` once it is in the replay buffer. A batch is new, so it needs no copy."""
        while self._frames < self.total_frames:
            yield self._next_batch()

    @count_frames
    def rollout(self) -> TensorDictBase:
        """Collect one batch, before ``postproc``."""
        if self.closed:
            raise DeviceKitError("The collector has been shut down. Make a new one.")
        with torch.no_grad():
            with self.device_lock:
                if self.pre_collect_hook is not None:
                    self.pre_collect_hook()
                if self._source is not None:
                    self.policy.load_state_dict(self._source.state_dict())
                self._update_first_reset()
                self._take_carrier()
                self._first_reset = None
            if self._interrupted:
                self._cut_trajectories()
            self._interrupted = True
            if at_random := self._should_use_random_frames():
                restart_clock()  # For devicekit compare: these frames say nothing about the speed of training.
            batch = self._gather(None if at_random else self._given_policy)
            if TORCHRL >= (0, 15):
                self._record_stepped_frames(batch.shape.numel())
            with self.device_lock:
                self._complete(batch)
                device = self.storing_device or (self.env if self._core is None else self._core.cast).device
                result = self._maybe_set_truncated(batch.on(device))
        self._interrupted, self._may_have_private_keys = False, _may_be_private(tuple(batch.columns))
        return result

    def reset(self, index: object = None, **kwargs: Any) -> None:
        """Start new episodes.

        Args:
            index: The envs of a batch to reset, or ``None`` for all.
            **kwargs: Passed to the env's ``reset``.
        """
        if index is not None and self._has_lost_episodes():
            index = None
        # The stock method writes into the carrier, and expects it on the env's device.
        self._carrier = move_tensordict(self._carrier, self.env.device or HOST).clone()
        super().reset(index, **kwargs)
        self._step_version = get_step_version(self._base_env)
        if self._first_reset is not None:
            self._first_reset.note(self.env)

    def shutdown(self, timeout: float | None = None, close_env: bool = True, raise_on_error: bool = True) -> None:
        """Stop collecting. Doing so again does nothing.

        Args:
            timeout: How many seconds to wait for a collector that was started with ``start()``.
            close_env: Whether to close the env.
            raise_on_error: Whether an error on the way is raised.
        """
        if not self._spares_shutdown():
            super().shutdown(timeout, close_env, raise_on_error)

    def fake_tensordict(self) -> TensorDictBase:
        """A batch of zeros."""
        if not hasattr(self, "_final_rollout"):
            self._maybe_make_final_rollout(make_rollout=True)
        zeros = self._final_rollout.expand(*self._batch_shape).clone().zero_().refine_names(..., "time")
        return super()._postproc(self._maybe_set_truncated(zeros))

    def close(self) -> None:
        """``shutdown()``."""
        self.shutdown()

    @property
    def _given_policy(self) -> Policy | None:
        """``None`` where the stock class has put in a ``RandomPolicy`` of its own."""
        return None if self._has_no_policy else self._wrapped_policy

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        return *self.env.batch_size, self.frames_per_batch

    @property
    def _carrier(self) -> TensorDictBase:
        """The stock class's inputs of the next step. The loop keeps a flat dict, and takes these at its next batch."""
        if self._opened is None:
            data = self._rollout_state.data or self._last_data
            self._opened = Placement(self.env, None).nest(data).copy().clear_device_()
            if self.track_traj_ids:
                self._opened.set(_IDS, torch.from_numpy(self._ids))
        return self._opened

    @_carrier.setter
    def _carrier(self, carrier: TensorDictBase) -> None:
        self._opened, self._rollout_state, self._interrupted = carrier, RolloutState({}), False
        self._step_version = get_step_version(self._base_env)

    @_carrier.deleter
    def _carrier(self) -> None:
        self._opened, self._rollout_state = None, RolloutState()

    def _update_first_reset(self) -> None:
        """If statistics were loaded since the constructor's reset, make that reset again."""
        if self._first_reset is not None and not self._has_lost_episodes() and self._first_reset.is_outdated(self.env):
            self._take_carrier()
            self._go_on_from(self._first_reset.repeat(self.env))

    def _go_on_from(self, data: TensorDictBase) -> None:
        self._rollout_state, self._step_version = RolloutState({WHOLE: data}), get_step_version(self._base_env)

    def _choose(self, act_on: choice.ActOn) -> choice.Choice:
        return choice.choose(act_on, self.env, self._given_policy, self.frames_per_batch)

    def _take_carrier(self) -> None:
        """Take the next step's inputs back from the stock class's methods, if they have had them."""
        if self._opened is not None:
            self._ids = to_array(self._opened.get(_IDS)) if self.track_traj_ids else self._new_ids()
            if self._rollout_state.data is not None:
                self._rollout_state.data = {WHOLE: self._opened.exclude("collector")}
            self._opened = None

    def _cut_trajectories(self) -> None:
        """Give every env a new trajectory id, since the steps that follow do not continue the last that went out."""
        self._ids = self._new_ids()
        if TORCHRL >= (0, 15):
            self._flush_trajectory_assembly()

    def _gather(self, policy: Policy | None) -> Batch:
        """Take the next steps under ``policy``, or under random actions."""
        self._take_carrier()
        state = self._rollout_state
        self._last_data = state.data or self._last_data
        if self._has_lost_episodes():
            state.data = None
            self._cut_trajectories()
        elif self.reset_at_each_iter and TORCHRL >= (0, 14, 1):
            self._ids = self._new_ids()
        try:
            with set_exploration_type(self.exploration_type):
                return self._acting.run(policy, state, self.frames_per_batch, self.reset_at_each_iter)
        finally:
            advance_step_version(self._base_env)
            self._step_version = get_step_version(self._base_env)

    def _has_lost_episodes(self) -> bool:
        """Return whether a step was cut short, or other code has stepped an env whose state is not in its data."""
        if self._rollout_state.data is None:
            return True
        has_stepped = get_step_version(self._base_env) != self._step_version
        return has_stepped and self._core is not None and not wrapped.is_stateless(self._core)

    def _next_batch(self) -> TensorDictBase | None:
        # Not inline: a generator's variable would keep the last batch alive while the next is made.
        self._iter += 1
        if holds_lock := threading.get_ident() in self._iterating:
            self.device_lock.release()
        try:
            batch = self.rollout()
        finally:
            if holds_lock:
                self.device_lock.acquire()
        self._increment_frames(batch.numel())
        if self.split_trajs or self.postproc is not None or self._may_have_private_keys:
            batch = self._postproc(batch)  # Its search for private keys takes as long as two steps.
        if self.return_same_td:
            fits = self._same is not None and self._same.shape == batch.shape
            batch = self._same = self._same.update(batch) if self._same is not None and fits else batch
        if self.post_collect_hook is not None:
            self.post_collect_hook(batch)
        if self.replay_buffer is None or self._ignore_rb or self.return_same_td:
            return batch
        self._store(batch)
        return None

    def _store(self, batch: TensorDictBase) -> None:
        """Write a batch to the replay buffer."""
        self.replay_buffer.extend(batch)
        if TORCHRL >= (0, 15):
            self._record_replay_write(batch.numel())

    def _should_use_random_frames(self) -> bool:
        """The stock method counts only the buffer's writes, each of which can be a whole row of frames."""
        return self._frames < (self.init_random_frames or 0) and super()._should_use_random_frames()

    def _complete(self, batch: Batch) -> None:
        """Give ``batch`` the stock keys. Those of a policy that has not acted yet are zeros there."""
        if self.track_traj_ids:
            ended = trajectories.find_ends([batch.get(key) for key in self._flags], batch.shape)
            ids, self._ids = trajectories.assign_ids(self._ids, ended, self._draw_ids)
            batch.set(_IDS, ids)
        for key in self._examples.keys() - batch.columns.keys():
            if batch.get(key) is None:
                example = self._examples[key]
                shape = (*batch.shape, *example.shape[self._final_rollout.ndim :])
                batch.set(key, torch.zeros(shape, dtype=example.dtype, device=HOST))
        batch.drop(self._compacted)

    def _new_ids(self) -> Array:
        shape = self._batch_shape[:-1]
        return self._draw_ids(int(np.prod(shape))).reshape(shape)

    def _draw_ids(self, count: int) -> Array:
        with HOST:
            return to_array(self._traj_pool.get_traj_and_increment(count, device=HOST))

    def _spares_shutdown(self) -> bool:
        """Whether the running ``shutdown()`` is the one with which the stock iterator answers any exception."""
        return threading.get_ident() in self._iterating and sys.exc_info()[1] is not None

    def _require_room(self) -> None:
        """A batch that cannot fit would end in the system killing the process, hours later."""
        step = sum(tensor.numel() * tensor.element_size() for _, tensor in iter_tensors(self._carrier))
        needed = 2 * step * self.frames_per_batch
        if sys.platform != "win32" and needed > (memory := os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")):
            raise DeviceKitError(
                f"frames_per_batch is {self.requested_frames_per_batch:,}, which takes {needed / 1e9:,.0f} GB; "
                f"expected a batch within this machine's {memory / 1e9:,.0f} GB. Pass less."
            )

    def _make_carrier(self) -> None:
        super()._make_carrier()
        self._last_data = {WHOLE: self._carrier.exclude("collector")}
        choose = functools.partial(self._choose, self._asked)
        self._acting = Acting(self.env, self._given_policy, choose, self._asked == "cpu", self.device_lock)

    def _maybe_fallback_update(self, policy_or_weights: object = None, *, model_id: str | None = None) -> None:
        """What ``update_policy_weights_`` does. Without weights that is nothing: each batch takes the policy's own."""
        if policy_or_weights is None and model_id in (None, "policy"):
            return
        if isinstance(policy_or_weights, nn.Module):  # The stock method is documented to take one, and fails on it.
            policy_or_weights = TensorDict.from_module(policy_or_weights)
        super()._maybe_fallback_update(policy_or_weights, model_id=model_id)
        if self._source is not None and model_id in (None, "policy"):
            self._source.load_state_dict(self.policy.state_dict())  # Or the next batch would undo the update.

    def _maybe_make_final_rollout(self, make_rollout: bool) -> None:
        """The stock class keeps a buffer of a whole batch; one step is enough to know its keys.

        If it calls the policy, that call shows whether the policy can act on the host.
        """
        steps, self.frames_per_batch = self.frames_per_batch, 1
        policy = self._wrapped_policy
        if not self._has_no_policy:
            self._wrapped_policy_maybe_compiled = _Routed(policy, self._acting)
        try:
            super()._maybe_make_final_rollout(make_rollout)
        finally:
            self.frames_per_batch, self._wrapped_policy_maybe_compiled = steps, policy
