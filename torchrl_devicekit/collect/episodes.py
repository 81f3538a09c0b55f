"""``RunningEpisodes``: the core of a collector and of each worker."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDictBase
from tensordict.utils import expand_right
from torch import nn
from torchrl.envs import EnvBase, ExplorationType, set_exploration_type

from torchrl_devicekit.collect.host.acting import Acting
from torchrl_devicekit.collect.host.choice import ActOn, choose
from torchrl_devicekit.collect.trajectories import Trajectories
from torchrl_devicekit.collect.turns import Turns
from torchrl_devicekit.compat import torch_compat
from torchrl_devicekit.compat.torchrl_compat import Policy
from torchrl_devicekit.core.arrays import Array
from torchrl_devicekit.core.devices import HOST
from torchrl_devicekit.core.layers import advance_step_version, get_step_version, list_layers
from torchrl_devicekit.core.transfer import move_tensordict
from torchrl_devicekit.engine import Batch, RolloutState
from torchrl_devicekit.engine.placement import WHOLE, Placement
from torchrl_devicekit.env import DeviceEnv, wrapped
from torchrl_devicekit.state import collector_state, replay
from torchrl_devicekit.state.sub_envs import make_step_reader
from torchrl_devicekit.state.values.generators import preserve_global_generators
from torchrl_devicekit.state.values.tensors import compute_checksum


class Request(NamedTuple):
    """What a collector asks for with each batch."""

    steps: int
    #: ``None`` acts at random.
    policy: Policy | None
    exploration_type: ExplorationType
    #: Whether the batch begins with a reset.
    resets: bool
    #: How many of the coming frames are taken at random, and how many frames the run has left.
    random_frames: float
    frames_left: float


class RunningEpisodes:
    """An env in the middle of its episodes: the inputs of its next step, their ids, and where the policy acts on them.

    Building it resets the env. Call :meth:`collect` within a turn of ``turns``.
    """

    def __init__(
        self, env: EnvBase, policy: Policy | None, steps: int, act_on: ActOn, trajectories: Trajectories, turns: Turns
    ) -> None:
        self.env, self.batch_size, self.trajectories = env, env.batch_size, trajectories
        self._device_env, self._base_env = wrapped.find_device_env(env), list_layers(env)[-1]
        #: It is ``None`` from the first batch on.
        self.first_reset: FirstReset | None = FirstReset(env)
        with torch.no_grad():
            first = env.reset()
        self._read_step_mark = make_step_reader(env)
        self._go_on_from(first)
        self.first_reset.note(env)
        self.example = first.copy()
        self.acting = Acting(env, policy, partial(choose, act_on, env, policy, steps), act_on == "cpu", turns)

    def collect(self, request: Request) -> Batch:
        """Take the next steps. After an exception in the middle of a step, the next call starts new episodes."""
        self._update_first_reset()
        self.first_reset = None
        if self._are_lost():
            self._inputs.data = None
        if self._inputs.data is None or request.resets:
            self.trajectories.cut()
        policy = None if request.random_frames > 0 else request.policy
        try:
            with set_exploration_type(request.exploration_type, thread_local=True):
                batch = self.acting.run(policy, self._inputs, request.steps, request.resets)
        finally:
            advance_step_version(self._base_env)
            self._step_mark = self._read_step_mark()
        self.trajectories.label(batch)
        return batch

    @torch.no_grad()
    def reset(self, marked: Array | None = None, **options: Any) -> None:
        """Start new episodes in the ``marked`` envs, or in all."""
        data = None if marked is None else self._get_inputs()
        if data is None:
            self._go_on_from(self.env.reset(**options))
        else:
            self._go_on_from(self._reset_some(data, torch.from_numpy(marked), options))
        self.trajectories.cut(... if data is None else marked)
        if self.first_reset is not None:
            self.first_reset.note(self.env)

    def start_anew(self, frames: int) -> None:
        """Have a run that resumes after ``frames`` frames start episodes that are not those with which it began."""
        replay.vary_seed(self.env, frames)
        self._inputs.data = self.first_reset = None

    def save(self) -> dict[str, Any]:
        """Return all that the envs' next steps depend on."""
        self._update_first_reset()
        return collector_state.save_envs(self.env, self._get_inputs())

    def check(self, saved: Mapping[str, Any]) -> None:
        """Raise unless :meth:`load` can take ``saved``. Nothing is changed."""
        collector_state.check_envs(self.env, saved)

    def load(self, saved: Mapping[str, Any], frames: int) -> list[str | None]:
        """Resume the saved episodes. Return, for each env, why it starts a new one instead, or ``None``."""
        self._inputs.data = self.first_reset = None
        data, reasons = collector_state.load_envs(self.env, saved)
        if all(reasons):
            self.start_anew(frames)
        elif data is not None:
            self._go_on_from(data)
            if any(reasons):
                self.reset(np.array(list(map(bool, reasons))).reshape(self.batch_size))
        return reasons

    def _get_inputs(self) -> TensorDictBase | None:
        """Return the inputs of the next step, or ``None`` if that must begin with a reset."""
        data = self._inputs.data
        return None if data is None or self._are_lost() else Placement(self.env, None).nest(data)

    def _go_on_from(self, data: TensorDictBase) -> None:
        self._inputs, self._step_mark = RolloutState({WHOLE: data.clear_device_()}), self._read_step_mark()

    def _reset_some(self, data: TensorDictBase, marked: torch.Tensor, options: dict[str, Any]) -> TensorDictBase:
        env, device = self.env, self.env.device or HOST
        data, marked = move_tensordict(data, device).clone(), marked.to(device)
        for reset_key, done_keys in zip(env.reset_keys, env.done_keys_groups, strict=True):
            data.set(reset_key, expand_right(marked, env.full_done_spec[done_keys[0]].shape).clone())
        return env.reset(data, **options).exclude(*env.reset_keys)

    def _update_first_reset(self) -> None:
        """If statistics were loaded since the first reset, make that reset again."""
        if self.first_reset is not None and not self._are_lost() and self.first_reset.is_outdated(self.env):
            self._go_on_from(self.first_reset.repeat(self.env))

    def _are_lost(self) -> bool:
        """Return whether a step was cut short, or other code has stepped an env whose state is not in its data."""
        if self._inputs.data is None:
            return True
        has_stepped = self._read_step_mark() != self._step_mark
        return has_stepped and self._device_env is not None and not wrapped.is_stateless(self._device_env)


