"""The objects that a policy or a transform is made of, as a graph that a worker can read and edit in its replica.

A *node* is an object that can be changed in place, such as a module, a dict or a closure's cell. Its *slots* are its
attributes, entries or items. A tuple, a bound method or a partial cannot be changed, and is rebuilt from its *parts*.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import sys
import sysconfig
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any

import gymnasium
import torch
from tensordict import TensorDictBase
from torch import nn
from torchrl.collectors import BaseCollector
from torchrl.data import ReplayBuffer, TensorSpec
from torchrl.envs import EnvBase, Transform

from torchrl_devicekit.compat import torchrl_compat
from torchrl_devicekit.core.libraries import get_library
from torchrl_devicekit.transforms.chain import CACHE_ATTRIBUTES

SEQUENCES = (list, deque)
TORCH_LIBRARIES = frozenset({"torch", "tensordict", "torchrl"})

_PACKAGE = __name__.split(".")[0]
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("purelib", "platlib", "stdlib", "platstdlib")})
_ALWAYS_NODES = (dict, *SEQUENCES, types.CellType, types.SimpleNamespace, argparse.Namespace)
_NEVER_NODES = (type, torch.Tensor, types.ModuleType, EnvBase, gymnasium.Env, BaseCollector, ReplayBuffer)
_TRANSFORM_CACHES = (*torchrl_compat.ENV_CACHES, *CACHE_ATTRIBUTES)


def walk(roots: Iterable[object], skipped: Container[int]) -> Iterator[tuple[Any, dict[Any, Any]]]:
    """Each node, with its slots, that ``roots`` reach without passing an object whose id is in ``skipped``."""
    libraries, pending = set(TORCH_LIBRARIES), deque(roots)
    seen: dict[int, object] = {}
    while pending:
        node = pending.popleft()
        pending.extend(get_parts(node) or ())
        if id(node) in seen or id(node) in skipped or not is_node(node, libraries):
            continue
        if isinstance(node, nn.Module):
            libraries.add(get_library(type(node)))
        seen[id(node)], slots = node, read_slots(node)
        yield node, slots
        pending.extend(slots.values())


def is_node(value: object, libraries: Container[str] = TORCH_LIBRARIES) -> bool:
    """Whether ``value`` is a container, a module, or an object or a function of the user's or of ``libraries``."""
    if isinstance(value, _NEVER_NODES):
        return False
    if isinstance(value, (*_ALWAYS_NODES, nn.Module)):
        return True
    if type(value) is types.FunctionType:
        return not _is_installed(value.__module__) or (bool(value.__closure__) and get_library(value) in libraries)
    library = get_library(type(value))
    is_known = library in libraries or not _is_installed(type(value).__module__)
    return hasattr(value, "__dict__") and is_known and library != _PACKAGE


def read_slots(node: Any) -> dict[Any, Any]:
    """A copy of the contents of a node, in their order and without caches. A function's include its globals."""
    if isinstance(node, dict):
        return dict(OrderedDict.items(node) if isinstance(node, OrderedDict) else dict.items(node))
    if isinstance(node, SEQUENCES):
        return dict(enumerate(node))
    if type(node) is types.CellType:
        with contextlib.suppress(ValueError):  # Not assigned yet.
            return {"cell_contents": node.cell_contents}
        return {}
    if type(node) is types.FunctionType:
        names = () if _is_installed(node.__module__) else _list_global_names(node.__code__)
        used = {name: node.__globals__[name] for name in names if name in node.__globals__}
        return {**used, "__defaults__": node.__defaults__, "__closure__": node.__closure__}
    if isinstance(node, torch.jit.RecursiveScriptModule):
        return dict([*node.named_parameters(recurse=False), *node.named_buffers(recurse=False), *node.named_children()])
    caches: tuple[str, ...] = _TRANSFORM_CACHES if isinstance(node, Transform) else ()
    if isinstance(node, (TensorDictBase, TensorSpec)):
        caches = torchrl_compat.DATA_CACHES
    return {name: value for name, value in vars(node).items() if name not in caches}


def write_slot(node: Any, key: Any, value: object) -> None:
    """Fill a slot, past any lock or check of the node's class."""
    if isinstance(node, (dict, *SEQUENCES)):
        node[key] = value
    elif type(node) is types.FunctionType and key != "__defaults__":
        node.__globals__[key] = value
    elif isinstance(node, (types.CellType, types.FunctionType, torch.jit.RecursiveScriptModule)):
        setattr(node, key, value)
    else:
        vars(node)[key] = value


def remove_slot(node: object, key: object) -> None:
    """Delete an entry or an attribute."""
    (node if isinstance(node, dict) else getattr(node, "__dict__", {})).pop(key, None)


def get_parts(value: object) -> tuple[Any, ...] | None:
    """What a tuple, a bound method or a partial is made of, and ``None`` for anything else."""
    if isinstance(value, tuple):
        return value if type(value) is tuple or hasattr(value, "_fields") else None
    if type(value) is types.MethodType:
        return value.__func__, value.__self__
    return (value.func, *value.args, *value.keywords.values()) if type(value) is functools.partial else None


def replace_parts(value: Any, parts: Iterable[Any]) -> Any:
    """``value`` rebuilt from other parts, or itself if they are the same."""
    parts = tuple(parts)
    if all(new is old for new, old in zip(parts, get_parts(value) or (), strict=True)):
        return value
    if isinstance(value, tuple):
        return tuple.__new__(type(value), parts)
    if type(value) is types.MethodType:
        return types.MethodType(*parts)
    split = 1 + len(value.args)
    return functools.partial(parts[0], *parts[1:split], **dict(zip(value.keywords, parts[split:], strict=True)))


def map_parts(value: object, replace: Callable[[object], object]) -> object:
    """``replace(value)``, or, if ``value`` has parts, ``value`` with this done to each."""
    parts = get_parts(value)
    return replace(value) if parts is None else replace_parts(value, [map_parts(part, replace) for part in parts])


@functools.cache
def _is_installed(module_name: str | None) -> bool:
    """Whether a module belongs to Python or to a library, as opposed to the user's program."""
    file = getattr(sys.modules.get(module_name or ""), "__file__", None)
    if file is None:
        return module_name in sys.builtin_module_names
    return file.startswith(_INSTALLED) or str(module_name).split(".")[0] == _PACKAGE


def _list_global_names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if type(constant) is types.CodeType:
            yield from _list_global_names(constant)
