"""Looks through a loss once, and then tells cheaply whether anything in it has changed."""

from __future__ import annotations

import gc
import operator
import sys
from collections import deque
from collections.abc import Iterable
from itertools import chain
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictParams
from torch import Tensor, nn
from torch.nn.utils import parametrize

from torchrl_devicekit.compat import torch_compat, tracing
from torchrl_devicekit.compat.tensordict_compat import get_entries
from torchrl_devicekit.core.libraries import KNOWN_LIBRARIES

_read_flags = operator.attrgetter("requires_grad", "shape", *tracing.TENSOR_HOOKS)
_IDLE_HOOKS = torch_compat.HOOK_DICTS - set(tracing.CALL_HOOKS)
#: What these do at a call is not all operators: they talk to other processes, or draw on the host.
_UNSEEN = ("torch.nn.parallel", "torch.distributed", "torch._C.Generator", "random.", "numpy.random")


class LossWatch:
    """Watches all that ``roots`` hold: attributes, hooks, containers, and the memory and flags of tensors."""

    def __init__(self, roots: list[object], allows_own_code: bool) -> None:
        #: Why the loss is not to be recorded, if there is such a reason.
        self.refusal: str | None = None
        self.seen: dict[int, object] = {}
        self._allows_own_code = allows_own_code
        self._containers: list[object] = []
        self._tensordicts: list[object] = []
        self._tensors: list[Tensor] = []
        self._arrays: list[np.ndarray[Any, Any]] = []
        pending = deque([*roots, *tracing.list_global_hooks()])
        while pending:
            if id(value := pending.popleft()) not in self.seen:
                self.seen[id(value)] = value
                pending.extend(self._visit(value))
        # What a dict refers to leaves out its keys, and an item that moves to the next list leaves the order as it was.
        kinds = (dict, list, set, deque)
        self._collections: list[Any] = [value for value in self.seen.values() if type(value) in kinds and value]
        self._memory = [tensor.detach() for tensor in self._tensors]  # So that no new memory gets an old address.
        self._objects, self._marks = self._read(roots)

    def has_changed(self, roots: list[object]) -> bool:
        """Return whether the roots are others, or anything in them has changed but the values in tensors."""
        objects, marks = self._read(roots)
        return marks != self._marks or not all(map(operator.is_, objects, self._objects))

    def _read(self, roots: list[object]) -> tuple[list[object], list[object]]:
        """Return the objects that must stay the same, and the marks that must stay equal."""
        objects = [*roots, *gc.get_referents(*self._containers), *chain.from_iterable(self._collections)]
        objects += _list_leaves(self._tensordicts)
        sizes = len(objects), *map(len, self._collections)
        memory = *map(Tensor.data_ptr, self._tensors), *map(Tensor.stride, self._tensors)
        return objects, [sizes, memory, *map(_read_flags, self._tensors), *map(np.ndarray.tobytes, self._arrays)]

    def _visit(self, value: Any) -> Iterable[object]:
        """Watch one object, and return those that it holds."""
        if isinstance(value, (str, int, float, type(None), ModuleType, np.generic)):
            return ()
        if isinstance(value, Tensor):
            is_dense = value.layout is torch.strided and not value.is_nested
            if nn.parameter.is_lazy(value) or torch_compat.is_vmapped(value) or value.is_meta or not is_dense:
                return ()
            self._tensors.append(value)
            return [type(value), *(getattr(value, name) for name in tracing.TENSOR_HOOKS)]
        if isinstance(value, np.ndarray):
            self._arrays.append(value)
            return ()
        if type(value) in (TensorDict, TensorDictParams):
            self._tensordicts.append(value)
            return _list_leaves([value])
        if isinstance(value, (type, FunctionType, MethodType, BuiltinFunctionType)):
            return self._visit_code(value)
        if f"{type(value).__module__}.{type(value).__name__}".startswith(_UNSEEN):
            self.refusal = f"the loss holds a {type(value).__name__}"
        elif not isinstance(value, nn.Module):
            self._containers.append(value)
            return [type(value), getattr(value, "__dict__", None), *gc.get_referents(value)]
        elif torch_compat.is_scripted_or_compiled(value):
            self.refusal = "the loss holds a compiled module"
        else:
            self._containers.append(vars(value))
            attributes = (item for name, item in vars(value).items() if name not in _IDLE_HOOKS)
            return [parametrize.type_before_parametrizations(value), *attributes]
        return ()

    def _visit_code(self, code: Any) -> Iterable[object]:
        """A library's function may wrap the user's, as ``vmap`` does. Of the user's closures, only modules count."""
        cells = [cell.cell_contents for cell in getattr(code, "__closure__", None) or () if cell != CellType()]
        home = getattr(code, "__globals__", {}).get("__name__") or getattr(code, "__module__", None) or "builtins"
        is_own = home.partition(".")[0] not in (*KNOWN_LIBRARIES, *sys.stdlib_module_names)
        if is_own and not self._allows_own_code and not self.refusal:
            self.refusal = f"{code.__qualname__} is your own code: see whether record=True suits it"
        return [getattr(code, "__self__", None), *(cell for cell in cells if not is_own or isinstance(cell, nn.Module))]


def _list_leaves(tensordicts: list[Any]) -> list[object]:
    """Return the keys and leaves. The nodes do not count, since ``to_module`` replaces some with equal copies."""
    pending = [*tensordicts]
    leaves: list[object] = []
    for value in pending:
        if type(value) is TensorDict:
            leaves += get_entries(value)
            pending += get_entries(value).values()
        elif type(value) is TensorDictParams:
            pending.append(getattr(value, tracing.PARAMETER_TENSORDICT))
        else:
            leaves.append(value)
    return leaves
