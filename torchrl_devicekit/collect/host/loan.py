"""``Loan``: the user's own objects, with host copies in the places of their device tensors for a while.

Entries are replaced and tensors left alone: setting ``.data`` would drop a parameter's gradient hooks.
"""

from __future__ import annotations

import signal
import threading
import weakref
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from torchrl_devicekit.collect.host.views import memory_of, share_alike
from torchrl_devicekit.collect.workers import graph
from torchrl_devicekit.compat import torch_compat, torchrl_compat
from torchrl_devicekit.core.devices import names_device, supported_dtypes
from torchrl_devicekit.core.transfer import download, move

_LEAVES = (torch.Tensor, torch.device, str, weakref.ref)


def is_on_device(value: Any) -> bool:
    """Whether ``value`` is a tensor on an accelerator, or names one."""
    if isinstance(value, torch.Tensor):
        return not (value.is_cpu or value.is_meta or nn.parameter.is_lazy(value) or torch_compat.is_vmapped(value))
    if type(value) is weakref.ref:  # A recurrent layer knows its weights by these.
        return isinstance(value(), torch.Tensor) and is_on_device(value())
    return type(value) is torch.device and value.type not in ("cpu", "meta")


def is_on_host(value: Any) -> bool:
    """Whether ``value`` is an ordinary tensor on the host, or that device."""
    if isinstance(value, torch.Tensor):
        return value.is_cpu and not nn.parameter.is_lazy(value) and not torch_compat.is_vmapped(value)
    return type(value) is torch.device and value.type == "cpu"


def device_leaves(key: Any, value: Any) -> list[Any]:
    """What must be replaced in a slot. A string counts as a device's name unless it may be a data key."""
    if type(value) is str:
        return [value] if type(key) is str and "key" not in key and names_device(value) else []
    if isinstance(value, _LEAVES):
        return [value] if is_on_device(value) else []
    return [] if graph.members(value) is None else list(filter(is_on_device, graph.leaves(value)))


