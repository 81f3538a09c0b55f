"""Captures a record's function as a CUDA graph."""

from __future__ import annotations

import torch
from torch import Tensor

from torchrl_devicekit.compat import tracing
from torchrl_devicekit.training.recording.steps import Function, Slot, Step, find


def find_obstacle(steps: list[Step], device: torch.device) -> str | None:
    """Name a step that would not be replayed, since it runs on the host, or that waits, as indexing by a mask does."""
    for step in steps:
        if others := [slot.device for slot in find(Slot, step) if slot.device != device]:
            return f"{step.op} with a tensor on {others[0]}"
        if "index_put" in str(step.op) and any(index.dtype is torch.bool for index in find(Slot, step.args[1])):
            return f"{step.op} with a mask"
    return None


def capture(function: Function, inputs: list[Tensor], device: torch.device) -> Function:
    """Return ``function`` as one launch. This runs it once."""
    static = [tensor.clone() for tensor in inputs]
    graph, stream, current = torch.cuda.CUDAGraph(), torch.cuda.Stream(device), torch.cuda.current_stream(device)
    stream.wait_stream(current)
    with torch.cuda.stream(stream):  # It also restores the stream where torch.cuda.graph does not: after a failure.
        try:
            function(*static)  # cuBLAS and cuDNN set themselves up at their first call on a stream.
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                outputs = function(*static)
        except Exception:  # In older releases of torch, the generator now refuses to draw until a capture succeeds.
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin(capture_error_mode="thread_local")
            torch.zeros(1, device=device)
            graph.capture_end()
            raise
        finally:
            current.wait_stream(stream)

    def replay(*tensors: Tensor, keep_alive: Function = function) -> list[Tensor]:
        tracing.copy_all(static, list(tensors))
        graph.replay()
        copies = [torch.empty_like(output) for output in outputs]  # The next replay overwrites the graph's own.
        tracing.copy_all(copies, outputs)
        return copies

    return replay
