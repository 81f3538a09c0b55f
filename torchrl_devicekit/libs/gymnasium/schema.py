"""The keys of a Gymnasium env or vector env, the shape of its reward, and the check that its spaces stay."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import Space
from gymnasium.vector import VectorRewardWrapper, VectorWrapper

from torchrl_devicekit.core.arrays import Shape
from torchrl_devicekit.core.keys import Key, KeyPath
from torchrl_devicekit.core.libraries import get_library
from torchrl_devicekit.core.mask_keys import match_action_masks
from torchrl_devicekit.core.spaces import walk_space
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.libs.common.codecs import DiscreteCodec, RewardCodec, parse_array
from torchrl_devicekit.libs.common.info import InfoEntry
from torchrl_devicekit.libs.common.layers import list_gym_layers
from torchrl_devicekit.libs.common.schema import Schema, refuse_collisions
from torchrl_devicekit.libs.common.space_codec import SpaceCodec

SpaceDescription = dict[KeyPath, list[object]]

_SPACE_VALUES = ("n", "nvec", "start", "low", "high")
_KNOWN = ("gymnasium", "mo_gymnasium", "torchrl_devicekit")


class GymSchema(Schema):
    """A schema that also knows where each value stands in an observation, an action and an info."""

    def __init__(
        self, observations: Space, actions: Space, infos: list[InfoEntry], rewards: Shape, categorical: bool
    ) -> None:
        self.observation_codec = SpaceCodec(observations, "observation", categorical)
        self.action_codec = SpaceCodec(actions, "action", categorical)
        super().__init__(
            [*self.observation_codec.codecs, *(entry.codec for entry in infos)],
            self.action_codec.codecs,
            [RewardCodec(rewards)],
            info_keys=[entry.codec.key for entry in infos],
            action_masks=self._match_masks(),
            infos=infos,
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
        shapes = {c.key: c.declared_shape for c in self.observation_codec.codecs}
        masks = match_action_masks(sizes, shapes, lambda action, shape: sizes[action] == shape, single_agent=True)
        return {action: keys[0] for action, keys in masks.items() if len(keys) == 1}


class SpaceWatch:
    """Refuses an env whose reset changes its spaces, as highway-env's does after ``configure()``.

    The first reset may not change either space. A later one may not replace the action space, or some actions would
    never be taken. The codecs check each observation anyway.
    """

    def __init__(self, env: gymnasium.Env) -> None:
        self._declared = {name: describe_space(getattr(env, name)) for name in ("action_space", "observation_space")}
        self._checked_actions: Space | None = None

    def check(self, env: gymnasium.Env) -> None:
        """Raise if the reset that ``env`` has just made changed a space."""
        if (actions := env.action_space) is not self._checked_actions:
            for name, declared in self._declared.items():
                require_same_space(name, getattr(env, name), declared)
            self._declared.pop("observation_space", None)
            self._checked_actions = actions


def require_same_space(name: str, space: Space, declared: SpaceDescription) -> None:
    """Raise unless an env's ``space``, as it is after a reset, is the one that the specs were made from."""
    if describe_space(space) != declared:
        raise DeviceKitError(
            f"A reset has changed the env's {name} to {space!r:.200}, expected the one that its specs were made from. "
            "Call env.reset() once after you configure the env, and before you pass or return it. If each episode "
            "has another space, wrap the env in a gymnasium.Wrapper with one space that holds them all.",
            code="bad-space",
        )


def describe_space(space: Space) -> SpaceDescription:
    """A copy of each part's shape, choices and bounds. Spaces themselves can change in place, or equal no other."""
    return {
        path: [part.shape, *(np.asarray(getattr(part, name, 0)).tobytes() for name in _SPACE_VALUES)]
        for path, part, _ in walk_space(space)
    }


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