class Loan:
    """The copies last from one loan to the next. ``lock`` is held while ``device`` is used."""

    def __init__(self, device: torch.device, lock: Any) -> None:
        self._device, self._lock = device, lock
        #: By the id of an original: it, and what stands in for it.
        self._stand_ins: dict[int, tuple[Any, Any]] = {}
        #: What envs and transforms derived on the side where they are not, by node and name.
        self._derived: dict[int, tuple[Any, dict[str, Any]]] = {}
        self._roots: Sequence[Any] = ()
        self._skipped: set[int] = set()
        self._lent = False
        #: The ids of the originals whose gradients the part itself makes, and which therefore travel too.
        self._trained: set[int] = set()
        # The rest is of the present loan: its nodes; by the id of a stand-in, it and its original; and the values lent.
        self._nodes: list[Any] = []
        self._originals: dict[int, tuple[Any, Any]] = {}
        self._before: dict[int, torch.Tensor] = {}
        #: What was on the host already. Where a slot's tensors were before tells where new ones belong.
        self._on_host: dict[int, Any] = {}
        self._host_slots: set[tuple[int, Any]] = set()
        self._device_slots: set[tuple[int, Any]] = set()

    @contextmanager
    def of(self, roots: Sequence[Any], skipped: set[int]) -> Iterator[None]:
        """Lend to all that ``roots`` reach. At the end they have their originals, with what they wrote meanwhile."""
        self._roots, self._skipped = roots, skipped
        try:
            self._lend()
            yield
        finally:
            self._give_back()

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Have everything on the device for a moment."""
        with self._lock:
            self._give_back()
            yield
            self._lend()

    def leave_on_host(self, tensors: Container[int]) -> None:
        """Let the slots that now hold tensors with these ids keep theirs on the host."""
        for node, content in graph.walk(self._roots, self._skipped):
            held = [key for key, value in content.items() if any(id(leaf) in tensors for leaf in graph.leaves(value))]
            self._host_slots.update(_slot(node, key) for key in held)

    def _lend(self) -> None:
        nodes = list(graph.walk(self._roots, self._skipped))
        self._nodes = [node for node, _ in nodes]
        self._on_host, self._host_slots, self._device_slots = {}, set(), set()
        found, originals = [], {}
        for node, content in nodes:
            for key, value in content.items():
                if isinstance(value, _LEAVES) or graph.members(value):
                    if leaves := device_leaves(key, value):
                        found.append((node, key, value))
                        originals.update({id(leaf): leaf for leaf in leaves})
                        self._device_slots.add(_slot(node, key))
                    if own := {id(leaf): leaf for leaf in graph.leaves(value) if is_on_host(leaf)}:
                        self._on_host.update(own)
                        self._host_slots.add(_slot(node, key))
        with self._lock, torch.inference_mode(False), torch.no_grad():
            self._copy(originals)
        self._originals = {id(stand_in): (stand_in, original) for original, stand_in in self._stand_ins.values()}
        with _uninterrupted():
            self._lent = True
            for node, key, value in found:
                stand_in = graph.mapped(value, lambda leaf: self._stand_ins.get(id(leaf), (leaf, leaf))[1])
                self._originals[id(stand_in)] = stand_in, value
                graph.put(node, key, stand_in)
            self._change_sides(self._stand_ins)

    def _copy(self, originals: dict[int, Any]) -> None:
        tensors = [leaf() if type(leaf) is weakref.ref else leaf for leaf in originals.values()]
        originals = {**{id(leaf): leaf for leaf in tensors}, **originals}
        self._before = download({key: t.detach() for key, t in originals.items() if isinstance(t, torch.Tensor)})
        known, self._stand_ins = self._stand_ins, {}
        for key, original in originals.items():
            stand_in = known[key][1] if key in known else None
            if key in self._before:
                value = self._before[key].clone()
                if stand_in is None or stand_in.dtype != value.dtype:
                    stand_in = nn.Parameter(value, False) if isinstance(original, nn.Parameter) else value
                else:
                    stand_in.data = value
                stand_in.requires_grad_(original.requires_grad)
            elif type(original) is weakref.ref:
                stand_in = weakref.ref(self._stand_ins[id(original())][1])
            elif stand_in is None:  # A new object, so that its identity leads back to the original.
                stand_in = "".join(["c", "pu"]) if type(original) is str else torch.device("cpu")
            self._stand_ins[key] = original, stand_in
        share_alike(self._stand_ins[key] for key in self._before)
        for original, stand_in in map(self._stand_ins.__getitem__, self._trained & self._before.keys()):
            stand_in.grad = None if original.grad is None else download({0: original.grad})[0]

    def _give_back(self) -> None:
        if not self._lent:
            return
        with _uninterrupted(), self._lock, torch.no_grad():
            self._lent = False
            self._change_sides(self._originals)
            kept = self._restore()
            self._write_back(kept)

    def _restore(self) -> list[tuple[Any, Any, Any]]:
        """Put the originals back. Return the slots that have come by host tensors or devices meanwhile."""
        kept, originals = [], self._originals
        for node, content in graph.walk([*self._roots, *self._nodes], self._skipped):
            for key, value in content.items():
                if id(value) in originals:
                    graph.put(node, key, originals[id(value)][1])
                elif isinstance(value, _LEAVES) or graph.members(value):
                    restored = graph.mapped(value, lambda leaf: originals.get(id(leaf), (leaf, leaf))[1])
                    if restored is not value:
                        graph.put(node, key, restored)
                    if _slot(node, key) not in self._host_slots and any(map(self._is_new, graph.leaves(restored))):
                        kept.append((node, key, restored))
        if kept:
            # What a hook keeps is most often a log, which it has brought to the host on purpose.
            hooks = {id(vars(n)[name]) for n in self._nodes if _has_hooks(n) for name in torch_compat.MODULE_HOOKS}
            own = {id(node) for node, _ in graph.walk(self._roots, self._skipped | hooks)}
            kept = [slot for slot in kept if id(slot[0]) in own or _slot(*slot[:2]) in self._device_slots]
        return kept

    def _write_back(self, kept: list[tuple[Any, Any, Any]]) -> None:
        changed = {key: self._stand_ins[key] for key in self._before}
        changed = {key: pair for key, pair in changed.items() if not _equal(pair[1], self._before[key])}
        new = {id(leaf): leaf for _, _, value in kept for leaf in graph.leaves(value) if self._is_new(leaf)}
        tensors = {key: leaf for key, leaf in new.items() if isinstance(leaf, torch.Tensor)}
        tensors.update({key: stand_in for key, (_, stand_in) in changed.items()})
        moved: dict[int, Any] = move({key: tensor.detach() for key, tensor in tensors.items()}, self._device)
        for key, (original, _) in changed.items():
            with torch.inference_mode(original.is_inference()):
                if original.shape == moved[key].shape:
                    original.data.copy_(moved[key])
                else:
                    original.data = moved[key]
        self._write_gradients()
        if new:
            self._keep_sharing({key: leaf for key, leaf in new.items() if key in tensors}, moved)
        for key, leaf in new.items():
            if isinstance(leaf, nn.Parameter):
                moved[key] = nn.Parameter(moved[key], leaf.requires_grad)
        for node, key, value in kept:
            graph.put(node, key, graph.mapped(value, lambda x: moved.get(id(x), self._device) if id(x) in new else x))
        self._before, self._on_host, self._nodes = {}, {}, []

    def _write_gradients(self) -> None:
        for key in self._before:
            original, stand_in = self._stand_ins[key]
            if original.is_leaf and (stand_in.grad is not None or key in self._trained):
                gradient = None if stand_in.grad is None else stand_in.grad.to(original.device)
                adds = key not in self._trained and original.grad is not None
                original.grad = original.grad + gradient if adds else gradient
                self._trained.add(key)

    def _keep_sharing(self, new: dict[int, torch.Tensor], moved: dict[int, Any]) -> None:
        share_alike((tensor, moved[key]) for key, tensor in new.items())
        lent = [self._stand_ins[key] for key in self._before if self._stand_ins[key][0].is_contiguous()]
        owners = {memory_of(stand_in): (original, stand_in) for original, stand_in in lent}
        for key, view in new.items():
            original, stand_in = owners.get(memory_of(view), (None, None))
            if original is not None and (stand_in.storage_offset(), stand_in.nbytes) == (
                0,
                view.untyped_storage().nbytes(),
            ):
                offset = original.storage_offset() + view.storage_offset()
                moved[key] = original.detach().as_strided(view.shape, view.stride(), offset)

    def _is_new(self, leaf: Any) -> bool:
        fits = not isinstance(leaf, torch.Tensor) or leaf.dtype in supported_dtypes(self._device)
        return is_on_host(leaf) and id(leaf) not in self._on_host and fits

    def _change_sides(self, replacements: dict[int, tuple[Any, Any]]) -> None:
        """Deal with what is no slot: caches, and an optimiser's state, whose keys are tensors."""
        for node in self._nodes:
            if isinstance(node, dict):
                if isinstance(next(iter(node), None), torch.Tensor):
                    entries = {replacements.get(id(key), (key, key))[1]: value for key, value in node.items()}
                    node.clear()
                    node.update(entries)
            elif names := graph.caches(node):
                taken = torchrl_compat.exchange_caches(node, names, self._derived.get(id(node), (node, {}))[1])
                if names is graph.DERIVED:
                    self._derived[id(node)] = node, taken


def _has_hooks(node: Any) -> bool:
    return isinstance(node, nn.Module) and not isinstance(node, torch.jit.RecursiveScriptModule)


def _slot(node: Any, key: Any) -> tuple[int, Any]:
    return id(node), None if isinstance(node, graph.SEQUENCES) or isinstance(key, torch.Tensor) else key


def _equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    """By value, since batch normalisation changes its buffers without advancing their version."""
    return torch.equal(*(tensor.to_dense() if tensor.is_sparse else tensor for tensor in (first, second)))


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Hold Ctrl-C back, so that no object is left half on each side."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    caught: list[Any] = []
    signal.signal(signal.SIGINT, lambda *arguments: caught.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if caught:
            handler(*caught[0])
