"""An env's saved state: plain containers of host tensors, with a format version."""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from torch.nn.parameter import is_lazy
from torchrl.envs import TrajCounter, TransformedEnv
from torchrl.envs.batched_envs import BatchedEnvBase

from torchrl_devicekit.core.devices import HOST
from torchrl_devicekit.core.saved_state import copy_state, require_version
from torchrl_devicekit.errors import DeviceKitError

FORMAT_VERSION = 1


def save(env: TransformedEnv) -> OrderedDict[str, Any]:
    """A copy of the state of the env's transforms. Buffers that have no shape yet are left out."""
    state: dict[str, Any] = {"format_version": torch.tensor(FORMAT_VERSION, device=HOST)}
    state.update(env.transform.state_dict(keep_vars=True))
    state.update({name: counter.state_dict() for name, counter in _find_trajectory_counters(env).items()})
    state = _rename_keys(state, _label_transforms(env))
    if isinstance(env.base_env, (TransformedEnv, BatchedEnvBase)) and _has_values(inner := env.base_env.state_dict()):
        state["base_env"] = inner
    return copy_state(OrderedDict(state), HOST, plain=True)


def load(env: TransformedEnv, state: Mapping[str, Any], strict: bool) -> None:
    """Load what :func:`save` or ``env.transform.state_dict()`` gave; on an error the env keeps its state."""
    if not isinstance(state, Mapping):
        raise DeviceKitError(f"Got a {type(state).__name__} as the env's state, expected what env.state_dict() gave.")
    require_version(state.get("format_version", FORMAT_VERSION), FORMAT_VERSION, "The saved state of the env")
    before = save(env)
    try:
        _load(env, copy_state(state, HOST, plain=True), strict)
    except (RuntimeError, DeviceKitError) as error:
        _load(env, before, strict=False)
        raise DeviceKitError(
            f"The saved state does not fit this env: {error}\n"
            "Build the env with the arguments of the one that saved it."
        ) from error
    finally:
        env.empty_cache()  # ObservationNorm's specs depend on its state.


def _load(env: TransformedEnv, state: dict[str, Any], strict: bool) -> None:
    labels = _label_transforms(env)
    state = _rename_keys(state, {label: name for name, label in labels.items()})
    state.pop("format_version", None)
    inner = state.pop("base_env", None)
    counts = {name: state.pop(name) for name in _find_trajectory_counters(env) if name in state}
    still_lazy = set()
    for name, buffer in env.transform.named_buffers():
        if is_lazy(buffer) and name in state:
            fits = state[name].dtype != torch.float64 or buffer.device.type == "cpu"
            buffer.materialize(state[name].shape, dtype=state[name].dtype if fits else torch.float32)
        elif is_lazy(buffer):
            still_lazy.add(name)
    for name, module in env.transform.named_modules():
        key, buffer = f"{name}._extra_state", next(module.buffers(), None)
        if key in state and buffer is not None:
            state[key] = copy_state(state[key], buffer.device)
    result = env.transform.load_state_dict(state, strict=False)
    missing = [name for name in result.missing_keys if name not in still_lazy]
    if strict and (missing or result.unexpected_keys):
        lacking, excess = (
            list(_rename_keys(dict.fromkeys(keys), labels)) for keys in (missing, result.unexpected_keys)
        )
        raise DeviceKitError(f"it lacks {lacking}, and has {excess} in excess.")
    for name, count in counts.items():
        _find_trajectory_counters(env)[name].load_state_dict(count)
    if inner is not None:
        env.base_env.load_state_dict(inner)


def _label_transforms(env: TransformedEnv) -> dict[str, str]:
    """Each transform's name in a saved state: by class, so that adding a transform without state renames nothing."""
    seen: Counter[str] = Counter()
    labels = {}
    for index, transform in enumerate(env.transform):
        kind = type(transform).__name__
        labels[f"transforms.{index}"] = f"{kind}.{seen[kind]}"
        seen[kind] += 1
    return labels


def _rename_keys(state: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    """``state`` with the first two parts of each key replaced as ``names`` says."""
    heads = {key: ".".join(str(key).split(".")[:2]) for key in state}
    return {names.get(head, head) + str(key)[len(head) :]: state[key] for key, head in heads.items()}


def _find_trajectory_counters(env: TransformedEnv) -> dict[str, TrajCounter]:
    """Inside a Compose, TrajCounter's own state dict goes nowhere."""
    return {name: module for name, module in env.transform.named_modules() if isinstance(module, TrajCounter)}


def _has_values(state: Any) -> bool:
    return not isinstance(state, Mapping) or any(map(_has_values, state.values()))
