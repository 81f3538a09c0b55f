"""``torch.cuda.CUDAGraph`` and ``torch.cuda.graph``, with the refusals of ``ATen/cuda/CUDAGraph.cpp``."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

import torch

from torchrl_devicekit.testing.device import state, streams
from torchrl_devicekit.testing.device.capture import Capture

__tracebackhide__ = True


class CUDAGraph:
    """Replaces ``torch.cuda.CUDAGraph``. A capture takes in all that its thread queues, on any stream."""

    def __init__(self, keep_graph: bool = False) -> None:
        assert state.current is not None
        self._sim = state.current
        self._captured: Capture | None = None

    def capture_begin(self, pool: object = None, capture_error_mode: str = "global", **debugging: bool) -> None:
        if self._captured is not None:
            raise RuntimeError(
                "This CUDAGraph instance already owns a captured graph. To capture a new graph, create a new instance."
            )
        if self._sim.capture is not None:
            self._sim.capture.refuse_wait()
        self._sim.captures[threading.get_ident()] = Capture(self._sim.faults)

    def capture_end(self) -> None:
        if (capture := self._sim.captures.pop(threading.get_ident(), None)) is None:
            raise RuntimeError("Capture must end on the same stream it began on.")
        with _on_raw_memory():
            capture.undo()
        if capture.is_invalidated:
            raise torch.AcceleratorError("CUDA error: operation failed due to a previous error during capture")
        self._captured = capture

    def replay(self) -> None:
        capture = self._require_captured("replay")
        if self._sim.capture is not None:
            raise RuntimeError("Cannot prepare for replay during capturing stage.")
        with _on_raw_memory():
            capture.replay()
        self._sim.record(operators=1)

    def instantiate(self) -> None:
        self._require_captured("instantiate")

    def reset(self) -> None:
        self._captured = None

    def pool(self) -> tuple[int, int]:
        return id(self._require_captured("pool()")), 0

    def register_generator_state(self, generator: torch.Generator) -> None:
        """Every generator gives fresh numbers at a replay here."""

    def _require_captured(self, method: str) -> Capture:
        if self._captured is None:
            raise RuntimeError(f"Called CUDAGraph::{method} without a preceding successful capture.")
        return self._captured


@contextlib.contextmanager
def graph(cuda_graph: CUDAGraph, *options: object, **named: object) -> Iterator[None]:
    """Replaces ``torch.cuda.graph``. Its options, such as the pool and the stream, change no result here."""
    streams.synchronize()
    cuda_graph.capture_begin()
    try:
        yield
    finally:
        cuda_graph.capture_end()


@contextlib.contextmanager
def _on_raw_memory() -> Iterator[None]:
    """Hide the block's operators from autograd and from the user's modes, which do not see a real launch either."""
    with torch.inference_mode(), torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield
