"""The objects that a policy or a transform is made of, as a graph whose edges can be read and replaced.

``module.parameters()`` would miss most of what names a device: specs, a distribution's bounds, a tensor in a list.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import sys
import sysconfig
import types
from collections import deque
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

#: The contents of a node: a mapping's entries, a list's items or an object's attributes.
Slots = dict[Any, Any]

#: What an env or a transform derives from the rest, and can derive again.
DERIVED = (*torchrl_compat.ENV_CACHES, "_derived", "_sampler", "_stepper")
SEQUENCES = (list, deque)

_PACKAGE = __name__.split(".")[0]
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("purelib", "platlib", "stdlib", "platstdlib")})
_ATOMS = frozenset({type(None), bool, int, float, bytes, set, frozenset, torch.Size, torch.dtype})
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace)
_COMPOSITES = (tuple, types.MethodType, functools.partial)


@functools.cache
def is_installed(module_name: str | None) -> bool:
    """Whether a module belongs to Python or to a library, as opposed to the user's program."""
    file = getattr(sys.modules.get(module_name or ""), "__file__", None)
    if file is None:
        return module_name in sys.builtin_module_names
    return file.startswith(_INSTALLED) or str(module_name).split(".")[0] == _PACKAGE


def walk(roots: Iterable[Any], skipped: Container[int] = ()) -> Iterator[tuple[Any, Slots]]:
    """Each node that ``roots`` reach without passing an object whose id is ``skipped``, with its slots.

    It leaves out other envs, collectors and replay buffers, and the objects of libraries that gave no module.
    """
    roots = list(roots)
    envs = {id(root) for root in roots if isinstance(root, EnvBase)}
    libraries, pending = {"torch", "tensordict", "torchrl"}, deque(leaf for root in roots for leaf in leaves(root))
    seen: dict[int, Any] = {}
    while pending:
        node = pending.popleft()
        if id(node) in seen or id(node) in skipped or not (id(node) in envs or is_node(node, libraries)):
            continue
        if isinstance(node, nn.Module):
            libraries.add(type(node).__module__.split(".")[0])
        seen[id(node)], content = node, slots(node)
        yield node, content
        for value in content.values():
            if type(value) not in _ATOMS:
                pending.extend(leaves(value)) if isinstance(value, _COMPOSITES) else pending.append(value)


def is_node(value: Any, libraries: Container[str] = ("torch", "tensordict", "torchrl")) -> bool:
    """Whether ``value`` has :func:`slots` that are part of the graph."""
    if isinstance(value, (dict, list, deque, types.CellType, *_NAMESPACES)):
        return True
    if isinstance(value, (type, torch.Tensor, types.ModuleType, EnvBase, gymnasium.Env, BaseCollector, ReplayBuffer)):
        return False
    if isinstance(value, nn.Module):
        return True
    name = value.__module__ if type(value) is types.FunctionType else type(value).__module__
    library = str(name).split(".")[0]
    if type(value) is types.FunctionType:
        return not is_installed(name) or (library in libraries and bool(value.__closure__) and library != _PACKAGE)
    return hasattr(value, "__dict__") and library != _PACKAGE and (library in libraries or not is_installed(name))


def slots(node: Any) -> Slots:
    """A copy of the contents of a node, without its caches."""
    if isinstance(node, dict):
        return dict(dict.items(node))
    if isinstance(node, SEQUENCES):
        return dict(enumerate(list(node)))
    if type(node) is types.CellType:
        with contextlib.suppress(ValueError):  # Not assigned yet.
            return {"cell_contents": node.cell_contents}
        return {}
    if type(node) is types.FunctionType:
        names = () if is_installed(node.__module__) else _global_names(node.__code__)
        used = {name: node.__globals__[name] for name in names if name in node.__globals__}
        return {**used, "__defaults__": node.__defaults__, "__closure__": node.__closure__}
    if isinstance(node, torch.jit.RecursiveScriptModule):
        return dict([*node.named_parameters(recurse=False), *node.named_buffers(recurse=False), *node.named_children()])
    content = dict(vars(node))
    for name in caches(node):
        content.pop(name, None)
    return content


def caches(node: Any) -> tuple[str, ...]:
    """The attributes of ``node`` that hold only what it can work out again."""
    if isinstance(node, (EnvBase, Transform)):
        return DERIVED
    return torchrl_compat.DATA_CACHES if isinstance(node, (TensorDictBase, TensorSpec)) else ()


def put(node: Any, key: Any, value: Any) -> None:
    """Fill a slot, past any lock or check of the node's class."""
    if isinstance(node, (dict, *SEQUENCES)):
        node[key] = value
    elif type(node) is types.FunctionType and key != "__defaults__":
        node.__globals__[key] = value
    elif isinstance(node, (types.CellType, types.FunctionType, torch.jit.RecursiveScriptModule)):
        setattr(node, key, value)
    else:
        vars(node)[key] = value


def remove(node: Any, key: Any) -> None:
    """Delete an entry or an attribute."""
    (node if isinstance(node, dict) else getattr(node, "__dict__", {})).pop(key, None)


def refill(node: Any, now: Slots, wanted: Slots) -> None:
    """Change those slots of a node in which ``wanted`` differs from ``now``."""
    changed = [key for key, value in wanted.items() if key not in now or now[key] is not value]
    if isinstance(node, SEQUENCES):
        if changed or len(wanted) != len(now):
            node.clear()
            node.extend(wanted.values())
        return
    for key in changed:
        put(node, key, wanted[key])
    for key in now.keys() - wanted.keys():
        remove(node, key)


def members(value: Any) -> tuple[Any, ...] | None:
    """What a tuple, a bound method or a partial is made of. They cannot change, so they count as values."""
    if isinstance(value, tuple):
        return value if type(value) is tuple or hasattr(value, "_fields") else None
    if type(value) is types.MethodType:
        return value.__func__, value.__self__
    return (value.func, *value.args, *value.keywords.values()) if type(value) is functools.partial else None


def rebuilt(value: Any, parts: Iterable[Any]) -> Any:
    """``value`` with other :func:`members`, or itself if they are the same."""
    parts = tuple(parts)
    if all(part is member for part, member in zip(parts, members(value) or (), strict=True)):
        return value
    if isinstance(value, tuple):
        return tuple.__new__(type(value), parts)
    if type(value) is types.MethodType:
        return types.MethodType(*parts)
    split = 1 + len(value.args)
    return functools.partial(parts[0], *parts[1:split], **dict(zip(value.keywords, parts[split:], strict=True)))


def leaves(value: Any) -> Iterator[Any]:
    """``value``, or all that it is made of."""
    parts = members(value)
    if parts is None:
        yield value
    for part in parts or ():
        yield from leaves(part)


def mapped(value: Any, replace: Callable[[Any], Any]) -> Any:
    """``value`` with each of its :func:`leaves` replaced."""
    parts = members(value)
    return replace(value) if parts is None else rebuilt(value, [mapped(part, replace) for part in parts])


def methods(value: Any) -> list[types.FunctionType]:
    """The user's own functions in the classes of ``value``."""
    own = [kind for kind in type(value).__mro__ if not is_installed(kind.__module__)]
    return [member for kind in own for member in vars(kind).values() if type(member) is types.FunctionType]


def _global_names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if type(constant) is types.CodeType:
            yield from _global_names(constant)
