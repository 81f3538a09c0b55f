"""``Replica``: stand-ins for the objects that hold device tensors, so that a loan leaves the learner's alone."""

from __future__ import annotations

import copy
import itertools
import threading
import types
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import gymnasium
import torch
from torchrl.envs import EnvBase, Transform

from torchrl_devicekit.collect.host.loan import device_leaves
from torchrl_devicekit.collect.workers import graph
from torchrl_devicekit.compat import torch_compat, torchrl_compat
from torchrl_devicekit.libs.gymnasium import GymnasiumEnv

_POOLS = ("concurrent.futures.thread", "multiprocessing.pool")
# A simulator may be made of very many objects; a network that it uses is among the first that it refers to.
_MOST_NODES = 300


def others_may_look(builder: threading.Thread) -> bool:
    """Whether this is not the ``builder``'s thread, or another thread may run the user's code."""
    current = threading.current_thread()
    others = [thread for thread in threading.enumerate() if thread is not current]
    return current is not builder or any(
        thread is threading.main_thread() or _may_run_user_code(thread) for thread in others
    )


def host_side_shares(base: EnvBase, transforms: Sequence[Transform], roots: Sequence[Any], skipped: set[int]) -> bool:
    """Whether the user's simulator or host-side transforms reach a device tensor that ``roots`` reach too."""
    parts, simulator = [base, *transforms], base.gym_env if isinstance(base, GymnasiumEnv) else None
    simulator = simulator[0] if isinstance(simulator, list) else simulator
    while isinstance(simulator, gymnasium.Env):
        parts.append(simulator)
        simulator = vars(simulator).get("env")
    own = [graph.slots(part) for part in parts if not graph.is_installed(type(part).__module__)]
    functions = [
        value for part in parts for value in (*graph.methods(part), *vars(part).values()) if _is_function(value)
    ]
    reached = _device_ids(itertools.islice(graph.walk([*own, *functions]), _MOST_NODES))
    return bool(reached) and not reached.isdisjoint(_device_ids(graph.walk(roots, skipped)))


def _device_ids(nodes: Iterable[tuple[Any, graph.Slots]]) -> set[int]:
    return {id(leaf) for _, content in nodes for slot in content.items() for leaf in device_leaves(*slot)}


def _may_run_user_code(thread: threading.Thread) -> bool:
    names = [getattr(part, "__module__", None) for part in graph.leaves(torch_compat.thread_target(thread))]
    own = any(name in _POOLS or (name is not None and not graph.is_installed(name)) for name in names)
    return own or isinstance(thread, threading.Timer)


class Replica:
    """Only what leads to a device tensor has a stand-in, made once. Generators, counters and logs stay shared."""

    def __init__(self) -> None:
        self._stand_ins: dict[int, tuple[Any, Any]] = {}

    @contextmanager
    def of(self, roots: Sequence[Any], skipped: set[int]) -> Iterator[Callable[[Any], Any]]:
        """Give a function from an object to its stand-in, up to date. What these change reaches the originals."""
        nodes = _leading_to_devices(roots, skipped)
        known = self._stand_ins
        self._stand_ins = {
            key: known.get(key) or (node, _blank(node)) for key, (node, _) in nodes.items() if not _is_function(node)
        }
        stand_in = _translator(self._stand_ins)
        for key, (node, _) in nodes.items():
            if _is_function(node):  # Its cells cannot be replaced later.
                closure = node.__closure__ and tuple(map(stand_in, node.__closure__))
                function = types.FunctionType(node.__code__, dict(node.__globals__), node.__name__, None, closure)
                function.__kwdefaults__ = node.__kwdefaults__
                self._stand_ins[key] = node, function
        for key, (node, content) in nodes.items():
            _fill(self._stand_ins[key][1], node, {name: stand_in(value) for name, value in content.items()})
        before = [(node, other, graph.slots(other)) for node, other in self._stand_ins.values()]
        try:
            yield stand_in
        finally:
            original = _translator({id(other): (other, node) for node, other in self._stand_ins.values()})
            for node, other, content in before:
                after = graph.slots(other)
                if after.keys() != content.keys() or any(value is not content[key] for key, value in after.items()):
                    graph.refill(node, *({key: original(v) for key, v in part.items()} for part in (content, after)))


def _leading_to_devices(roots: Sequence[Any], skipped: set[int]) -> dict[int, tuple[Any, graph.Slots]]:
    """The roots that are nodes, and all nodes from which a root or a device can be reached."""
    nodes = {id(node): (node, content) for node, content in graph.walk(roots, skipped)}
    holders, pending = defaultdict(list), [id(root) for root in roots if id(root) in nodes]
    for key, (_, content) in nodes.items():
        for name, value in content.items():
            if device_leaves(name, value):
                pending.append(key)
            for leaf in graph.leaves(value):
                if id(leaf) in nodes:
                    holders[id(leaf)].append(key)
    found = {}
    while pending:
        if (key := pending.pop()) not in found:
            found[key] = nodes[key]
            pending.extend(holders[key])
    return found


def _translator(pairs: dict[int, tuple[Any, Any]]) -> Callable[[Any], Any]:
    def translate(leaf: Any) -> Any:
        if type(leaf) is weakref.ref and id(leaf()) in pairs:  # How a transform knows its env.
            return weakref.ref(pairs[id(leaf())][1])
        return pairs[id(leaf)][1] if id(leaf) in pairs else leaf

    return lambda value: graph.mapped(value, translate)


def _is_function(node: Any) -> bool:
    return type(node) is types.FunctionType


def _blank(node: Any) -> Any:
    if isinstance(node, (dict, *graph.SEQUENCES, torch.jit.RecursiveScriptModule)):
        return copy.copy(node)
    if type(node) is types.CellType:
        return types.CellType()
    return types.SimpleNamespace() if type(node) is types.SimpleNamespace else object.__new__(type(node))


def _fill(stand_in: Any, node: Any, content: graph.Slots) -> None:
    if isinstance(node, graph.SEQUENCES):
        stand_in.clear()
        stand_in.extend(content.values())
        return
    if isinstance(node, dict):
        stand_in.clear()
    elif names := graph.caches(node):
        vars(stand_in).update({name: vars(node)[name] for name in names if name in vars(node)})
        torchrl_compat.exchange_caches(stand_in, names, {})
    for key, value in content.items():
        if key != "__closure__":
            graph.put(stand_in, key, value)
