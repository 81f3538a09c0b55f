"""Copies to, from and within the device: counted, and left in flight where the real ones are asynchronous."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from torchrl_devicekit.testing.device import hazards, locations, memory, refusals, state
from torchrl_devicekit.testing.device.capture import Capture
from torchrl_devicekit.testing.device.inflight import Download, Upload

__tracebackhide__ = True


def copy_(destination: torch.Tensor, source: torch.Tensor | complex, non_blocking: bool = False) -> torch.Tensor:
    """The kernel of ``aten::copy_``."""
    if not isinstance(source, torch.Tensor):
        _copy_within(memory.host_view(destination), source)
    elif not memory.on_device(destination):
        _download(destination, memory.host_view(source), non_blocking)
    elif memory.on_device(source):
        _copy_within(memory.host_view(destination), memory.host_view(source))
    else:
        _upload(memory.host_view(destination), source, non_blocking)
    return destination


def to_copy(source: torch.Tensor, *, non_blocking: bool = False, **options: Any) -> torch.Tensor:
    """The kernel of ``aten::_to_copy``."""
    dtype, device, memory_format = map(options.get, ("dtype", "device", "memory_format"))
    refusals.check_layout(source)
    from_device = memory.on_device(source)
    to_device = device is None or memory.to_carrier(device) == memory.CARRIER
    values = memory.host_view(source) if from_device else source
    if to_device and state.current is not None:
        dtype = refusals.require_dtype(state.current, dtype or source.dtype)
    place = "cpu" if to_device else device
    host = torch.ops.aten.empty_like.default(values, dtype=dtype, device=place, memory_format=memory_format)
    if not to_device:
        if non_blocking and state.current is not None and state.current.kind == "cuda":
            memory.pin(host)
        _download(host, values, non_blocking)
        return host
    result = memory.adopt(host)
    if from_device:
        _copy_within(host, values)
    else:
        _upload(host, source, non_blocking)
    return result


def _copy_within(destination: torch.Tensor, source: torch.Tensor | complex) -> None:
    sim = state.current
    write = partial(destination.copy_, source) if torch.is_tensor(source) else partial(destination.fill_, source)
    if sim is not None and sim.capture is not None:
        sim.capture.add(write, [destination])
        return
    write()
    if sim is not None:
        sim.record(operators=1)


def _check_capturable(capture: Capture, host: torch.Tensor, non_blocking: bool) -> None:
    """A graph holds a transfer only if it is a non-blocking one with pinned memory."""
    if not memory.is_pinned(host):
        capture.refuse_pageable_copy()
    if not non_blocking:
        capture.refuse_wait()


def _upload(destination: torch.Tensor, source: torch.Tensor, non_blocking: bool) -> None:
    sim = state.current
    if sim is None or not destination.numel():
        destination.copy_(source)
        return
    if sim.capture is not None:
        _check_capturable(sim.capture, source, non_blocking)
        return _copy_within(destination, source)
    if non_blocking:
        sim.in_flight.order_after(Download, source)
    else:
        sim.in_flight.finish()
    destination.copy_(source)
    sim.record(uploads=1, bytes_up=destination.nbytes)
    # CUDA stages pageable memory before it returns, and its allocator keeps freed pinned memory until the copy is done.
    if non_blocking and source.dtype == destination.dtype and (sim.kind == "mps" or memory.is_pinned(source)):
        # TensorDict and TorchRL drop temporaries early as a matter of course. Their users can do nothing about that.
        must_outlive = _may_lose_memory(sim) and locations.caller_chose_non_blocking()
        sim.in_flight.add(Upload(source, must_outlive=must_outlive))


def _download(destination: torch.Tensor, source: torch.Tensor, non_blocking: bool) -> None:
    sim = state.current
    if sim is None or not destination.numel():
        destination.copy_(source)
        return
    if sim.capture is not None:
        _check_capturable(sim.capture, destination, non_blocking)
        return _copy_within(destination, source)
    if sim.kind == "mps":
        refusals.require_dtype(sim, destination.dtype)  # MPS converts before it copies.
        hazards.check_download(sim, destination, source)
    asynchronous = non_blocking and (sim.kind == "mps" or memory.is_pinned(destination))
    sim.record(downloads=1, bytes_down=destination.nbytes)
    if asynchronous:
        sim.in_flight.order_after(Upload, destination)
    else:
        sim.wait()
    destination.copy_(source)
    if asynchronous:
        sim.in_flight.add(Download(destination, must_outlive=_may_lose_memory(sim)))


def _may_lose_memory(sim: state.Simulation) -> bool:
    return sim.kind == "mps" and sim.release < hazards.KEEPS_COPIED_MEMORY_ALIVE