class FirstReset:
    """The reset that a collector makes as it is built. State that is loaded after it must still apply to its data."""

    def __init__(self, env: EnvBase) -> None:
        self._core: DeviceEnv | None = wrapped.find_device_env(env)
        self._uses_seed = get_step_version(env) == 0
        self._checksum: int | None = None

    def note(self, env: EnvBase) -> None:
        """Call this after each reset that comes before the first batch."""
        self._uses_seed = self._uses_seed and self._checksum is None
        self._checksum = self._read_transforms(env)

    def is_outdated(self, env: EnvBase) -> bool:
        """Return whether the transforms' state has changed since :meth:`note`."""
        return self._checksum != self._read_transforms(env)

    def repeat(self, env: EnvBase) -> TensorDictBase:
        """Reset again, into the same episode if the env's seed had chosen it."""
        if self._uses_seed and self._core is not None and self._core.last_seed is not None:
            with preserve_global_generators(env.device):
                self._core.set_seed(self._core.last_seed)
        with torch.no_grad():
            data = env.reset()
        self.note(env)
        return data

    @staticmethod
    def _read_transforms(env: EnvBase) -> int:
        """A buffer on the device shows a load in its version, which needs no download."""
        states = [nn.Module.state_dict(part, keep_vars=True) for side in wrapped.list_sides(env) for part in side]
        entries = [value for state in states for value in state.values()]
        is_away = [isinstance(value, torch.Tensor) and not value.is_cpu for value in entries]
        return compute_checksum(
            [torch_compat.get_version(value) if away else value for value, away in zip(entries, is_away, strict=True)]
        )
