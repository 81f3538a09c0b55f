"""All that an env's transforms remember in the middle of an episode, for a resume that is exact.

That is their state dict, and the memory that a state dict leaves out or that loading one skips:

- our transforms' running returns and float64 state;
- the frames and attributes of TorchRL's transforms, and the masks in the action specs;
- of a user's transform, all buffers and every attribute that ``TensorEncoder`` can encode. It saves any other
  object with ``get_extra_state``, and a load warns of one that has not come back.

What travels in the data, such as a step count, a primer's value or a reward sum, is the caller's to save.
"""

from __future__ import annotations

import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import nn
from torchrl.envs import EnvBase, Transform, TransformedEnv

from torchrl_devicekit.compat import torch_compat, torchrl_compat
from torchrl_devicekit.core.devices import HOST
from torchrl_devicekit.core.layers import list_layers
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.state import env_state
from torchrl_devicekit.state.per_env_state import is_user_module
from torchrl_devicekit.state.snapshot import Snapshot, restore_on_error
from torchrl_devicekit.state.sub_envs import WORKER_POOL, is_open_batch, map_sub_envs
from torchrl_devicekit.state.values.plain_data import Encoded, NotPlainError
from torchrl_devicekit.state.values.tensors import TensorEncoder, compute_checksum
from torchrl_devicekit.transforms.chain import PlannedTransform, flatten_specs, iter_transforms

#: The attributes that every transform has. They are torch's and TorchRL's, not the user's.
_INHERITED = frozenset(vars(Transform([], [], [], [])))


@dataclass
class _Memory:
    """The entries ``names`` of a live dict, such as a module's attributes, whose tensors belong on ``device``."""

    live: dict[str, Any]
    names: Collection[str]
    device: torch.device
    is_buffers: bool = False

    def restore(self, name: str, encoded: Encoded) -> None:
        """Set one entry. A buffer is written in place if it can be, as torch does, since clones share it."""
        old: Any = self.live.get(name)
        new = TensorEncoder(self.device).decode(encoded, old)
        has_both = isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor) and not nn.parameter.is_lazy(old)
        if self.is_buffers and has_both and (old.shape, old.dtype) == (new.shape, new.dtype):
            old.detach().copy_(new)
        else:
            self.live[name] = new


def save_episode_state(env: TransformedEnv) -> dict[str, Any]:
    """Return a copy, on the host, of all that the env's transforms remember. It loads with ``weights_only=True``."""
    return {"state_dict": env_state.save(env), "memory": _save_memory(env), "objects": _read_objects(env)}


def load_episode_state(env: TransformedEnv, state: Mapping[str, Any]) -> None:
    """Restore what :func:`save_episode_state` returned, into an env that was built alike and need not have been reset.

    Raises:
        DeviceKitError: If the state is another env's. The env is then as it was.
    """
    _load(env, state)
    own = _read_objects(env)
    for name in (name for name, checksum in state["objects"].items() if own.get(name) != checksum):
        warnings.warn(
            f"{name} is not as it was in the saved run, so this run may differ from it. Only plain data is restored: "
            "save the object with the transform's get_extra_state and set_extra_state.",
            stacklevel=2,
        )


def check_episode_state(env: TransformedEnv, state: Mapping[str, Any]) -> None:
    """Raise the error that :func:`load_episode_state` would raise, if any, and leave the env as it is."""
    _load(env, state).restore()


def _load(env: TransformedEnv, state: Mapping[str, Any]) -> Snapshot:
    """Load ``state``, and return the env as it was before."""
    memory = _save_memory(env)
    with restore_on_error(env) as snapshot:
        snapshot.callback(_load_memory, env, memory)
        # The memory comes first, since it gives the buffers their shapes.
        _load_memory(env, state["memory"])
        env_state.load(env, state["state_dict"], strict=True)
    return snapshot


def _save_memory(env: EnvBase) -> dict[str, Any]:
    saved: dict[str, Any] = {}
    for label, memory in _find_memories(env):
        entries = saved[label] = {}
        for name in filter(memory.live.__contains__, memory.names):
            with suppress(NotPlainError):
                entries[name] = TensorEncoder(memory.device).encode(memory.live[name])
    if _has_running_sub_envs(env):
        saved["sub-envs"] = map_sub_envs(env, _save_memory)
    return saved


def _read_objects(env: EnvBase) -> dict[str, int]:
    """Checksums of the objects that nothing saves in users' transforms, for those that hold only plain data."""
    checksums: dict[str, int] = {}
    for module in (module for layer in list_layers(env)[:-1] for module in layer.transform.modules()):
        if not is_user_module(module) or type(module).get_extra_state is not nn.Module.get_extra_state:
            continue
        for name, value in vars(module).items():
            if name not in _INHERITED and not isinstance(value, (torch.Tensor, TensorDictBase)):
                with suppress(NotPlainError):
                    if content := getattr(value, "__dict__", None):
                        label = f"{type(module).__name__}.{name}"
                        checksums[label] = compute_checksum(TensorEncoder().encode(content), checksums.get(label, 0))
    return checksums


def _load_memory(env: EnvBase, saved: Mapping[str, Any]) -> None:
    memories = dict(_find_memories(env))
    expected = {*memories, "sub-envs"} if _has_running_sub_envs(env) else set(memories)
    if saved.keys() != expected:
        lacking, excess = sorted(expected - saved.keys()), sorted(saved.keys() - expected)
        raise DeviceKitError(f"it lacks {lacking}, and has {excess} in excess.")
    for label, memory in memories.items():
        for name, value in saved[label].items():
            memory.restore(name, value)
    if "sub-envs" in saved:
        map_sub_envs(env, _load_memory, saved["sub-envs"])


def _has_running_sub_envs(env: EnvBase) -> bool:
    """Return whether the base env is a stock batch. With workers, the learner's runs no episodes."""
    layers = list_layers(env)
    return is_open_batch(layers[-1]) and not any(WORKER_POOL in vars(layer) for layer in layers)


def _find_memories(env: EnvBase) -> Iterator[tuple[str, _Memory]]:
    """Yield each memory of the transforms around the base env, with a label that an env built alike also gives it."""
    for depth, layer in enumerate(list_layers(env)[:-1]):
        for key, spec in flatten_specs(layer.full_action_spec).items():
            if "mask" in vars(spec):
                yield f"{depth}.{key}.mask", _Memory(vars(spec), ["mask"], spec.device or HOST)
        for index, transform in enumerate(iter_transforms(layer.transform, by_hooks=True)):
            for path, module in transform.named_modules(prefix=f"{depth}.{index}.{type(transform).__name__}"):
                for kind, (live, names) in _list_live_dicts(module).items():
                    yield f"{path}.{kind}", _Memory(live, names, transform.parent.device or HOST, kind == "buffers")


def _list_live_dicts(module: nn.Module) -> dict[str, tuple[dict[str, Any], Collection[str]]]:
    """The live dicts in which a module remembers something, each with the names of those entries."""
    attributes, buffers = vars(module), torch_compat.get_buffers(module)
    found: dict[str, tuple[dict[str, Any], Collection[str]]] = {}
    if isinstance(module, PlannedTransform) and (memory := module.get_memory()):
        found["episodes"] = memory, list(memory)
    if is_user_module(module):
        found["attributes"] = attributes, [name for name in attributes if name not in _INHERITED]
        found["buffers"] = buffers, list(buffers)
    elif names := torchrl_compat.list_memory_attributes(module):
        found["attributes"] = attributes, names
    elif frames := torchrl_compat.get_frame_buffer_names(module):
        found["buffers"] = buffers, frames
    return found
