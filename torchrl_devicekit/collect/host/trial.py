"""``Trial``: a part's first call on the host, which can be undone."""

from __future__ import annotations

import copy
import random
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch.overrides import TorchFunctionMode

from torchrl_devicekit.collect.host.loan import is_on_host
from torchrl_devicekit.collect.workers import graph
from torchrl_devicekit.core.flat import Flat


class Trial(TorchFunctionMode):
    """Remembers the state of ``part`` and of its inputs. As a context it notes what is sent to the CPU by name."""

    def __init__(self, part: Any, flats: Sequence[Flat], skipped: set[int]) -> None:
        super().__init__()
        #: By id, the tensors that would be on the host also if the part ran on its device.
        self.on_purpose: dict[int, torch.Tensor] = {}
        self._nodes = list(graph.walk([part], skipped))
        self._inputs = [(flat, {key: _copied(value) for key, value in flat.items()}) for flat in flats]
        leaves = [leaf for _, content in self._nodes for value in content.values() for leaf in graph.leaves(value)]
        shared = torch.default_generator, random, np.random
        self._undoers = [undo for leaf in (*leaves, *shared) if (undo := _undoer(leaf))]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if type(result) is torch.Tensor:
            tensors = [value for value in args if isinstance(value, torch.Tensor)]
            named = func is torch.Tensor.cpu or (func is torch.Tensor.to and any(value is _CPU for value in args))
            if named or (tensors and all(id(tensor) in self.on_purpose for tensor in tensors)):
                result = result.view_as(result) if named else result
                self.on_purpose[id(result)] = result
        return result

    def undo(self) -> None:
        """Make it as if the part had not been called."""
        for node, content in self._nodes:
            graph.refill(node, graph.slots(node), content)
        for undo in self._undoers:
            undo()
        for flat, copies in self._inputs:
            flat.clear()
            flat.update(copies)


# The literal in a program, which Python interns; a loan's stand-in for a device's name is another object.
_CPU = "cpu"


def _copied(value: Any) -> Any:
    return value.clone() if isinstance(value, (torch.Tensor, TensorDictBase)) else copy.copy(value)


def _undoer(leaf: Any) -> Callable[[], Any] | None:
    if isinstance(leaf, torch.Tensor) and is_on_host(leaf) and not leaf.is_sparse:
        before = leaf.detach().clone()
        return lambda: leaf.shape != before.shape or torch.equal(leaf, before) or leaf.data.copy_(before)
    if type(leaf) is np.ndarray and leaf.flags.writeable:
        return partial(np.copyto, leaf, leaf.copy())
    if isinstance(leaf, np.random.Generator):
        return partial(setattr, leaf.bit_generator, "state", leaf.bit_generator.state)
    if isinstance(leaf, (torch.Generator, np.random.RandomState)) or leaf is np.random:
        return partial(leaf.set_state, leaf.get_state())  # type: ignore[arg-type]
    return partial(leaf.setstate, leaf.getstate()) if type(leaf) is random.Random or leaf is random else None
