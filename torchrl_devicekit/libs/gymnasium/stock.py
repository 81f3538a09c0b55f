"""Steps the Gymnasium env under a stock ``GymEnv`` or ``GymWrapper``, with the data that it gives.

The stock env stays in charge of all else. Its frame skip and its info readers are read at each step.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import Space, spaces
from gymnasium.vector import VectorEnv
from torchrl.data import Categorical, Composite, MultiOneHot, NonTensor, OneHot, TensorSpec
from torchrl.envs import EnvBase, GymEnv, GymWrapper

from torchrl_devicekit.compat import gymnasium_compat
from torchrl_devicekit.core.arrays import Array, Arrays, Shape
from torchrl_devicekit.core.devices import HOST, is_host
from torchrl_devicekit.core.dtypes import to_array, to_numpy_dtype
from torchrl_devicekit.core.flat import flatten, nest
from torchrl_devicekit.core.keys import Key, KeyPath, as_key
from torchrl_devicekit.core.spaces import NUMERIC, get_parts, walk_space
from torchrl_devicekit.libs.common.codecs import Codec
from torchrl_devicekit.libs.common.schema import FLAGS
from torchrl_devicekit.libs.gymnasium.schema import SpaceWatch

_NUMBERS = (np.ndarray, np.generic, float, int)


class StockEnv:
    """Steps a stock env over arrays. Use it only where :func:`can_step_directly` allows.

    >>> arrays = StockEnv(GymEnv("CartPole-v1"))
    >>> arrays.reset()["observation"].shape, arrays.step({"action": np.array([0, 1])})["reward"]
    ((4,), array([1.], dtype=float32))
    """

    def __init__(self, env: GymWrapper) -> None:
        self.env, self._inner = env, gymnasium_compat.get_wrapped_env(env)
        self._decode = _make_decoder(env)
        self._reward = _make_encoder(env.reward_spec)
        self._no_reward = to_array(env.reward_spec.zero())
        self._observations = [
            (path, key, _make_encoder(env.observation_spec[key])) for path, key in _locate_observations(env)
        ]
        self._spaces = SpaceWatch(self._inner)
        self._info_codecs: dict[Key, Codec | None] = {}

    def is_current(self) -> bool:
        """Return whether the wrapper still has the same env, and the stock methods."""
        return gymnasium_compat.get_wrapped_env(self.env) is self._inner and gymnasium_compat.steps_as_stock(self.env)

    def reset(self, mask: Array | None = None) -> Arrays:
        """Return the first entries of an episode."""
        observation, info = self._inner.reset()
        self._spaces.check(self._inner)
        result = self._add_info(self._observe(observation), info)
        return {name: np.zeros(1, bool) for name in FLAGS} | result

    def step(self, inputs: Mapping[Key, Array]) -> Arrays:
        """Step the env, and return the entries of ``"next"``."""
        action, total = self._decode(inputs), 0
        for _ in range(self.env.wrapper_frame_skip):
            observation, reward, terminated, truncated, info = self._inner.step(action)
            if reward is not None:
                total = total + reward
            if terminated or truncated:
                break
        result = self._observe(observation)
        result["reward"] = self._no_reward.copy() if type(total) is int and not total else self._reward(total)
        result["done"] = np.array([bool(terminated or truncated)])
        result["terminated"] = np.array([bool(terminated)])
        result["truncated"] = np.array([bool(truncated)])
        return self._add_info(result, info)

    def _observe(self, observation: Any) -> Arrays:
        result = {}
        for path, key, encode in self._observations:
            value = observation
            for name in path:
                value = value[name]
            result[key] = encode(value)
        return result

    def _add_info(self, result: Arrays, info: object) -> Arrays:
        readers = self.env.info_dict_reader
        if not readers or not isinstance(info, dict):
            return result
        own = {key: torch.from_numpy(array) for key, array in result.items()}
        tensordict = nest(own, torch.Size(), self.env.device)
        for reader in readers:
            read = reader(info, tensordict)
            tensordict = tensordict if read is None else read
        for key, value in flatten(tensordict, {}).items():
            if value is not own.get(key):
                # Readers hand on the env's own memory, in whatever dtype it has.
                codec = self._find_info_codec(key)
                result[key] = (to_array(value) if codec is None else codec.encode(value)).copy()
        return result

    def _find_info_codec(self, key: Key) -> Codec | None:
        if key not in self._info_codecs:
            specs = (self.env.observation_spec, self.env.full_reward_spec, self.env.full_done_spec)
            fix = "Give the info reader a spec that fits what the env reports."
            found = (
                Codec(key, tuple(s[key].shape), to_numpy_dtype(s[key].dtype), fix) for s in specs if key in s.keys(True)
            )
            self._info_codecs[key] = next(found, None)
        return self._info_codecs[key]


def can_step_directly(env: EnvBase) -> bool:
    """Return whether :class:`StockEnv` is certain to give what the env's own ``step`` and ``reset`` would."""
    if type(env) not in (GymEnv, GymWrapper) or env.batch_size or not is_host(env.device):
        return False
    inner = gymnasium_compat.get_wrapped_env(env)
    if not isinstance(inner, gymnasium.Env) or isinstance(inner.unwrapped, VectorEnv):
        return False
    entries = describe_entries(env)
    return (
        entries is not None
        and gymnasium_compat.steps_as_stock(env)
        and all(map(_is_plain_space, (inner.observation_space, inner.action_space)))
        and all(key in entries for _, key in _locate_observations(env))
        and env.reward_keys == ["reward"]
        and not env.state_keys
        and {key: entries[key] for key in env.done_keys} == dict.fromkeys(FLAGS, ((1,), torch.bool))
    )


