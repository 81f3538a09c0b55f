"""``VmasEnv``: TorchRL's ``VmasWrapper``, for every way in which a VMAS env can be built."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.envs import VmasWrapper

from torchrl_devicekit.core.keys import Key
from torchrl_devicekit.libs.common.codecs import make_action_error
from torchrl_devicekit.libs.common.host_env import require_input


def is_vmas(env: object) -> bool:
    """Whether ``env`` is what ``vmas.make_env`` returns without a wrapper."""
    library = sys.modules.get("vmas.simulator.environment")
    return library is not None and isinstance(env, library.Environment)


def is_vmas_wrapper(env: object) -> bool:
    """Whether ``env`` is what it returns with one."""
    return type(env).__module__.startswith("vmas.simulator.environment.") and not is_vmas(env)


class VmasEnv(VmasWrapper):
    """Also takes ``dict_spaces=True``, and ``terminated_truncated=True``, which adds the key ``truncated``.

    VMAS computes in torch and steps its whole batch at once, so it is no :class:`ArrayEnv`. All its envs in a
    process draw from one random state, so that one's seed would replace another's: a seeded one keeps its own here.
    """

    def __init__(self, env: Any, categorical_action_encoding: bool = False) -> None:
        self._random_state: list[Any] | None = None
        super().__init__(env, categorical_actions=bool(categorical_action_encoding))
        #: The observation keys that come from ``info``.
        self.info_keys = [key for key in self.observation_spec.keys(True, True) if key[1] == "info"]
        if env.terminated_truncated:
            flags = self.output_spec["full_done_spec"].clone()
            flags["truncated"] = flags["done"].clone()
            self.full_done_spec = flags

    @property
    def action_space(self) -> list[Any]:
        """Each agent's action space, in order."""
        return self._in_order(self._env.action_space)

    @property
    def observation_space(self) -> list[Any]:
        """Each agent's observation space, in order."""
        return self._in_order(self._env.observation_space)

    def _set_seed(self, seed: int | None) -> None:
        self._random_state = list(self._env.vmas_random_state)
        with self._own_random_state():
            super()._set_seed(seed)

    def _reset(self, tensordict: TensorDictBase | None = None, **kwargs: Any) -> TensorDictBase:
        with self._own_random_state():
            with self._default_format():
                result = super()._reset(tensordict, **kwargs)
            return self._add_end_flags(result)

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        actions = {key: require_input(tensordict, key) for key in self.action_keys if not self.het_specs}
        if not self.continuous_actions and not self.categorical_actions:
            # The stock wrapper would take a vector without a one for the first choice.
            self._refuse_actions(key for key, action in actions.items() if _lacks_choice(action))
        with self._own_random_state():
            try:
                with self._default_format():
                    result = super()._step(tensordict)
            except AssertionError:  # VMAS asserts that actions are in range, before it moves anything.
                self._refuse_actions(key for key in actions if not self.full_action_spec[key].is_in(actions[key]))
                raise
            return self._add_end_flags(result)

    def _refuse_actions(self, keys: Iterator[Key]) -> None:
        for key in keys:
            raise make_action_error(
                key, f"holds an action outside its spec, expected one of {self.full_action_spec[key]}."
            )

    def _in_order(self, space: Any) -> list[Any]:
        return [space[agent.name] for agent in self._env.agents] if self._env.dict_spaces else list(space)

    @contextlib.contextmanager
    def _default_format(self) -> Iterator[None]:
        """Have VMAS answer in lists and with one done flag: the stock wrapper reads nothing else."""
        env = self._env
        chosen = env.dict_spaces, env.terminated_truncated
        env.dict_spaces = env.terminated_truncated = False
        try:
            yield
        finally:
            env.dict_spaces, env.terminated_truncated = chosen

    @contextlib.contextmanager
    def _own_random_state(self) -> Iterator[None]:
        shared, own = self._env.vmas_random_state, self._random_state
        if own is None:
            yield
            return
        others, shared[:] = list(shared), own
        try:
            yield
        finally:
            own[:], shared[:] = shared, others

    def _add_end_flags(self, result: TensorDictBase) -> TensorDictBase:
        if self._env.terminated_truncated:
            terminated, truncated = self._env.done()
            result.update({"terminated": terminated.unsqueeze(-1), "truncated": truncated.unsqueeze(-1)})
        return result


def _lacks_choice(action: torch.Tensor) -> bool:
    """Return whether a one-hot vector is all zeros or holds a NaN."""
    return not (action.float().sum(-1) > 0).all()
