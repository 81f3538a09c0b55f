"""Captures a record's function as a CUDA graph."""

from __future__ import annotations

import torch
from torch import Tensor

from torchrl_devicekit.compat import tracing
from torchrl_devicekit.training.recording.steps import Function, Slot, Step, find


def find_obstacle(steps: list[Step]) -> str | None:
    """Name a step that would not be replayed, since it runs on the host, or that waits, as indexing by a mask does."""
    device = next(slot.device for slot in find(Slot, steps) if slot.device.type == "cuda")
    for step in steps:
        if others := [slot.device for slot in find(Slot, step) if slot.device != device]:
            return f"{step.op} with a tensor on {others[0]}"
        if "index_put" in str(step.op) and any(index.dtype is torch.bool for index in find(Slot, step.args[1])):
            return f"{step.op} with a mask"
    return None


def capture(function: Function, inputs: list[Tensor]) -> Function:
    """Return ``function`` as one launch. This runs it once."""
    static = [tensor.clone() for tensor in inputs]
    device = next(tensor.device for tensor in inputs if tensor.device.type == "cuda")
    graph, stream, current = torch.cuda.CUDAGraph(), torch.cuda.Stream(device), torch.cuda.current_stream(device)
    stream.wait_stream(current)
    with torch.cuda.stream(stream):  # It also restores the stream where torch.cuda.graph does not: after a failure.
        try:
            function(*static)  # cuBLAS and cuDNN set themselves up at their first call on a stream.
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                outputs = function(*static)
        except Exception:
            _end_capture_mode(device)
            raise
        finally:
            current.wait_stream(stream)

    def replay(*tensors: Tensor, keep_alive: Function = function) -> list[Tensor]:
        _copy_by_dtype(static, list(tensors))
        graph.replay()
        copies = [torch.empty_like(output) for output in outputs]  # The next replay overwrites the graph's own.
        _copy_by_dtype(copies, outputs)
        return copies

    return replay


def _copy_by_dtype(targets: list[Tensor], values: list[Tensor]) -> None:
    """Tensors of one dtype are copied in one launch."""
    for dtype in {target.dtype for target in targets}:
        tracing.copy_all([t for t in targets if t.dtype is dtype], [value for value in values if value.dtype is dtype])


def _end_capture_mode(device: torch.device) -> None:
    """In older releases of torch, a failed capture leaves the generator refusing to draw, until a capture succeeds."""
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(capture_error_mode="thread_local")
    torch.zeros(1, device=device)
    graph.capture_end()
