"""``NormalizeReward``: rewards in units of the discounted return's standard deviation."""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence

import numpy as np
from tensordict import TensorDictBase
from torchrl.data import Composite
from torchrl.envs import EnvBase

from torchrl_devicekit.core.arrays import FLOAT32, FLOAT64, Array, Arrays, convert
from torchrl_devicekit.core.flat import Entries, Flat, Value, as_array, set_entry
from torchrl_devicekit.core.keys import Key, as_path
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.transforms.chain import flatten_specs, require_keys
from torchrl_devicekit.transforms.moments import Moments, clip_values
from torchrl_devicekit.transforms.normalizer import Normalizer, Targets, expand_mask, intersect_masks, is_number
from torchrl_devicekit.transforms.observation_keys import find_presence_key
from torchrl_devicekit.transforms.rescaling import is_tracked, rescale_tensor


class _Episodes:
    """The running returns of one env's episodes. The clones in that env share them, and those in another do not."""

    def __init__(self) -> None:
        self.returns: Arrays = {}
        #: For a group's reward, the agents that were present before the step.
        self.present: Arrays = {}
        self._env: weakref.ref[EnvBase] | None = None

    def claim(self, env: EnvBase) -> _Episodes:
        """Return this object if it belongs to ``env`` or to no env yet, and else a new one for ``env``."""
        if self._env is None:
            self._env = weakref.ref(env)
        return self if self._env() is env else _Episodes().claim(env)

    def update_presence(self, key: Key, envs: Array | None, present: Array) -> Array:
        """Note which agents are ``present`` in the marked ``envs``, and return which were present before."""
        before = self.present.get(key, present)
        self.present[key] = _replace_envs(before, envs, present)
        return before

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_env": None}


