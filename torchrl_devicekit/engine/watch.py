"""Telling cheaply whether objects have changed since something was built from them."""

from __future__ import annotations

import dataclasses
import operator
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import torch
from tensordict.nn import composite_lp_aggregate, skip_existing
from torch import nn
from torchrl.data import Composite, TensorSpec
from torchrl.envs.utils import exploration_type
from torchrl.modules import RandomPolicy, recurrent_mode

from torchrl_devicekit.compat import torch_compat
from torchrl_devicekit.core.devices import HOST
from torchrl_devicekit.core.libraries import is_from_library
from torchrl_devicekit.engine.placement import Placement


class Watch:
    """Notices when an attribute or an item of one of ``containers`` is added, removed or bound to another object."""

    def __init__(self, containers: Iterable[object]) -> None:
        self._views = [_view(container) for container in containers]
        self._values = list(chain.from_iterable(self._views))

    def has_changed(self) -> bool:
        """Return whether any container has changed since this watch was made."""
        values = list(chain.from_iterable(self._views))
        return len(values) != len(self._values) or not all(map(operator.is_, values, self._values))


class PolicyWatch:
    """Notices the changes of a policy, and of the global modes, after which its fast paths must be built anew.

    A fast path views the memory of weights, so it follows a change in place by itself. A module of the user's own
    class is simply called, so nothing in it needs watching.
    """

    def __init__(self, policy: object, placement: Placement) -> None:
        self._device_type = (placement.device or HOST).type
        self._containers: dict[int, object] = {}
        self._tensors: list[torch.Tensor] = []
        self._add(policy)
        self._add(placement.env.full_action_spec)  # Random actions come from it.
        # Constants are derived from tensors that are not weights, such as bounds, so their versions count too.
        self._constants = [tensor for tensor in self._tensors if type(tensor) is torch.Tensor]
        self._attributes, self._marks = Watch(self._containers.values()), self._read_marks()

    def has_changed(self) -> bool:
        """Return whether there has been such a change."""
        return self._attributes.has_changed() or self._read_marks() != self._marks

    def _read_marks(self) -> list[object]:
        versions, addresses = map(torch_compat.get_version, self._constants), map(torch.Tensor.data_ptr, self._tensors)
        return [_read_modes(self._device_type), *versions, *addresses]

    def _add(self, value: object) -> None:
        if id(value) in self._containers:
            return
        if isinstance(value, torch.Tensor):
            is_plain = not nn.parameter.is_lazy(value) and not torch_compat.is_vmapped(value)
            if is_plain and value.layout is torch.strided:
                self._tensors.append(value)
        elif isinstance(value, TensorSpec):  # Not a leaf's own attributes: its mask is new at each step.
            owner = value if isinstance(value, Composite) else getattr(value, "space", None)
            self._add(getattr(owner, "__dict__", None))
        elif isinstance(value, (nn.Module, RandomPolicy)) and not is_from_library(type(value)):
            return
        elif isinstance(value, (nn.Module, RandomPolicy, list)) or (isinstance(value, dict) and not _is_idle(value)):
            self._containers[id(value)] = value
            if isinstance(value, nn.Module):
                self._containers.update({id(hooks): hooks for hooks in torch_compat.get_forward_hooks(value)})
            for item in list(_view(value)):
                self._add(item)


def _is_idle(value: dict[object, object]) -> bool:
    """Most of a module's attributes are empty dicts of hooks that no call runs."""
    return isinstance(value, OrderedDict) and not value


def _read_modes(device_type: str) -> tuple[object, ...]:
    """Return the global settings that fast paths read when they are built."""
    return (
        *(exploration_type(), recurrent_mode(), skip_existing(), composite_lp_aggregate(), torch.get_default_dtype()),
        *(torch.is_grad_enabled(), torch.is_autocast_enabled(device_type), torch_compat.has_global_hooks()),
    )


class _Slots:
    """A live view of the fields of a dataclass with slots."""

    def __init__(self, container: Any) -> None:
        self._container = container

    def __iter__(self) -> Iterator[object]:
        return (getattr(self._container, field.name) for field in dataclasses.fields(self._container))


def _view(container: Any) -> Iterable[object]:
    """Return an iterable that gives what ``container`` holds at the time of each iteration."""
    if isinstance(container, (list, deque, set)):
        return container
    if isinstance(container, dict):
        return dict.values(container)
    return vars(container).values() if hasattr(container, "__dict__") else _Slots(container)
