"""What is private to Gymnasium, or to TorchRL's wrapper of it, and yet is needed; a test fails when it moves."""

from __future__ import annotations

import itertools
import pickle
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from tensordict import TensorDict
from torchrl.data import tensor_specs
from torchrl.envs import EnvBase, GymWrapper, SerialEnv

#: The methods through which a stock env steps and resets. An instance may have its own.
_HOOKS = ("step", "reset", "_step", "_reset", "read_action", "read_obs", "read_reward", "read_done")
#: What ``fast_encoding`` puts in their place, to the same effect.
_ENCODERS = ("_read_obs_memo", "_read_obs_eager", "_read_reward_memo", "_read_reward_eager")
_RESET_NUMBERS = itertools.count(1)


def get_wrapped_env(env: GymWrapper) -> Any:
    """The env that a ``GymWrapper`` steps."""
    return env._env


def set_wrapped_env(env: GymWrapper, inner: gymnasium.Env) -> None:
    """Have a ``GymWrapper`` step ``inner`` from now on."""
    env._env = inner


def steps_as_stock(env: GymWrapper) -> bool:
    """Whether ``env`` steps by TorchRL's own methods, passes actions as arrays, and has no extra checks switched on."""
    own = vars(env)
    return (
        all(own[name] in [getattr(env, encoder) for encoder in _ENCODERS] for name in _HOOKS if name in own)
        and all(_is_method_of(env, getattr(env, name)) for name in ("_output_transform", "_reset_output_transform"))
        and env._convert_actions_to_numpy
        and not env.run_type_checks
        and not tensor_specs._CHECK_SPEC_ENCODE
    )


def get_sub_envs(env: SerialEnv) -> list[EnvBase]:
    """The envs of a ``SerialEnv``, which makes them at its first use, and again at the first after ``close``."""
    if env.is_closed:
        env.start()
    return env._envs


def has_sub_envs(env: SerialEnv, envs: list[EnvBase]) -> bool:
    """Whether :func:`get_sub_envs` would still give ``envs``."""
    return not env.is_closed and env._envs is envs


def get_reset_buffer(env: SerialEnv) -> TensorDict | None:
    """Where a started ``SerialEnv`` keeps what each env's latest reset gave, if that is one plain TensorDict.

    Without buffers it keeps nothing, and gives zeros for the envs that it does not reset.
    """
    buffer = env.shared_tensordict_parent if env._use_buffers else env.observation_spec.zero()
    return buffer if type(buffer) is TensorDict else None


def make_progress_reader(layers: list[Any]) -> Callable[[], object]:
    """Return what reads the marks that a reset or a step leaves in a simulator's generator and stock wrappers."""
    *wrappers, simulator = layers
    limits = [layer for layer in wrappers if isinstance(layer, gymnasium.wrappers.TimeLimit)]
    enforcers = [layer for layer in wrappers if isinstance(layer, gymnasium.wrappers.OrderEnforcing)]
    own = vars(simulator)
    # Atari has neither a TimeLimit nor a use for that generator.
    ale: Any = own["ale"] if hasattr(own.get("ale"), "getEpisodeFrameNumber") else None

    def read() -> object:
        # The same seed gives the same state again, but in a new generator.
        state = getattr(bits := getattr(own.get("_np_random"), "bit_generator", None), "state", None)
        comparable = state if type(bits) is np.random.PCG64 else pickle.dumps(state)  # Other kinds hold arrays.
        frames = ale and (ale.getFrameNumber(), ale.getEpisodeFrameNumber())
        counts = [limit._elapsed_steps for limit in limits]
        return counts, list(map(_number_reset, enforcers)), bits, comparable, frames

    return read


def _number_reset(enforcer: Any) -> int:
    """Each reset sets the wrapper's flag to ``True``. A new number in its place is as true, and tells them apart."""
    if enforcer._has_reset is True:
        enforcer._has_reset = next(_RESET_NUMBERS)
    return enforcer._has_reset


def _is_method_of(env: GymWrapper, method: Callable[..., object]) -> bool:
    return getattr(method, "__self__", None) is env and method.__module__ == GymWrapper.__module__
