"""The keys of a Gymnasium env or vector env, and the shape of its reward."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
from gymnasium import Space
from gymnasium.vector import VectorRewardWrapper, VectorWrapper

from torchrl_devicekit.core.arrays import Shape
from torchrl_devicekit.core.keys import Key
from torchrl_devicekit.core.libraries import get_library
from torchrl_devicekit.core.mask_keys import match_action_masks
from torchrl_devicekit.libs.common.codecs import DiscreteCodec, RewardCodec, parse_array
from torchrl_devicekit.libs.common.info import InfoEntry
from torchrl_devicekit.libs.common.layers import list_gym_layers
from torchrl_devicekit.libs.common.schema import Schema, refuse_collisions
from torchrl_devicekit.libs.common.space_codec import SpaceCodec

_KNOWN = ("gymnasium", "mo_gymnasium", "torchrl_devicekit")


class GymSchema(Schema):
    """A schema that also knows where each value stands in an observation, an action and an info."""

    def __init__(
        self, observations: Space, actions: Space, infos: list[InfoEntry], rewards: Shape, categorical: bool
    ) -> None:
        self.observation_codec = SpaceCodec(observations, "observation", categorical)
        self.action_codec, self.infos = SpaceCodec(actions, "action", categorical), infos
        super().__init__(
            [*self.observation_codec.codecs, *(entry.codec for entry in infos)],
            self.action_codec.codecs,
            [RewardCodec(rewards)],
            info_keys=[entry.codec.key for entry in infos],
            action_masks=self._match_masks(),
            signature=(observations, actions, rewards),
        )
        observed = [codec.key for codec in self.observation_codec.codecs]
        refuse_collisions({"action": [c.key for c in self.actions], "observation": observed, "info": self.info_keys})

    def split(self, observation: object, info: Mapping[str, Any]) -> dict[Key, Any]:
        """Return the value of each output in one env's observation and info."""
        values = self.observation_codec.split(observation)
        for entry in self.infos:
            values[entry.codec.key] = entry.read(info)
        return values

    def _match_masks(self) -> dict[Key, Key]:
        sizes = {c.key: (c.sizes.sum(),) for c in self.action_codec.codecs if isinstance(c, DiscreteCodec)}
        # A mask that is declared as a MultiDiscrete becomes one-hot, and is then no flag for each choice.
        shapes = {c.key: c.shape for c in self.observation_codec.codecs if not getattr(c, "one_hot", False)}
        masks = match_action_masks(sizes, shapes, lambda action, shape: sizes[action] == shape, single_agent=True)
        return {action: keys[0] for action, keys in masks.items() if len(keys) == 1}


def find_reward_shape(env: object, sample_reward: Callable[[], object]) -> Shape:
    """Return the shape of the rewards of an Env or VectorEnv, which is ``()`` for one number.

    That is the shape of MO-Gymnasium's ``reward_space``. A wrapper seldom says that it has changed it, so where one
    may have, ``sample_reward`` takes a step to see.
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
