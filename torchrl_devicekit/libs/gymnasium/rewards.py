"""The shape of an env's reward: that of MO-Gymnasium's ``reward_space``, unless a wrapper makes one number of it."""

from __future__ import annotations

import math
from collections.abc import Callable

import gymnasium
from gymnasium.vector import VectorRewardWrapper, VectorWrapper

from torchrl_devicekit.core.arrays import Shape
from torchrl_devicekit.core.libraries import get_library
from torchrl_devicekit.libs.common.codecs import parse_array
from torchrl_devicekit.libs.common.layers import list_gym_layers

_KNOWN = ("gymnasium", "mo_gymnasium", "torchrl_devicekit")


def find_reward_shape(env: object, sample_reward: Callable[[], object]) -> Shape:
    """Return the shape of the rewards of an Env or VectorEnv, which is ``()`` for one number.

    A wrapper seldom says that it has changed the shape. Where one may have, ``sample_reward`` takes a step to see.
    """
    layers = list_gym_layers(env)
    for depth, layer in enumerate(layers):
        shape = getattr(getattr(layer, "reward_space", None), "shape", None)
        if shape is None:
            continue
        if math.prod(shape) == 1 or any(map(_is_linear_reward, layers[:depth])):
            return ()
        if any(map(_may_change_rewards, layers[:depth])):
            shape = parse_array(sample_reward(), "reward").shape
        return () if math.prod(shape) == 1 else tuple(shape)
    return ()


def _is_linear_reward(wrapper: gymnasium.Wrapper | VectorWrapper) -> bool:
    step = type(wrapper).step
    return step.__qualname__ == "LinearReward.step" and get_library(step) == "mo_gymnasium"


def _may_change_rewards(wrapper: gymnasium.Wrapper | VectorWrapper) -> bool:
    has_own_step = get_library(type(wrapper).step) not in _KNOWN
    return has_own_step or isinstance(wrapper, (gymnasium.RewardWrapper, VectorRewardWrapper))
