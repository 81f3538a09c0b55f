"""``NormalizeReward``: rewards in units of the discounted return's standard deviation."""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.data import Composite
from torchrl.envs import EnvBase

from torchrl_devicekit.core.dtypes import FLOAT32, FLOAT64, Array, Arrays, Key, convert, to_array
from torchrl_devicekit.core.flat import as_path
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.transforms.chain import leaf_specs, require_keys
from torchrl_devicekit.transforms.moments import Moments, clipped
from torchrl_devicekit.transforms.normaliser import Normaliser, both, is_number, rows_marked, spread
from torchrl_devicekit.transforms.observation_keys import presence_key


class _Episodes:
    """What one env's running episodes have come to. The clones in that env share it; those in another do not."""

    def __init__(self) -> None:
        self.returns: Arrays = {}
        #: For a group's reward, the agents that were present before the step.
        self.present: Arrays = {}
        self._env: weakref.ref[EnvBase] | None = None

    def of(self, env: EnvBase) -> _Episodes:
        """These if they are ``env``'s or nobody's yet, and else new ones."""
        if self._env is None:
            self._env = weakref.ref(env)
        return self if self._env() is env else _Episodes().of(env)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_env": None}


class NormalizeReward(Normaliser):
    """Divides rewards by the running standard deviation of the discounted return, then clips them to ``clip``.

    The values are those of Stable-Baselines3's ``VecNormalize``, as float32. Each element of a vector reward, and
    each agent of a group, has statistics of its own. A NaN passes through and is not counted. On stored data it
    scales ``("next", key)`` and counts nothing. See :class:`Normaliser` for the rest.

    >>> from torchrl_devicekit import GymnasiumEnv
    >>> env = GymnasiumEnv("CartPole-v1", seed=0).append_transform(NormalizeReward())
    >>> env.rollout(3)["next", "reward"].flatten()
    tensor([10.0000,  2.0196,  1.2432])
    """

    default_key = "reward"
    prior = 1e-4
    running = (*Normaliser.running, "_episodes")

    def __init__(
        self,
        gamma: float = 0.99,
        clip: float | None = 10.0,
        epsilon: float = 1e-8,
        *,
        in_keys: Sequence[Key] | None = None,
        out_keys: Sequence[Key] | None = None,
    ) -> None:
        super().__init__(in_keys, out_keys, clip)
        if not (is_number(gamma) and 0 <= gamma <= 1):
            raise DeviceKitError(f"gamma is {gamma!r:.60}, expected a number from 0 to 1.")
        if not (is_number(epsilon) and 0 <= epsilon < math.inf):
            raise DeviceKitError(f"epsilon is {epsilon!r:.60}, expected a finite number of at least 0.")
        self.gamma, self.epsilon = float(gamma), float(epsilon)
        self._episodes = _Episodes()

    def normalise(
        self, key: Key, rewards: Array, batch_dims: int, rows: Array | None = None, present: Array | None = None
    ) -> Array:
        """Scale one step's ``rewards``, after counting their returns unless it is frozen.

        ``rows`` marks the envs that stepped, and ``present`` the agents that are there after the step.
        """
        moments, episodes = self._moments_for(key, rewards.shape[batch_dims:]), self._episodes
        if present is not None:
            # An agent is paid for the step in which it leaves, and in a turn-based game for the moves of others.
            before = episodes.present.get(key, present)
            episodes.present[key] = _replaced(before, rows, present)
            rows = both(rows, spread(before | present, rewards.ndim) | (rewards != 0))
        if self.training:
            self._count(key, moments, rewards.astype(FLOAT64), batch_dims, rows)
        else:
            self._warn_if_empty(key)
        return self._scaled(key, moments, rewards)

    def restart(self, key: Key, rows: Array | None = None, present: Array | None = None) -> None:
        """Begin new episodes in the envs that ``rows`` marks, or in all, with the agents that are ``present``."""
        episodes = self._episodes
        if rows is None:
            episodes.returns.pop(key, None)
        elif key in episodes.returns:
            episodes.returns[key] = _replaced(episodes.returns[key], rows, np.zeros(()))
        if present is not None:
            episodes.present[key] = _replaced(episodes.present.get(key, present), rows, present)

    def transform_reward_spec(self, reward_spec: Composite) -> Composite:
        """Make the scaled entries float32, and unbounded: a later ``RewardSum`` would give its sums their bounds."""
        return self._with_results(reward_spec, None)

    def _count(self, key: Key, moments: Moments, rewards: Array, batch_dims: int, mask: Array | None) -> None:
        before = self._episodes.returns.get(key, 0.0)
        returns = before * self.gamma + rewards
        if math.isfinite(np.vdot(rewards, rewards)) and (mask is None or mask.all()):
            moments.observe(returns if batch_dims <= 1 else returns.reshape(-1, *moments.mean.shape), key)
        else:
            counted = np.isfinite(rewards) & (True if mask is None else spread(mask, rewards.ndim))
            moments.add(returns.reshape(-1, *moments.mean.shape), key, counted.reshape(-1, *moments.mean.shape))
            returns = np.where(counted, returns, before)
        self._episodes.returns[key] = returns

    def _scaled(self, key: Key, moments: Moments, rewards: Array) -> Array:
        scaled = clipped(rewards / np.sqrt(moments.m2 / moments.count + self.epsilon), self.clip)
        return convert(scaled, FLOAT32, key, "Give NormalizeReward a clip, or rescale the reward in the env.")

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        rows = rows_marked(tensordict, "_step")
        for in_key, out_key in self.targets.items():
            if (value := self._read(next_tensordict, in_key)) is not None:
                present = _present(next_tensordict, in_key)
                result = self.normalise(in_key, to_array(value), next_tensordict.ndim, rows, present)
                next_tensordict.set(out_key, torch.from_numpy(result).to(value.device))
        return next_tensordict

    def _reset(self, tensordict: TensorDictBase | None, tensordict_reset: TensorDictBase) -> TensorDictBase:
        rows = self._reset_rows(tensordict)
        for key in self.targets:
            self.restart(key, rows, _present(tensordict_reset, key))
        return tensordict_reset

    _reset_on_native_autoreset = _reset

    def _call(self, next_tensordict: TensorDictBase) -> TensorDictBase:
        return self._normalise_data(next_tensordict)

    def _normalise_data(self, tensordict: TensorDictBase) -> TensorDictBase:
        # Samples come in any order, so they give no return to count.
        for key, out_key in self.targets.items():
            places = [place for place in ((), ("next",)) if (*place, *as_path(key)) in tensordict.keys(True)]
            for place in places or [()]:
                if (value := self._read(tensordict, (*place, *as_path(key)))) is not None:
                    moments = self._moments_for(key, tuple(value.shape[tensordict.ndim :]))
                    self._warn_if_empty(key)
                    result = torch.from_numpy(self._scaled(key, moments, to_array(value)))
                    tensordict.set((*place, *as_path(out_key)), result.to(value.device))
        return tensordict

    def _find_targets(self, parent: EnvBase) -> dict[Key, Key]:
        specs = leaf_specs(parent.full_reward_spec)
        require_keys(self, "in_keys", self.in_keys, specs)
        targets = self._named or {key: key for key in specs}
        for key in targets:
            self.moments.setdefault(key, Moments(tuple(specs[key].shape[parent.ndim :]), self.prior))
        self._episodes = self._episodes.of(parent.base_env)
        return targets


def _present(tensordict: TensorDictBase, key: Key) -> Array | None:
    presence = presence_key(tensordict, key)
    return None if presence is None else to_array(tensordict.get(presence))


def _replaced(old: Array, rows: Array | None, new: Array) -> Array:
    """A new array with the ``rows`` of ``new``, or all of them, and the others of ``old``."""
    return new.copy() if rows is None else np.where(spread(rows, old.ndim), new, old)
