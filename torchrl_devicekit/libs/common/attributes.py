"""``call``, ``get_attr`` and ``set_attr``, as in ``gymnasium.vector``, for the envs of other libraries."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import MemberDescriptorType
from typing import Any

from torchrl_devicekit.errors import DeviceKitError

#: What is to be done with one env. It runs where the env is, which may be another process.
Task = Callable[[Any], Any]

# What may stand inside a wrapper. Each library names the attribute that holds it differently, some privately.
_INNER_TYPES = {
    "gymnasium": ("Env",),
    "pettingzoo": ("AECEnv", "ParallelEnv"),
    "dm_env": ("Environment",),
    "dm_control.rl.control": ("Task",),
    "dm_control.composer.task": ("Task",),
    "vmas.simulator.environment": ("Environment",),
    "vmas.simulator.scenario": ("BaseScenario",),
}
_ABSENT = object()


class Reachable:
    """Gives the three methods to a class that can run a task on each of its envs."""

    def count_envs(self) -> int:
        """How many envs there are."""
        raise NotImplementedError

    def run_tasks(self, tasks: Sequence[Task]) -> list[Any]:
        """The result of each env's task."""
        raise NotImplementedError

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Each env's result of calling its method ``name``, or its value if ``name`` is no method."""
        return self._attempt([functools.partial(_call, name, args, kwargs)] * self.count_envs())

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """Each env's value of ``name``. As in Gymnasium, a method is called."""
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """Set ``name`` in every env. A list or tuple holds one value for each env; anything else goes to all."""
        count = self.count_envs()
        if not isinstance(values, (list, tuple)):
            values = [values] * count
        if len(values) != count:
            raise DeviceKitError(
                f"set_attr got {len(values)} values for {name!r}, expected {count}, one for each env. "
                f"To give every env the same list, pass [values] * {count}."
            )
        self._attempt([functools.partial(assign, name, value) for value in values])

    def _attempt(self, tasks: Sequence[Task]) -> tuple[Any, ...]:
        results = self.run_tasks([functools.partial(_caught, task) for task in tasks])
        for result in results:
            if isinstance(result, _Failure):
                raise result.error
        return tuple(results)


def layers(env: Any) -> list[Any]:
    """``env`` and what it wraps, outermost first."""
    loaded = [(sys.modules[module], names) for module, names in _INNER_TYPES.items() if module in sys.modules]
    kinds = tuple(getattr(module, name) for module, names in loaded for name in names)
    found = []
    while env is not None:
        found.append(env)
        inside = (value for value in _held(env) if isinstance(value, kinds))
        env = next((value for value in inside if not any(value is layer for layer in found)), None)
    return found


def owner(env: Any, name: str) -> Any:
    """The outermost layer that has ``name`` itself, if any. Wrappers pass a read inward, but keep a write."""
    return next((layer for layer in layers(env) if inspect.getattr_static(layer, name, _ABSENT) is not _ABSENT), None)


def assign(name: str, value: Any, env: Any) -> None:
    """Set ``name`` on the layer that has it, or else on the innermost."""
    holder = owner(env, name)
    setattr(layers(env)[-1] if holder is None else holder, name, value)


def _held(env: Any) -> list[Any]:
    """The values of its attributes. Some of dm_control's wrappers keep theirs in slots."""
    members = (member for kind in type(env).__mro__ for member in vars(kind).values())
    slots = [getattr(env, member.__name__, None) for member in members if isinstance(member, MemberDescriptorType)]
    return [*vars(env).values(), *slots]


@dataclass
class _Failure:
    error: Exception


def _caught(task: Task, env: Any) -> Any:
    """An exception would end a worker, and a mistyped name is not worth that."""
    try:
        return task(env)
    except Exception as error:
        return _Failure(error)


def _call(name: str, args: tuple[Any, ...], kwargs: Mapping[str, Any], env: Any) -> Any:
    holder = owner(env, name)
    value = getattr(env if holder is None else holder, name, _ABSENT)
    if value is _ABSENT:
        raise DeviceKitError(
            f"{type(layers(env)[-1]).__name__} has no attribute {name!r}, nor has a wrapper of it. Check its spelling."
        )
    return value(*args, **kwargs) if callable(value) else value
