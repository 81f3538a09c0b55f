"""The wrappers around an env of another library."""

from __future__ import annotations

import inspect
import sys
from types import MemberDescriptorType
from typing import Any

import gymnasium
from gymnasium.vector import VectorWrapper

_ABSENT = object()
# What a wrapper may hold. Each library names the attribute that holds it differently, some privately.
_INNER_TYPES = {
    "gymnasium": ("Env",),
    "gymnasium.vector": ("VectorEnv",),
    "pettingzoo": ("AECEnv", "ParallelEnv"),
    "dm_env": ("Environment",),
    "dm_control.rl.control": ("Task",),
    "dm_control.composer.task": ("Task",),
    "vmas.simulator.environment": ("Environment",),
    "vmas.simulator.scenario": ("BaseScenario",),
}


def list_gym_layers(env: Any) -> list[Any]:
    """Return a Gymnasium Env or VectorEnv and each env that it wraps, outermost first. The last one is no wrapper."""
    layers = [env]
    while isinstance(layers[-1], (gymnasium.Wrapper, VectorWrapper)):
        layers.append(layers[-1].env)
    return layers


def list_inner_objects(env: object) -> list[Any]:
    """Return ``env`` and the envs, tasks and scenarios of any library inside it, outermost first."""
    loaded = [(sys.modules[module], names) for module, names in _INNER_TYPES.items() if module in sys.modules]
    kinds = tuple(getattr(module, name) for module, names in loaded for name in names)
    found: list[Any] = []
    while env is not None:
        found += list_gym_layers(env)
        inside = (value for value in _list_attribute_values(found[-1]) if isinstance(value, kinds))
        env = next((value for value in inside if not any(value is layer for layer in found)), None)
    return found


def find_owner(env: object, name: str) -> Any:
    """Return the outermost layer that has ``name`` itself, if any. Wrappers pass a read inward, but keep a write."""
    layers = list_inner_objects(env)
    return next((layer for layer in layers if inspect.getattr_static(layer, name, _ABSENT) is not _ABSENT), None)


def assign(env: object, name: str, value: object) -> object:
    """Set ``name`` on the layer that has it, or else on the innermost, and return that layer."""
    owner = find_owner(env, name)
    setattr(layer := list_inner_objects(env)[-1] if owner is None else owner, name, value)
    return layer


def _list_attribute_values(env: object) -> list[Any]:
    """Slots count too: some of dm_control's wrappers keep their env in one."""
    members = (member for kind in type(env).__mro__ for member in vars(kind).values())
    slots = [getattr(env, member.__name__, None) for member in members if isinstance(member, MemberDescriptorType)]
    return [*vars(env).values(), *slots]
