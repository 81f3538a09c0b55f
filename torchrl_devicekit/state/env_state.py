"""An env's saved state: plain containers of host tensors, with a format version."""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch.nn.parameter import is_lazy
from torchrl.envs import ActionMask, Compose, EnvBase, TrajCounter, TransformedEnv, VecNorm
from torchrl.envs.batched_envs import BatchedEnvBase

from torchrl_devicekit.compat import torch_compat, torchrl_compat
from torchrl_devicekit.core.devices import HOST
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.state import wrapper_statistics
from torchrl_devicekit.state.per_env_state import fit_state, has_per_env_buffers, iter_modules
from torchrl_devicekit.state.sub_envs import map_sub_envs
from torchrl_devicekit.state.values.tensors import copy_state, require_version

FORMAT_VERSION = 1

State = dict[str, Any]


def save(env: TransformedEnv) -> OrderedDict[str, Any]:
    """Return a copy of the state of the env's transforms. Buffers that have no shape yet are left out."""
    version = torch.tensor(FORMAT_VERSION, device=HOST)
    return OrderedDict({"format_version": version, **_rename_keys(save_entries(env), _label_transforms(env))})


def require_known_format(state: object) -> None:
    """Raise unless ``state`` may be what this release or an earlier one saved."""
    if not isinstance(state, Mapping):
        raise DeviceKitError(f"Got a {type(state).__name__} as the env's state, expected what env.state_dict() gave.")
    require_version(state.get("format_version", FORMAT_VERSION), FORMAT_VERSION, "The saved state of the env")


def save_entries(env: TransformedEnv) -> State:
    """Return the state under TorchRL's own names, with that of any transforms further in under ``"base_env"``."""
    state = OrderedDict(env.transform.state_dict(keep_vars=True))
    state.update({name: counter.state_dict() for name, counter in _find_trajectory_counters(env).items()})
    if has_per_env_buffers(env):
        state["batch_size"] = torch.tensor(env.batch_size, device=HOST)
    if isinstance(env.base_env, (TransformedEnv, BatchedEnvBase)) and _has_values(inner := save_base_env(env.base_env)):
        state["base_env"] = inner
    return copy_state(state, HOST, plain=True)


def save_base_env(env: EnvBase) -> State:
    """Return the state of the transforms inside a base env, such as those of a stock batch's sub-envs."""
    if isinstance(env, BatchedEnvBase) and (states := map_sub_envs(env, save_base_env)):
        return {f"worker{index}": state for index, state in enumerate(states)}
    return save_entries(env) if type(env) is TransformedEnv else env.state_dict()


def load(env: TransformedEnv, state: Mapping[str, Any], strict: bool) -> None:
    """Load what :func:`save` or ``env.transform.state_dict()`` gave. An error may leave it half loaded."""
    wrapper_statistics.load(env, state)
    labels = _label_transforms(env)
    state, inner = _split_state(env, copy_state(state, HOST, plain=True))
    state = _rename_keys(state, {label: name for name, label in labels.items()})
    counters = _find_trajectory_counters(env)
    counts = {name: state.pop(name) for name in counters if name in state}
    saved_batch_size = torch.Size(state.pop("batch_size", torch.empty(0)).tolist())
    # A normaliser outside a Compose has its version under the same key as the env has.
    optional = {"format_version", *fit_state(env, state, saved_batch_size), *_prepare_buffers(env, state)}
    # TrajCounter's own load_state_dict returns nothing.
    missing, unexpected = env.transform.load_state_dict(state, strict=False) or ([], [])
    missing = [name for name in missing if name not in optional]
    if strict and (missing or unexpected):
        lacking, excess = (list(_rename_keys(dict.fromkeys(keys), labels)) for keys in (missing, unexpected))
        raise DeviceKitError(f"it lacks {lacking}, and has {excess} in excess.")
    for name, count in counts.items():
        counters[name].load_state_dict(count)
    if inner:
        load_base_env(env.base_env, inner, strict)
    refresh_specs(env)


def refresh_specs(env: TransformedEnv) -> None:
    """Have the env build its specs anew after a load, since ``ObservationNorm``'s depend on its state."""
    # An ActionMask and a policy must go on sharing one action spec.
    if any(isinstance(module, ActionMask) for module in env.modules()):
        torchrl_compat.empty_cache_but_input_spec(env)
    else:
        env.empty_cache()


