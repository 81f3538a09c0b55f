"""``DeviceCollector``: the stock ``Collector`` with a loop of its own.

All that the package uses of the stock class's protected members stands here. Tests compare the two classes' batches.
"""

from __future__ import annotations

import contextlib
import logging
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import nn
from torchrl.collectors import Collector
from torchrl.envs import EnvBase
from torchrl.envs.utils import _aggregate_end_of_traj, set_exploration_type

from torchrl_devicekit.collect import choice, trajectories
from torchrl_devicekit.collect.acting import Actor, Job
from torchrl_devicekit.collect.host_copy import lives_on_host, tensors_of
from torchrl_devicekit.devices import HOST, is_host
from torchrl_devicekit.dtypes import Array, to_array
from torchrl_devicekit.env import DeviceEnv
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.transfer import move_tensordict, tensor_leaves
from torchrl_devicekit.upstream import Policy

LOG = logging.getLogger("torchrl_devicekit")

_IDS = ("collector", "traj_ids")


class DeviceCollector(Collector):
    """What :func:`make_collector` returns. ``act_on`` tells where the policy acts, and ``act_on_reason`` why."""

    frames_per_batch: int
    requested_frames_per_batch: int
    _carrier: TensorDictBase

    def __init__(self, env: EnvBase, policy: Any = None, *, act_on: str = "auto", **kwargs: Any) -> None:
        self.closed = True  # For __del__, if the constructor raises.
        if lives_on_host(policy) and not is_host(env.device) and kwargs.get("device") is None:
            kwargs["policy_device"] = kwargs.get("policy_device") or HOST  # Or the stock trial step would fail.
        if isinstance(policy, nn.Module) and not any(hasattr(m, "make_tensordict_primer") for m in policy.modules()):
            # Or the stock class warns that a policy without memory needs an InitTracker.
            kwargs.setdefault("auto_register_policy_transforms", False)
        super().__init__(env, policy, **kwargs)
        #: ``max_frames_per_traj`` wraps this in a stock env, whose state would lack all of this one's.
        self._given = env
        #: The caller's policy, if the stock constructor has copied it to another device.
        self._source = policy if isinstance(policy, nn.Module) and self.policy is not policy else None
        # The stock RandomPolicy samples from a copy of the spec, and so knows nothing of action masks.
        self._has_no_policy = policy is None
        sample = self._carrier.exclude("collector")
        if any(map(nn.parameter.is_lazy, tensors_of(self.policy))):
            with torch.no_grad():  # Or each copy would make weights of its own.
                self._wrapped_policy(move_tensordict(sample, self.policy_device or self.env.device or HOST))
        self.act_on, self.act_on_reason = self._choose(act_on, sample)
        LOG.info("The policy acts on %s (%s).", "cpu" if self.act_on == "cpu" else self.env.device, self.act_on_reason)
        self._actor = Actor(self.env, on_host=self.act_on == "cpu")

    def iterator(self) -> Iterator[TensorDictBase]:
        """Yield batches. Each is new, so the stock loop's copy of it is not needed."""
        if self.replay_buffer is not None:
            yield from super().iterator()
            return
        while self._frames < self.total_frames:
            yield self._next_batch()

    @torch.no_grad()
    def rollout(self) -> TensorDictBase:
        """Collect one batch, before ``postproc``."""
        if self.closed:
            raise DeviceKitError("The collector has been shut down. Make a new one.")
        if self.pre_collect_hook is not None:
            self.pre_collect_hook()
        if self._source is not None:
            self.policy.load_state_dict(self._source.state_dict())
        with self._weights_fixed():
            at_random = self._has_no_policy or self._should_use_random_frames()
            batch = self._gather(None if at_random else self._wrapped_policy)
        if hasattr(self, "_record_stepped_frames"):  # From TorchRL 0.15.
            self._record_stepped_frames(batch.numel())
        batch.clear_device_()
        if self.track_traj_ids:
            ended = to_array(_aggregate_end_of_traj(batch.get("next"), done_keys=self.env.done_keys))
            ids, self._ids = trajectories.number(self._ids, ended.reshape(batch.shape), self._draw_ids)
            batch.set(_IDS, torch.from_numpy(ids))
        batch = self._maybe_set_truncated(self._complete(batch))
        device = self.storing_device or self.env.device
        return (batch if device is None else move_tensordict(batch, device)).refine_names(..., "time")

    def reset(self, index: Any = None, **kwargs: Any) -> None:
        """Start new episodes; see ``Collector.reset``."""
        # The stock method writes into the carrier, and expects it on the env's device.
        self._carrier = move_tensordict(self._carrier, self.env.device or HOST).clone()
        super().reset(index, **kwargs)

    def fake_tensordict(self) -> TensorDictBase:
        """A batch of zeros."""
        if not hasattr(self, "_final_rollout"):
            self._maybe_make_final_rollout(make_rollout=True)
        zeros = self._final_rollout.expand(*self._batch_shape).clone().zero_().refine_names(..., "time")
        return self._postproc(self._maybe_set_truncated(zeros))

    def state_dict(self) -> OrderedDict[str, Any]:
        """The stock state, in which the env's part is ``env.state_dict()``."""
        state = super().state_dict()
        if isinstance(self._given, DeviceEnv):
            state["env_state_dict"] = self._given.state_dict()
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any], **kwargs: Any) -> None:
        """Load what :meth:`state_dict` gave, on any device."""
        if isinstance(self._given, DeviceEnv) and self._given is not self.env and "env_state_dict" in state_dict:
            self._given.load_state_dict(state_dict["env_state_dict"], **kwargs)
            state_dict = {**state_dict, "env_state_dict": self.env.state_dict()}
        if self._source is not None and "policy_state_dict" in state_dict:
            self._source.load_state_dict(state_dict["policy_state_dict"], **kwargs)
        super().load_state_dict(state_dict, **kwargs)

    def close(self) -> None:
        """``shutdown()``."""
        self.shutdown()

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        return *self.env.batch_size, self.frames_per_batch

    @property
    def _ids(self) -> Array:
        """The id of each env's running trajectory."""
        return to_array(self._carrier.get(_IDS))

    @_ids.setter
    def _ids(self, ids: Array) -> None:
        self._carrier.set(_IDS, torch.from_numpy(ids))

    def _choose(self, act_on: str, sample: TensorDictBase) -> tuple[str, str]:
        policy = None if self._has_no_policy else self._wrapped_policy
        return choice.choose(act_on, self.env, policy, self.frames_per_batch, sample)

    def _gather(self, policy: Policy | None) -> TensorDictBase:
        """The next steps under ``policy``, or under random actions."""
        if self.reset_at_each_iter and hasattr(self, "_start_new_trajectories"):  # From TorchRL 0.15.
            self._start_new_trajectories()
        bookkeeping = self._carrier.select("collector", strict=False)
        job = Job(policy, self._carrier.exclude("collector"), self.frames_per_batch, self.reset_at_each_iter)
        with set_exploration_type(self.exploration_type):
            batch, following = self._actor.run(job)
        self._carrier = following.clear_device_().update(bookkeeping.clear_device_())
        return batch

    def _next_batch(self) -> TensorDictBase:
        # Not inline: a generator's variable would keep the last batch alive while the next is made.
        self._iter += 1
        batch = self.rollout()
        self._increment_frames(batch.numel())
        batch = self._postproc(batch)
        if self.post_collect_hook is not None:
            self.post_collect_hook(batch)
        return batch

    def _complete(self, batch: TensorDictBase) -> TensorDictBase:
        """Give ``batch`` the stock keys. Those of a policy that has not acted yet are zeros there."""
        if self._use_buffers:
            step_dims = self._final_rollout.ndim
            for key, example in tensor_leaves(self._final_rollout):
                if batch.get(key, None) is None:
                    shape = (*batch.shape, *example.shape[step_dims:])
                    batch.set(key, torch.zeros(shape, dtype=example.dtype, device=HOST))
        return batch.exclude(*self._compact_next_keys, inplace=True)

    def _draw_ids(self, count: int) -> Array:
        with HOST:
            return to_array(self._traj_pool.get_traj_and_increment(count, device=HOST))

    def _weights_fixed(self) -> AbstractContextManager[object]:
        """Keep ``update_policy_weights_`` waiting while a collector that runs in a thread is in a batch."""
        return getattr(self, "_weight_update_lock", contextlib.nullcontext())  # From TorchRL 0.15.

    def _maybe_fallback_update(self, policy_or_weights: Any = None, *, model_id: str | None = None) -> None:
        """What ``update_policy_weights_`` does. Without weights that is nothing: each batch takes the policy's own."""
        if policy_or_weights is None and model_id in (None, "policy"):
            return
        if isinstance(policy_or_weights, nn.Module):  # The stock method is documented to take one, and fails on it.
            policy_or_weights = TensorDict.from_module(policy_or_weights)
        super()._maybe_fallback_update(policy_or_weights, model_id=model_id)
        if self._source is not None and model_id in (None, "policy"):
            self._source.load_state_dict(self.policy.state_dict())  # Or the next batch would undo the update.

    def _maybe_make_final_rollout(self, make_rollout: bool) -> None:
        """The stock class keeps a buffer of a whole batch; one step is enough to know its keys."""
        steps, self.frames_per_batch = self.frames_per_batch, 1
        try:
            super()._maybe_make_final_rollout(make_rollout)
        finally:
            self.frames_per_batch = steps
