"""A plain Gymnasium loop to hold stored data against. It shares no code with the package."""

from __future__ import annotations

import copy
from collections.abc import Mapping

import numpy as np
import torch
from gymnasium import spaces

_SIGNED = {"uint16": np.int32, "uint32": np.int64, "uint64": np.int64}


def assert_replays(envs, data, seed, *, categorical=False, info_keys=(), frame_skip=1):
    """Assert that ``data`` is what new ``envs``, one for each row, emit for ``seed`` and the stored actions."""
    data = data.to("cpu")
    rows = data.unbind(0) if data.ndim == 2 else [data]
    for index, (env, row) in enumerate(zip(envs, rows, strict=True)):
        observation, info = env.reset(seed=seed + index)
        for step in row.unbind(0):
            _assert_shows(step, env.observation_space, observation, info, categorical, info_keys)
            assert not step["done"].any()
            action, total = _action(env.action_space, step, _root(env.action_space, "action"), categorical), 0.0
            for _ in range(frame_skip):
                observation, reward, terminated, truncated, info = env.step(copy.deepcopy(action))
                total += float(_array(reward).item())
                if terminated or truncated:
                    break
            following = step["next"]
            _assert_shows(following, env.observation_space, observation, info, categorical, info_keys)
            _assert_same(following["reward"], np.float32([total]), "reward")
            flags = {"terminated": terminated, "truncated": truncated, "done": terminated or truncated}
            for name, flag in flags.items():
                _assert_same(following[name], np.array([bool(flag)]), name)
            if terminated or truncated:
                observation, info = env.reset()


def members(env):
    """The single envs in a Gymnasium Env or SyncVectorEnv."""
    return getattr(env.unwrapped, "envs", [env])


def _root(space, name):
    return () if isinstance(space, spaces.Dict) else (name,)


def _array(value):
    return value.detach().numpy() if isinstance(value, torch.Tensor) else np.asarray(value)


def _portable(array, dtype):
    dtype = np.dtype(dtype)
    return array.astype(np.float32 if dtype.kind == "f" else _SIGNED.get(dtype.name, dtype.name))


def _assert_same(stored, expected, key):
    found = stored.numpy()
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape), key
    if found.tobytes() != expected.tobytes():  # NumPy's assertion takes longer than a step.
        np.testing.assert_array_equal(found, expected, err_msg=str(key))


def _assert_shows(step, space, observation, info, categorical, info_keys):
    _assert_holds(step, space, observation, _root(space, "observation"), categorical)
    for key in info_keys:
        example = _array(info_keys[key] if isinstance(info_keys, Mapping) else info[key])
        value = _array(info.get(key, example))
        _assert_same(step[key], _portable(value, bool if key == "action_mask" else example.dtype), key)


def _assert_holds(step, space, value, path, categorical):
    if isinstance(space, (spaces.Dict, spaces.Tuple)):
        for name in space.spaces if isinstance(space, spaces.Dict) else range(len(space)):
            _assert_holds(step, space[name], value[name], (*path, str(name)), categorical)
    elif isinstance(value, str):
        assert step[path] == value
    elif isinstance(space, (spaces.Discrete, spaces.MultiDiscrete)):
        index = _array(value).astype(np.int64) - np.int64(space.start)
        if not categorical:
            index = np.concatenate([np.arange(n) == i for n, i in zip(_sizes(space), np.ravel(index), strict=True)])
        _assert_same(step[path], np.asarray(index, np.int64), path)
    else:
        _assert_same(step[path], _portable(_array(value), space.dtype).reshape(space.shape), path)


def _sizes(space):
    return np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).tolist()


def _action(space, step, path, categorical):
    if isinstance(space, spaces.Dict):
        return {name: _action(sub, step, (*path, str(name)), categorical) for name, sub in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_action(sub, step, (*path, str(i)), categorical) for i, sub in enumerate(space.spaces))
    stored = step[path]
    if isinstance(space, spaces.Text):
        return stored
    if isinstance(space, (spaces.Discrete, spaces.MultiDiscrete)):
        index = stored if categorical else torch.stack([part.argmax() for part in stored.split(_sizes(space))])
        action = np.asarray(index.numpy().reshape(space.shape) + np.int64(space.start), space.dtype)
        return action[()] if isinstance(space, spaces.Discrete) else action
    assert tuple(stored.shape) == space.shape, path
    if isinstance(space, spaces.MultiBinary):
        return stored.numpy().astype(space.dtype)
    assert stored.dtype == torch.float32, path
    if space.dtype.kind == "f":
        action = stored.numpy().astype(np.float64)
        if space.dtype == np.float16:
            action = np.clip(action, np.maximum(space.low, -65504), np.minimum(space.high, 65504))
        return np.asarray(action).astype(space.dtype)
    # In Python's integers, which are exact at any size.
    triples = zip(stored.flatten().tolist(), space.low.ravel().tolist(), space.high.ravel().tolist(), strict=True)
    return np.array([min(max(round(x), low), high) for x, low, high in triples], space.dtype).reshape(space.shape)
