"""``DeviceCollector``: the loop of ``local.py``, with ``state_dict`` and ``load_state_dict``."""

from __future__ import annotations

import threading
import warnings
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import nn
from torchrl.envs import EnvBase, TransformedEnv

from torchrl_devicekit.collect import resume, stock_state
from torchrl_devicekit.collect.local import LoopCollector
from torchrl_devicekit.compat.torchrl_compat import Policy
from torchrl_devicekit.engine import RolloutState
from torchrl_devicekit.engine.placement import Placement
from torchrl_devicekit.env import DeviceEnv
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.state import replay
from torchrl_devicekit.state.values.generators import preserve_global_generators


class DeviceCollector(LoopCollector):
    """What :func:`make_collector` returns. ``act_on`` tells where the policy acts, and ``act_on_reason`` why."""

    _frames: int

    def __init__(self, env: EnvBase, policy: Policy | None = None, *, resumable: bool = False, **kwargs: Any) -> None:
        self.closed = True  # For __del__, if the constructor raises.
        self.resumable = resumable
        if resumable:
            resume.require_supported(env, kwargs)
            replay.record_episodes(env)
        super().__init__(env, policy, **kwargs)

    def state_dict(self) -> OrderedDict[str, Any]:
        """Return the stock entries. With ``resumable=True``, ``"episodes"`` also holds the running episodes."""
        with self.device_lock:
            episodes = self._save_episodes() if self.resumable else None
            state = super().state_dict()
            if isinstance(self._given, DeviceEnv):
                state["env_state_dict"] = self._given.state_dict()
        return state if episodes is None else OrderedDict({**state, resume.KEY: episodes})

    def load_state_dict(self, state_dict: Mapping[str, Any], **kwargs: Any) -> None:
        """Load a saved state, on any device. If it is damaged or does not fit, the collector stays as it was.

        Args:
            state_dict: What :meth:`state_dict` gave. A resumable collector replays the episodes in it.
            **kwargs: Passed to the ``load_state_dict`` of the env and of the policy, as ``strict`` is.
        """
        has_policy = isinstance(self.policy, nn.Module)
        stock_state.require_entries(state_dict, has_policy, kwargs.get("strict", True))
        episodes = state_dict.get(resume.KEY) if self.resumable else None
        with self.device_lock, preserve_global_generators(self.env.device):
            if episodes is not None:
                self._check_episodes(episodes)
            self._load_stock_entries(state_dict, has_policy, kwargs)
            if episodes is not None:
                self._load_episodes(episodes)
            elif self._first_reset is not None and self._frames:
                self._start_new_episodes()
                if self.resumable or resume.KEY in state_dict:
                    which = "saved" if self.resumable else "loads"
                    resume.warn_of_new_episodes([f"the collector that {which} the state lacks resumable=True"])

    def _increment_frames(self, numel: int) -> bool:
        """The stock method closes the env with the last batch. A resumable collector has yet to save its episodes."""
        if not self.resumable:
            return super()._increment_frames(numel)
        self._frames += numel
        return self._frames >= self.total_frames

    def _load_stock_entries(self, state: Mapping[str, Any], has_policy: bool, options: dict[str, Any]) -> None:
        parts = [self._source, self.policy, self.env if isinstance(self.env, TransformedEnv) else None]
        with stock_state.restore_on_error([part for part in parts if isinstance(part, nn.Module)]):
            if self._source is not None and "policy_state_dict" in state:
                self._source.load_state_dict(state["policy_state_dict"], **options)
            if not has_policy and "env_state_dict" in state:
                # The stock method would insist on the state of a policy that has none.
                self.env.load_state_dict(state["env_state_dict"], **options)
                state = {key: value for key, value in state.items() if key != "env_state_dict"}
                options = {**options, "strict": False}
            super().load_state_dict(state, **options)

    def _save_episodes(self) -> dict[str, Any] | None:
        if self.is_running() and self._thread is not threading.current_thread():
            message = "The collector's thread is running, so its state leaves the episodes out. Save it in a "
            warnings.warn(message + "post_collect_hook, or else a resumed run starts new episodes.", stacklevel=3)
            return None
        self._take_carrier()
        return resume.seal(
            {
                "layout": self._describe_layout(),
                "envs": self._save_envs(),
                "trajectory_ids": self._ids.tolist(),
                "next_trajectory_id": int(self._traj_pool._traj_id),
                "interrupted": self._interrupted,
                "gave_up_cpu": self._acting.gave_up,
            }
        )

    def _check_episodes(self, episodes: Mapping[str, Any]) -> None:
        resume.require_whole(episodes)
        with resume.naming_the_fix():
            if episodes["layout"] != (expected := self._describe_layout()):
                raise DeviceKitError(f"The episodes were saved with {episodes['layout']}, but this has {expected}.")
            self._check_envs(episodes["envs"])

    def _describe_layout(self) -> str:
        return f"workers={self.num_workers} and an env of batch size {list(self.env.batch_size)}"

    def _load_episodes(self, episodes: Mapping[str, Any]) -> None:
        self._take_carrier()
        self._ids, self._first_reset = np.array(episodes["trajectory_ids"], np.int64), None
        self._traj_pool._traj_id.fill_(episodes["next_trajectory_id"])
        reasons = self._load_envs(episodes["envs"])
        self._interrupted = episodes["interrupted"]
        if episodes["gave_up_cpu"] is not None:
            self._acting.move_to_device(episodes["gave_up_cpu"])
        resume.warn_of_new_episodes(reasons)

    # A collector with workers overrides these four, and each worker calls them.

    def _save_envs(self) -> dict[str, Any]:
        self._update_first_reset()
        self._take_carrier()
        data = None if self._has_lost_episodes() else self._rollout_state.data
        return resume.save_envs(self.env, None if data is None else Placement(self.env, None).nest(data))

    def _check_envs(self, saved: Mapping[str, Any]) -> None:
        resume.check_envs(self.env, saved)

    def _load_envs(self, saved: Mapping[str, Any]) -> list[str | None]:
        """Resume the episodes. Return, for each env, why it starts a new one instead, or ``None``."""
        self._take_carrier()
        self._rollout_state, self._first_reset = RolloutState(), None
        data, reasons = resume.load_envs(self.env, saved)
        if all(reasons):
            self._start_new_episodes()
        elif data is not None:
            if (failed := np.array(list(map(bool, reasons))).reshape(self.env.batch_size)).any():
                data = resume.reset_some(self.env, data, failed)
                self._ids = self._ids.copy()
                self._ids[failed] = self._draw_ids(int(failed.sum()))
            self._go_on_from(data)
        return reasons

    def _start_new_episodes(self) -> None:
        """Have the next batch start episodes that are not those with which a seeded env began."""
        replay.vary_seed(self.env, self._frames)
        self._rollout_state.data = self._first_reset = None
