"""The kernels of a CUDA graph, as they are captured and replayed.

Real capture computes nothing. Here each kernel runs, since that gives its outputs' shapes, and ``undo`` takes back all
that was written. No program can tell, because reading a value during a capture is refused.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

from torchrl_devicekit.testing.device.faults import Faults

__tracebackhide__ = True

_FIX = "Move this line out of the capture, and pass values in and out through tensors that stay on the device."


class Capture:
    """The kernels that one thread has queued since ``capture_begin``, on host views of the device's memory."""

    def __init__(self, faults: Faults) -> None:
        self.is_invalidated = False
        self._faults = faults
        self._kernels: list[tuple[Callable[[], Any], list[Any]]] = []
        # By address: the bytes of a storage, and what they are to hold when the capture ends.
        self._originals: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def add(self, kernel: partial[Any], written: Iterable[torch.Tensor], generator: Any = None) -> Any:
        """Keep ``kernel`` and return its result. It changes ``written``, and draws from ``generator``."""
        for tensor in written:
            self._remember(tensor, None)
        drawn_from = None if generator is None else generator.get_state()
        try:
            result = kernel()
        except (RuntimeError, IndexError) as error:
            # Until the first replay an input may hold garbage, such as a bad index. Only a wrong shape is an error now.
            result = _allocate_outputs(kernel, error)
        if generator is not None:
            generator.set_state(drawn_from)
        outputs = tree_leaves(result)
        for output in filter(torch.is_tensor, outputs):
            self._remember(output, 0xFF if output.is_floating_point() else 0)  # The first makes NaN.
        self._kernels.append((kernel, outputs))
        return result

    def _remember(self, tensor: torch.Tensor, garbage: int | None) -> None:
        """Have ``undo`` restore a tensor's storage, or fill it with the byte ``garbage``. The first call counts."""
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in self._originals:
            memory = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
            self._originals[storage.data_ptr()] = memory, memory.clone() if garbage is None else torch.tensor(garbage)

    def undo(self) -> None:
        """Put back what the kernels changed, and leave garbage in what they made."""
        while self._originals:
            _, (memory, original) = self._originals.popitem()
            memory.copy_(original)

    def replay(self) -> None:
        """Run the kernels again, each into the outputs that it had when it was captured."""
        for kernel, outputs in self._kernels:
            for output, new in zip(outputs, tree_leaves(kernel()), strict=True):
                if new is not output:
                    output.copy_(new)

    def refuse_wait(self) -> None:
        """Refuse to wait for the device. As in CUDA, the capture cannot succeed after that."""
        self.is_invalidated = True
        error = torch.AcceleratorError("CUDA error: operation not permitted when stream is capturing")
        self._faults.refuse("unsupported-operation", error, _FIX, repairable=False)

    def refuse_pageable_copy(self) -> None:
        error = RuntimeError(
            "Cannot copy between CPU and CUDA tensors during CUDA graph capture unless the CPU tensor is pinned. "
            "Please use tensor.pin_memory() or allocate the tensor with pin_memory=True."
        )
        self._faults.refuse("unsupported-operation", error, _FIX, repairable=False)


def _allocate_outputs(kernel: partial[Any], error: Exception) -> Any:
    """Return the outputs of ``kernel`` without their values. If its inputs' shapes give none, raise ``error``."""
    given = kernel.args, kernel.keywords
    args, kwargs = tree_map(lambda value: value.to("meta") if torch.is_tensor(value) else value, given)
    try:
        result = kernel.func(*args, **kwargs)
    except (RuntimeError, IndexError):
        raise error from None
    # An input that is written in place is returned as itself, and so is an absent output.
    kept = dict(zip(map(id, tree_leaves((args, kwargs, None))), tree_leaves((given, None)), strict=True))
    return tree_map(lambda out: kept[id(out)] if id(out) in kept else torch.empty_like(out, device="cpu"), result)