def _is_plain_space(space: Space) -> bool:
    return all(
        all(isinstance(name, str) for name in get_parts(part))
        if isinstance(part, spaces.Dict)
        else isinstance(part, NUMERIC)
        for _, part, _ in walk_space(space)
    )


def describe_entries(env: EnvBase, batch_dims: int = 0) -> dict[Key, tuple[Shape, torch.dtype]] | None:
    """Return the shape and dtype of each key of one env, or ``None`` unless an array can hold each."""
    entries = {}
    for group in (env.observation_spec, env.full_action_spec, env.full_reward_spec, env.full_done_spec):
        if type(group) is not Composite:
            return None
        for key, spec in group.items(True, True):
            if isinstance(spec, NonTensor) or -1 in spec.shape or spec.dtype == torch.bfloat16:
                return None
            entries[key] = tuple(spec.shape[batch_dims:]), spec.dtype
    return entries


def _locate_observations(env: GymWrapper) -> list[tuple[KeyPath, Key]]:
    """Return where each part stands in an observation, and the key that TorchRL gives it."""
    space = gymnasium_compat.get_wrapped_env(env).observation_space
    if not isinstance(space, spaces.Dict):
        return [((), next(iter(env.observation_spec.keys(True, True))))]
    names = {} if "observation" in space.spaces else {"state": "observation"}
    paths = [path for path, part, _ in walk_space(space) if isinstance(part, NUMERIC)]
    return [(path, as_key((names.get(path[0], path[0]), *path[1:]))) for path in paths]


def _make_encoder(spec: TensorSpec) -> Callable[[object], Array]:
    """Return ``spec.encode`` for arrays. Like TorchRL, and unlike ``GymnasiumEnv``, it casts without a check."""
    shape, dtype, least = tuple(spec.shape), to_numpy_dtype(spec.dtype), min(1, len(spec.shape))

    def stock(value: object) -> Array:
        return to_array(spec.encode(value, ignore_device=True)).astype(dtype).reshape(shape)

    def cast(value: object) -> Array:
        if not isinstance(value, _NUMBERS):
            return stock(value)
        array = np.array(value, dtype, order="C", ndmin=least)
        return array if array.shape == shape else array.reshape(shape)

    def one_hot(value: Any) -> Array:
        if type(value) not in (int, np.int64) or not 0 <= value < shape[0]:
            return stock(value)
        result = np.zeros(shape, dtype)
        result[value] = 1
        return result

    if not isinstance(spec, OneHot):
        return cast
    return one_hot if type(spec) is OneHot and len(shape) == 1 and not spec.use_register else stock


def _make_decoder(env: GymWrapper) -> Callable[[Mapping[Key, Array]], Any]:
    """Return ``env.read_action`` for arrays. Its results have memory of their own."""
    keys = list(env.action_keys)
    key, spec = keys[0], env.full_action_spec[keys[0]]

    def stock(inputs: Mapping[Key, Array]) -> Any:
        tensors = {key: torch.from_numpy(np.array(inputs[key])) for key in keys}
        return env.read_action(tensors[key] if len(keys) == 1 else nest(tensors, torch.Size(), HOST).to_dict())

    if keys != ["action"] or isinstance(spec, MultiOneHot) or (isinstance(spec, OneHot) and spec.use_register):
        return stock
    if isinstance(spec, OneHot):
        # Truncated first, as TorchRL does.
        return lambda inputs: int(inputs[key].astype(np.int64).argmax()) if inputs[key].ndim == 1 else stock(inputs)
    if isinstance(spec, Categorical):
        return lambda inputs: int(inputs[key].item()) if inputs[key].size == 1 else inputs[key].copy()
    return lambda inputs: inputs[key].copy()
