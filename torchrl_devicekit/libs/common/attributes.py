"""``call``, ``get_attr`` and ``set_attr``, as in ``gymnasium.vector``, for the envs of other libraries."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.libs.common.layers import assign, find_owner, list_inner_objects
from torchrl_devicekit.state.simulators.episode_log import note_assignment
from torchrl_devicekit.state.simulators.lasting_state import read_statistics

#: What is to be done with one env. It runs where the env is, which may be another process.
Task = Callable[[Any], Any]

_ABSENT = object()


class OutOfReach(DeviceKitError):
    """No task can run on these sub-envs, as when they are no Python objects."""


class SubEnvs:
    """Gives ``call`` and ``set_attr`` to a class that can run a task on each of its envs."""

    size: int

    @property
    def sub_envs(self) -> SubEnvs:
        return self  # As an attribute it would be a cycle, and a dropped batch would keep its children.

    def count_envs(self) -> int:
        """Return how many envs there are."""
        return self.size

    def run_tasks(self, tasks: Sequence[Task]) -> list[Any]:
        """Return the result of each env's task."""
        raise NotImplementedError

    def read_layers(self, read: Task) -> list[Any]:
        """Return ``read(layers)`` for each env with its wrappers, or nothing if the envs are out of reach."""
        try:
            return self.run_tasks([functools.partial(run_on_layers, read)] * self.count_envs())
        except OutOfReach:
            return []

    def keeps_statistics(self) -> bool:
        """Return whether a wrapper of some env is known to keep running statistics."""
        return any(self.read_layers(read_statistics))

    def has_attr(self, name: str) -> bool:
        """Return whether some env, or a wrapper of it, is known to have the attribute ``name``."""
        return any(self.read_layers(lambda layers: find_owner(layers[0], name) is not None))

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Return each env's result of calling its method ``name``, or its value if ``name`` is no method."""
        return self._attempt([functools.partial(_call, name, args, kwargs)] * self.count_envs())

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
        self._attempt([functools.partial(_assign, name, value) for value in values])

    def _attempt(self, tasks: Sequence[Task]) -> tuple[Any, ...]:
        return tuple(raise_failures(self.run_tasks([functools.partial(catch_failure, task) for task in tasks])))


def refuse_assignment(sub_envs: object, name: str) -> None:
    """Raise if one of these envs has an attribute ``name``, which that of a TorchRL env around them would only hide."""
    try:
        is_taken = isinstance(sub_envs, SubEnvs) and sub_envs.has_attr(name)
    except DeviceKitError:  # They are closed, or out of reach.
        return
    if is_taken:
        raise DeviceKitError(
            f"{name!r} is an attribute of the simulator, and assigning to env.{name} does not reach it. "
            f"Use env.set_attr({name!r}, value)."
        )


def is_new_attribute(env: object, name: str) -> bool:
    """Return whether ``name`` is public, and no attribute of ``env`` itself or of its class."""
    return not (name.startswith("_") or name in vars(env) or hasattr(type(env), name))


def run_on_layers(task: Task, env: Any) -> Any:
    """Run a task on the list of an env's wrappers and the env."""
    return task(list_inner_objects(env))


def _assign(name: str, value: Any, env: Any) -> None:
    note_assignment(assign(env, name, value), name, value)


@dataclass
class _Failure:
    error: Exception


def catch_failure(task: Task, env: Any) -> Any:
    """Return an exception in place of raising it: that would end a child process over a mistyped name."""
    try:
        return task(env)
    except Exception as error:
        return _Failure(error)


def raise_failures(results: list[Any]) -> list[Any]:
    """Return what :func:`catch_failure` gave for each env, or raise the first exception in it."""
    for result in results:
        if isinstance(result, _Failure):
            raise result.error
    return results


def _call(name: str, args: tuple[Any, ...], kwargs: Mapping[str, Any], env: Any) -> Any:
    owner = find_owner(env, name)
    value = getattr(env if owner is None else owner, name, _ABSENT)
    if value is _ABSENT:
        kind = type(list_inner_objects(env)[-1]).__name__
        raise DeviceKitError(f"{kind} has no attribute {name!r}, nor has a wrapper of it. Check its spelling.")
    return value(*args, **kwargs) if callable(value) else value
