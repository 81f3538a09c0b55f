"""Fits a saved state to an env with another ``num_envs``. Three kinds of entry have a row for each env."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torchrl.envs import CatFrames, Transform, TransformedEnv, VecNormV2

from torchrl_devicekit.compat import torch_compat, torchrl_compat
from torchrl_devicekit.core.keys import Key, as_key
from torchrl_devicekit.core.libraries import KNOWN_LIBRARIES, get_library
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.transforms.chain import flatten_specs


def is_user_module(module: object) -> bool:
    """Return whether the class of ``module`` is not torch's, tensordict's, TorchRL's or ours."""
    return get_library(type(module)) not in KNOWN_LIBRARIES


def iter_modules(env: TransformedEnv) -> Iterator[tuple[str, nn.Module]]:
    """Yield each module in the env's transforms, with what its keys start with in their state dict."""
    for name, module in env.transform.named_modules():
        yield f"{name}." if name else "", module


def has_per_env_buffers(env: TransformedEnv) -> bool:
    """Return whether the shape of a buffer of the user's starts with the env's batch size, which must then be saved."""
    buffers = [buffer for module in filter(is_user_module, env.transform.modules()) for buffer in module.buffers(False)]
    return env.ndim > 0 and any(not is_lazy(buffer) and buffer.shape[: env.ndim] == env.shape for buffer in buffers)


def fit_state(env: TransformedEnv, state: dict[str, Any], saved_batch_size: torch.Size) -> list[str]:
    """Make ``state`` fit the env's batch size, in place, and return the buffers for which the env keeps its own values.

    Args:
        env: The env to load into.
        state: A state of ``env.transform``, under TorchRL's own names.
        saved_batch_size: The batch size of the env that saved it, if that had ``has_per_env_buffers``, and else ``()``.
    """
    kept = []
    for prefix, module in iter_modules(env):
        frames = torchrl_compat.get_frame_buffer_names(module)
        for name, buffer in torch_compat.get_buffers(module).items():
            saved = state.get(prefix + name)
            if name in frames:
                keeps = saved is None or _keeps_own_frames(module, frames[name], buffer, saved)
            elif keeps := is_user_module(module) and _has_other_rows(saved, saved_batch_size, buffer, env.batch_size):
                warnings.warn(
                    f"The saved {type(module).__name__}.{name} has a row for each env, and this env has another "
                    "num_envs, so it keeps its own values. Statistics load if all envs share one row.",
                    stacklevel=1,
                )
            if keeps:
                kept.append(prefix + name)
                state.pop(prefix + name, None)
        if isinstance(module, VecNormV2):
            _pool_statistics(module, state.get(f"{prefix}_extra_state") or {})
    return kept


def _keeps_own_frames(transform: Transform, key: Key, own: torch.Tensor, saved: torch.Tensor) -> bool:
    """An env that has frames is in an episode of its own, and those of another episode would spoil its observations."""
    if (shapes := _find_shapes(transform, key)) is None:
        return not is_lazy(own)
    batch_size, shape = shapes[0], list(shapes[1])
    if isinstance(transform, CatFrames):
        shape[transform.dim] *= transform.N
    elif len(saved) == transform.buffer_size:
        saved = saved[0]
    else:
        raise DeviceKitError(f"TimeMaxPool has {len(saved)} frames of {key!r}, expected {transform.buffer_size}.")
    _require_row_shape(transform, key, saved, torch.Size(shape))
    return not is_lazy(own) or saved.shape != (*batch_size, *shape)


def _has_other_rows(
    saved: torch.Tensor | None, saved_batch_size: torch.Size, own: torch.Tensor | None, batch_size: torch.Size
) -> bool:
    """Whether a buffer was saved with a row for each env, by an env with another batch size."""
    if saved is None or saved_batch_size == batch_size or saved.shape[: len(saved_batch_size)] != saved_batch_size:
        return False
    if own is None or is_lazy(own):  # It gets its shape from the data.
        return True
    return own.shape == (*batch_size, *saved.shape[len(saved_batch_size) :])


def _pool_statistics(transform: VecNormV2, statistics: dict[str, torch.Tensor]) -> None:
    """``VecNormV2`` keeps the means of x and of its square for each env, so their means over the envs pool them."""
    for name, saved in statistics.items():
        field, *path = name.split(transform.SEP)
        if field != "count" and (shapes := _find_shapes(transform, key := as_key(tuple(path)))) is not None:
            batch_size, shape = shapes
            _require_row_shape(transform, key, saved, shape)
            expected = shape if transform.reduce_batch_dims else (*batch_size, *shape)
            if saved.shape != expected:
                statistics[name] = saved.reshape(-1, *shape).mean(0).expand(expected).clone()


def _find_shapes(transform: Transform, key: Key) -> tuple[torch.Size, torch.Size] | None:
    """The batch size, and the shape of one env's value of ``key`` as the transform gets it, if the specs have it."""
    if (parent := transform.parent) is None:
        return None
    spec = flatten_specs(parent.full_observation_spec, parent.full_reward_spec).get(key)
    return None if spec is None else (parent.batch_size, spec.shape[parent.ndim :])


def _require_row_shape(transform: Transform, key: Key, saved: torch.Tensor, shape: torch.Size) -> None:
    if saved.shape[max(saved.ndim - len(shape), 0) :] != shape:
        raise DeviceKitError(
            f"{type(transform).__name__} has shape {tuple(saved.shape)} for {key!r}, "
            f"expected {tuple(shape)} for each env."
        )