class NormalizeReward(Normalizer):
    """Divides rewards by the running standard deviation of the discounted return. The result is float32.

    The values are those of Stable-Baselines3's ``VecNormalize``. Each element of a vector reward, and each agent of
    a group, has statistics of its own. ``eval()`` freezes them and ``train()`` resumes. Clones share them, they are
    saved with the env, and they are merged over workers. A NaN passes through and is not counted. On stored data it
    scales ``("next", key)`` and counts nothing.

    The prior of 1e-4 samples counts once, however many workers there are. Each env has its own running return, which
    belongs to its episode: only its reset clears it, and it is not in the env's saved state. On stored data the
    transform computes on the data's device, and never waits for it.

    Args:
        gamma: The discount of the return, from 0 to 1.
        clip: The largest magnitude of a result, or ``None`` to clip nothing.
        epsilon: A number that is added to the variance.
        in_keys: The rewards to scale. The default is all of the env's.
        out_keys: The keys to write the results to. The default is ``in_keys``.

    Example:
        >>> from torchrl_devicekit import GymnasiumEnv
        >>> env = GymnasiumEnv("CartPole-v1", seed=0).append_transform(NormalizeReward())
        >>> env.rollout(3)["next", "reward"].flatten()
        tensor([10.0000,  2.0196,  1.2432])
    """

    default_key = "reward"
    prior = 1e-4
    running = (*Normalizer.running, "_episodes")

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

    def process_step(self, outputs: Entries, targets: Targets, batch_dims: int, envs: Array | None) -> None:
        for in_key, out_key, presence in targets:
            value, counted = outputs[in_key], envs
            rewards = as_array(value)
            moments = self._get_moments(in_key, rewards.shape[batch_dims:])
            if presence is not None:
                # An agent is paid for the step in which it leaves, and in a turn-based game for the moves of others.
                present = as_array(outputs[presence])
                before = self._episodes.update_presence(in_key, envs, present)
                counted = intersect_masks(envs, expand_mask(before | present, rewards.ndim) | (rewards != 0))
            if self.training:
                self._count(in_key, moments, rewards.astype(FLOAT64), batch_dims, counted)
            else:
                self._warn_if_empty(in_key)
            result = self._scale(in_key, moments, value if is_tracked(value) else rewards)
            set_entry(outputs, out_key, result, like=value)

    def process_reset(self, outputs: Entries, targets: Targets, batch_dims: int, envs: Array | None) -> None:
        self._warn_if_evaluated()
        returns = self._episodes.returns
        for key, _, presence in targets:
            if envs is None:
                returns.pop(key, None)
            elif key in returns:
                returns[key] = _replace_envs(returns[key], envs, np.zeros(()))
            if presence is not None:
                self._episodes.update_presence(key, envs, as_array(outputs[presence]))

    def get_memory(self) -> dict[str, Flat]:
        """Return the running returns, and which agents are present."""
        self.get_plan()  # It parts them from those of a clone in another env.
        return {"returns": self._episodes.returns, "present": self._episodes.present}

    def transform_reward_spec(self, reward_spec: Composite) -> Composite:
        """Make the scaled entries float32, and unbounded: a later ``RewardSum`` would give its sums their bounds."""
        return self._set_result_specs(reward_spec, None)

    def _count(self, key: Key, moments: Moments, rewards: Array, batch_dims: int, mask: Array | None) -> None:
        before = self._episodes.returns.get(key, 0.0)
        returns = before * self.gamma + rewards
        if math.isfinite(np.vdot(rewards, rewards)) and (mask is None or mask.all()):
            moments.observe(returns if batch_dims <= 1 else returns.reshape(-1, *moments.mean.shape), key)
        else:
            counted = np.isfinite(rewards) & (True if mask is None else expand_mask(mask, rewards.ndim))
            moments.add(returns.reshape(-1, *moments.mean.shape), key, counted.reshape(-1, *moments.mean.shape))
            returns = np.where(counted, returns, before)
        self._episodes.returns[key] = returns

    def _scale(self, key: Key, moments: Moments, rewards: Value) -> Value:
        deviation = np.sqrt(moments.m2 / moments.count + self.epsilon)
        if not isinstance(rewards, np.ndarray):
            terms = np.array([np.zeros_like(deviation), np.zeros_like(deviation), deviation])
            return rescale_tensor(rewards, terms, self.clip, None, moments, key)
        scaled = clip_values(rewards / deviation, self.clip)
        return convert(scaled, FLOAT32, key, "Give NormalizeReward a clip, or rescale the reward in the env.")

    def _find_reset_targets(self, tensordict: TensorDictBase) -> Targets:
        # A reset has no reward to read, but it starts the running return of each reward anew.
        return [(key, out_key, find_presence_key(tensordict, key)) for key, out_key in self.targets.items()]

    _reset_on_native_autoreset = Normalizer._reset

    def _call(self, next_tensordict: TensorDictBase) -> TensorDictBase:
        return self._normalize_data(next_tensordict)

    def _normalize_data(self, tensordict: TensorDictBase) -> TensorDictBase:
        # Samples come in any order, so they give no return to count.
        for key, out_key in self.targets.items():
            places = [place for place in ((), ("next",)) if (*place, *as_path(key)) in tensordict.keys(True)]
            for place in places or [()]:
                if (value := self._read(tensordict, (*place, *as_path(key)))) is not None:
                    moments = self._get_moments(key, tuple(value.shape[tensordict.ndim :]))
                    self._warn_if_empty(key)
                    rewards = as_array(value) if value.is_cpu and not is_tracked(value) else value
                    result = self._scale(key, moments, rewards)
                    set_entry(tensordict, (*place, *as_path(out_key)), result, like=value)
        return tensordict

    def _make_plan(self, parent: EnvBase) -> dict[Key, Key]:
        specs = flatten_specs(parent.full_reward_spec)
        require_keys(self, "in_keys", self.in_keys, specs)
        targets = self._named or {key: key for key in specs}
        for key in targets:
            self.moments.setdefault(key, Moments(tuple(specs[key].shape[parent.ndim :]), self.prior))
        self._episodes = self._episodes.claim(parent.base_env)
        return targets


def _replace_envs(old: Array, envs: Array | None, new: Array) -> Array:
    """Return a new array with the marked ``envs`` from ``new`` and the others from ``old``. ``None`` marks all."""
    return new.copy() if envs is None else np.where(expand_mask(envs, old.ndim), new, old)
