"""Looks through a loss once, and then tells cheaply whether anything in it has changed."""

from __future__ import annotations

import functools
import operator
import sys
import types
from collections import deque
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictParams
from torch import nn
from torch.nn.utils import parametrize

from torchrl_devicekit.compat import torch_compat, tracing
from torchrl_devicekit.compat.tensordict_compat import get_entries
from torchrl_devicekit.core.libraries import KNOWN_LIBRARIES
from torchrl_devicekit.engine.watch import Watch

_read_flags = operator.attrgetter("requires_grad", "shape", *tracing.TENSOR_HOOKS)
_IDLE_HOOKS = torch_compat.HOOK_DICTS - set(tracing.CALL_HOOKS)
#: What these do at a call is not all operators: they talk to other processes, or draw on the host.
_UNSEEN = ("torch.nn.parallel", "torch.distributed", "torch._C.Generator", "random.", "numpy.random")


class LossWatch:
    """Watches all that ``roots`` hold: attributes, hooks, containers, and the memory and flags of tensors."""

    def __init__(self, roots: Iterable[object]) -> None:
        #: The first class or function that is no library's, and the first object that no record can stand for.
        self.own_code: str | None = None
        self.refusal: str | None = None
        self._containers: list[object] = []
        self._tensors: list[torch.Tensor] = []
        self._arrays: list[np.ndarray[Any, Any]] = []
        self.seen: dict[int, object] = {}
        pending = deque([*roots, *tracing.list_global_hooks()])
        while pending:
            if id(value := pending.popleft()) not in self.seen:
                self.seen[id(value)] = value
                pending.extend(self._visit(value))
        self._memory = [tensor.detach() for tensor in self._tensors]  # So that no new memory gets an old address.
        self._attributes, self._marks = Watch(self._containers), self._read_marks()

    def has_changed(self) -> bool:
        """Return whether anything but the values in tensors has changed since this watch was made."""
        return self._attributes.has_changed() or self._read_marks() != self._marks

    def _read_marks(self) -> list[object]:
        addresses, arrays = map(torch.Tensor.data_ptr, self._tensors), map(np.ndarray.tobytes, self._arrays)
        return [*addresses, *map(_read_flags, self._tensors), *arrays]

    def _visit(self, value: Any) -> Iterable[object]:
        """Watch one object, and return those that it holds."""
        if isinstance(value, (str, int, float, type(None), types.ModuleType, np.generic)):
            return ()
        if isinstance(value, torch.Tensor):
            is_dense = value.layout is torch.strided and not value.is_nested
            if nn.parameter.is_lazy(value) or torch_compat.is_vmapped(value) or not is_dense:
                return ()
            self._tensors.append(value)
            return [type(value), *(getattr(value, name) for name in tracing.TENSOR_HOOKS)]
        if isinstance(value, np.ndarray):
            self._arrays.append(value)
            return ()
        if isinstance(value, TensorDictParams):  # Its other attributes are caches.
            return [tracing.get_parameter_tensordict(value)]
        if isinstance(value, TensorDict):
            return [get_entries(value)]
        if isinstance(value, (dict, list, set, deque)):
            self._containers.append(value)
            return list(value.values() if isinstance(value, dict) else value)
        if isinstance(value, (tuple, frozenset)):
            return value
        if isinstance(value, functools.partial):
            return [value.func, value.args, value.keywords]
        if isinstance(value, types.MethodType):
            return [value.__func__, value.__self__]
        if callable(value) and not isinstance(value, nn.Module) and hasattr(value, "__qualname__"):
            return self._visit_code(value)
        return self._visit_object(value)

    def _visit_code(self, code: Any) -> Iterable[object]:
        """A library's function may wrap the user's, as ``vmap`` does. Of the user's closures, only modules count."""
        cells = [cell.cell_contents for cell in getattr(code, "__closure__", None) or () if cell != types.CellType()]
        home = getattr(code, "__globals__", {}).get("__name__") or getattr(code, "__module__", None) or "builtins"
        if home.partition(".")[0] in (*KNOWN_LIBRARIES, *sys.stdlib_module_names):
            return [*cells, getattr(code, "__self__", None)]
        self.own_code = self.own_code or code.__qualname__
        return [value for value in cells if isinstance(value, nn.Module)]

    def _visit_object(self, value: Any) -> Iterable[object]:
        is_module = isinstance(value, nn.Module)
        kind = parametrize.type_before_parametrizations(value) if is_module else type(value)
        is_compiled = is_module and torch_compat.is_scripted_or_compiled(value)
        if is_compiled or f"{kind.__module__}.{kind.__name__}".startswith(_UNSEEN):
            self.refusal = f"the loss holds a {'compiled module' if is_compiled else kind.__name__}"
        elif hasattr(value, "__dict__") or hasattr(value, "__dataclass_fields__"):
            self._containers.append(value)
            names = vars(value) if hasattr(value, "__dict__") else value.__dataclass_fields__
            read = vars(value).get if hasattr(value, "__dict__") else functools.partial(getattr, value)
            return [kind, *(read(name) for name in names if name not in _IDLE_HOOKS)]
        return [kind]