def load_base_env(env: EnvBase, state: State, strict: bool) -> None:
    """Load what :func:`save_base_env` returned."""
    if isinstance(env, BatchedEnvBase):
        saved = list(state.values()) if "worker0" in state else [state]
        states = {f"worker{index}": saved[index % len(saved)] for index in range(env.num_workers)}
        if not map_sub_envs(env, partial(load_base_env, strict=strict), list(states.values())):
            env.load_state_dict(states)
    elif type(env) is TransformedEnv:
        load(env, state, strict)
    else:
        env.load_state_dict(state)


def _split_state(env: TransformedEnv, state: State) -> tuple[State, State]:
    """Split a state into the entries for the env's own transforms and those for its base env.

    Where an env function returns a ``TransformedEnv``, its transforms are inside each sub-env of a batch, but are the
    first of the env's own without ``num_envs``. So entries may have to move from one to the other.
    """
    own = {
        key: value for key, value in state.items() if key not in ("format_version", "base_env", wrapper_statistics.KEY)
    }
    inner = state.get("base_env", {})
    if isinstance(env.base_env, BatchedEnvBase):
        if not inner:
            labels = _label_transforms(env)
            starts = tuple(f"{name}." if name else "" for name in (*labels, *labels.values()))
            inner = {key: own.pop(key) for key in list(own) if key != "batch_size" and not f"{key}.".startswith(starts)}
    elif "worker0" in inner:
        inner = inner["worker0"]
        if not isinstance(env.base_env, TransformedEnv):
            is_compose = "format_version" in inner or all(key.startswith("transforms.") for key in inner)
            first = inner if is_compose else {f"transforms.0.{key}": value for key, value in inner.items()}
            return _split_state(env, first | own)
    return own, inner


def _prepare_buffers(env: TransformedEnv, state: State) -> list[str]:
    """Give each buffer without a shape the saved one, and return the names of those that the state lacks too."""
    unset = []
    for prefix, module in iter_modules(env):
        for name, buffer in torch_compat.get_buffers(module).items():
            if is_lazy(buffer) and (saved := state.get(prefix + name)) is not None:
                fits = saved.dtype != torch.float64 or buffer.device.type == "cpu"
                buffer.materialize(saved.shape, dtype=saved.dtype if fits else torch.float32)
            elif is_lazy(buffer):
                unset.append(prefix + name)
        # A module keeps its extra state wherever it is given it.
        key, buffer = f"{prefix}_extra_state", next(module.buffers(), None)
        if key in state and buffer is not None:
            state[key] = copy_state(state[key], buffer.device)
        elif key in state and isinstance(module, VecNorm) and module.parent is not None:
            state[key] = copy_state(state[key], module.parent.device or HOST)
            _match_statistics(module, state[key] or {})
    return unset


def _match_statistics(transform: VecNorm, saved: State) -> None:
    """``VecNorm`` loads only the keys that it has seen, and it sees the reward first at a step."""
    for name, statistics in list(vars(transform).items()):
        if isinstance(statistics, TensorDictBase):
            own = statistics.flatten_keys(transform.SEP).to_dict()
            # Other processes may be using those in shared memory.
            if saved.keys() > own.keys() or (saved and saved.keys() < own.keys() and not statistics.is_shared()):
                kept = {key: own.get(key, value) for key, value in saved.items()}
                setattr(transform, name, TensorDict(kept).unflatten_keys(transform.SEP))


def _label_transforms(env: TransformedEnv) -> dict[str, str]:
    """Each transform's name in a saved state: by class, so that adding a transform without state renames nothing."""
    if not isinstance(env.transform, Compose):
        return {"": f"{type(env.transform).__name__}.0"}
    seen: Counter[str] = Counter()
    labels = {}
    for index, transform in enumerate(env.transform):
        kind = type(transform).__name__
        labels[f"transforms.{index}"] = f"{kind}.{seen[kind]}"
        seen[kind] += 1
    return labels


def _rename_keys(state: Mapping[str, Any], names: Mapping[str, str]) -> State:
    """Return ``state`` with the first two parts of each key replaced as ``names`` says."""
    heads = {key: ".".join(str(key).split(".")[:2]) for key in state}
    return {(names.get(head, head) + str(key)[len(head) :]).lstrip("."): state[key] for key, head in heads.items()}


def _find_trajectory_counters(env: TransformedEnv) -> dict[str, TrajCounter]:
    """Inside a Compose, TrajCounter's own state dict goes nowhere."""
    return {name: module for name, module in env.transform.named_modules() if name and isinstance(module, TrajCounter)}


def _has_values(state: object) -> bool:
    return not isinstance(state, Mapping) or any(map(_has_values, state.values()))
