"""``Float32``: ``make_env``'s dtype rules as a Gymnasium wrapper."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import Env, Space, spaces

from torchrl_devicekit.core import arrays
from torchrl_devicekit.core.arrays import FLOAT32, Array, convert
from torchrl_devicekit.core.spaces import replace_parts
from torchrl_devicekit.errors import ACTION_FIX
from torchrl_devicekit.libs.common.codecs import BoxCodec, Codec, TextCodec, fit_shape, parse_array
from torchrl_devicekit.libs.common.space_codec import SpaceCodec
from torchrl_devicekit.wrappers.base import Converter

_RESCALE = "Rescale it in the env, or in a wrapper under this one."


class Float32(Converter):
    """Shows an env's floats as float32, and gives the env its actions in its own dtype.

    Observations keep their integers, so images stay bytes. Every Box of actions is shown as float32, and each action
    is rounded to the nearest value that the env's space holds. Spaces may be nested in Dicts and Tuples. A reward is a
    Python float, or a float32 array if it is a vector. A finite value that overflows float32, or a NaN in an action,
    raises a ``DeviceKitError`` that names its key.

    Args:
        env: A Gymnasium env. If it has a Sequence space, wrap it in ``PadSequences`` first.

    Example:
        >>> import gymnasium
        >>> space = gymnasium.spaces.Box(-2, 2, (1,), np.int8)
        >>> env = gymnasium.wrappers.TransformAction(gymnasium.make("Pendulum-v1"), np.float32, space)
        >>> Float32(env).action_space
        Box(-2.0, 2.0, (1,), float32)
    """

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        self._observations = SpaceCodec(env.observation_space, "observation", categorical=True)
        self._actions = SpaceCodec(env.action_space, "action", categorical=True)
        self.observation_space = _convert_space(self._observations, _make_observation_box)
        self.action_space = _convert_space(self._actions, _make_action_box)

    def _convert_observation(self, observation: object) -> object:
        parts = self._observations.split(observation)
        return self._observations.join([_downcast(codec, parts[codec.key]) for codec in self._observations.codecs])

    def _convert_action(self, action: object) -> object:
        parts = self._actions.split(action)
        return self._actions.join([_restore(codec, parts[codec.key]) for codec in self._actions.codecs])

    def _convert_reward(self, reward: Any) -> Any:
        array = parse_array(reward, "reward")
        downcast = convert(array, FLOAT32, "reward", _RESCALE)
        return downcast if array.ndim else float(array)


def _convert_space(whole: SpaceCodec, make_box: Callable[[Codec, spaces.Box], spaces.Box]) -> Space:
    parts = (make_box(c, c.space) if isinstance(c.space, spaces.Box) else c.space for c in whole.codecs)
    return replace_parts(whole.space, parts)


def _make_observation_box(codec: Codec, box: spaces.Box) -> spaces.Box:
    dtype = arrays.choose_portable_dtype(codec.dtype)
    if dtype == box.dtype:
        return box
    if dtype == FLOAT32:
        return spaces.Box(*arrays.round_bounds(box.low, box.high, inward=False), box.shape, np.float32)
    return spaces.Box(*arrays.make_bounds_signed(box.low, box.high), box.shape, dtype.type)


def _make_action_box(codec: Codec, box: spaces.Box) -> spaces.Box:
    if box.dtype == FLOAT32:
        return box
    # Raises if even the legal action nearest to zero is beyond float32.
    convert(arrays.to_action(np.zeros(box.shape), box.low, box.high, codec.key), FLOAT32, codec.key, _RESCALE)
    return spaces.Box(*arrays.round_bounds(box.low, box.high, inward=True), box.shape, np.float32)


def _downcast(codec: Codec, value: object) -> object:
    """Return one part of an observation, checked as ``make_env`` checks it."""
    if not isinstance(codec, BoxCodec):
        return value
    array: Array = codec.encode(value)
    return convert(array, arrays.choose_portable_dtype(array.dtype), codec.key, _RESCALE)


def _restore(codec: Codec, value: object) -> object:
    """Return one part of an action in the env's own dtype."""
    if isinstance(codec, TextCodec):
        return value
    action = fit_shape(parse_array(value, codec.key), codec.declared_shape, codec.key, ACTION_FIX)
    if isinstance(box := codec.space, spaces.Box):
        return arrays.to_action(action, box.low, box.high, codec.key)
    if action.dtype.kind == "f":
        arrays.refuse_nan(action, codec.key)
    return convert(action, codec.declared, codec.key, ACTION_FIX)[()]
