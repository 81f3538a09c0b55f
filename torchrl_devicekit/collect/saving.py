"""``DeviceCollector``: the collector of ``collector.py``, with ``state_dict`` and ``load_state_dict``."""

from __future__ import annotations

import warnings
from collections import OrderedDict
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import nn

from torchrl_devicekit.collect.collector import BatchCollector
from torchrl_devicekit.core.devices import HOST
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.state import collector_state
from torchrl_devicekit.state.collector_state import BATCH_KEY, EPISODES_KEY
from torchrl_devicekit.state.policy_memory import load_policy_memory, save_policy_memory
from torchrl_devicekit.state.snapshot import restore_on_error
from torchrl_devicekit.state.values.generators import preserve_global_generators
from torchrl_devicekit.state.values.plain_data import NotPlainError


class DeviceCollector(BatchCollector):
    """What :func:`make_collector` returns. ``act_on`` tells where the policy acts, and ``act_on_reason`` why."""

    def state_dict(self) -> OrderedDict[str, Any]:
        """Return the stock entries. With ``resumable=True``, ``"episodes"`` also holds the running episodes.

        It can be called at any moment. While a batch is under way, the state leaves the episodes out and warns. In a
        ``post_collect_hook``, it carries the batch that has yet to reach the replay buffer.
        """
        with self.device_lock, self._hide_wrapper_statistics():
            episodes = self._save_episodes() if self.resumable else None
            state: OrderedDict[str, Any] = OrderedDict()
            if isinstance(self.policy, nn.Module):
                state["policy_state_dict"] = self._user_policy.state_dict()
            state["env_state_dict"] = self._env_state.read(self._has_undelivered_steps)
            state.update(frames=self._frames, iter=self._iter, collector_progress=self._progress_state_dict())
            if self.track_traj_ids:
                state["traj_pool"] = {"traj_id": torch.tensor(self._episodes.trajectories.next_id, device=HOST)}
            if self.policy_version_tracker is not None:
                state["policy_version"] = self.policy_version
            try:
                if self._pending is not None:
                    state[BATCH_KEY] = collector_state.save_batch(self._pending, self._batch_device or HOST)
            except NotPlainError as error:
                warnings.warn(
                    f"This state leaves out the batch that is on its way to the buffer. {error}", stacklevel=2
                )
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
        with self._turns.hold(), self._hide_wrapper_statistics(), preserve_global_generators(self.env.device):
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

    def _save_episodes(self) -> dict[str, Any] | None:
        """Return the entry. If there can be none now, warn, so that the rest of the state is still saved."""
        try:
            self._require_between_batches()
            entries = {
                "layout": self._describe_layout(),
                "envs": self._episodes.save(),
                "trajectory_ids": self._episodes.trajectories.ids.tolist(),
                "next_trajectory_id": self._episodes.trajectories.next_id,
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
        if self._has_undelivered_steps:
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
        with restore_on_error(self._user_policy, self.env):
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
        trajectories.ids = np.array(saved["trajectory_ids"], np.int64)
        trajectories.next_id = saved["next_trajectory_id"]
        for policy in [self.policy] if self._moved_policy is None else [self.policy, self._user_policy]:
            load_policy_memory(policy, saved.get("policy_memory", {}), self.env.device)
        reasons = self._episodes.load(saved["envs"], self._frames)
        self._has_undelivered_steps = False
        if saved.get("interrupted"):  # Release 0.2 also saved the episodes after a batch was lost.
            trajectories.cut()
        if saved["gave_up_cpu"] is not None:
            self._episodes.acting.move_to_device(saved["gave_up_cpu"])
        collector_state.warn_of_new_episodes(reasons)

    def _describe_layout(self) -> str:
        return f"workers={self.num_workers} and an env of batch size {list(self.env.batch_size)}"

    def _hide_wrapper_statistics(self) -> AbstractContextManager[None]:
        """The learner's env warns that it lacks the statistics of the workers' wrappers. Saved episodes have them."""
        return self._workers.pool.hide_statistics() if self._workers and self.resumable else nullcontext()
