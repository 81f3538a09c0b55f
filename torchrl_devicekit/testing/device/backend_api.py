"""``torch.mps``, ``torch.cuda`` and ``torch.accelerator``, answering as on a machine with one such device."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any, NoReturn

import torch

from torchrl_devicekit.core import devices
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.testing.device import generators, graphs, memory, refusals, streams
from torchrl_devicekit.testing.device.patches import Patches
from torchrl_devicekit.testing.device.state import Simulation

__tracebackhide__ = True

_MEMORY = 16 * 2**30


def _make_constant(value: object) -> Callable[..., object]:
    return lambda *args, **kwargs: value


def _make_constants(**values: object) -> dict[str, object]:
    """Return a function for each name, which returns its value whatever it is given."""
    return {name: _make_constant(value) for name, value in values.items()}


def _make_no_ops(*names: str) -> dict[str, object]:
    return dict.fromkeys(names, _make_constant(None))


def _make_refusal(what: str) -> Callable[..., NoReturn]:
    def refuse(*args: object, **kwargs: object) -> NoReturn:
        message = f"{what} cannot be simulated. Run this code without it, or on real hardware."
        raise DeviceKitError(message, code="not-simulated")

    return refuse


def _wrap_compile(original: Callable[..., Any]) -> Callable[..., Any]:
    def compile(model: object = None, **kwargs: Any) -> Any:
        return original(model, **kwargs) if kwargs.get("disable") else _make_refusal("torch.compile")()

    return compile


def _wrap_autocast(original: Callable[..., None], sim: Simulation) -> Callable[..., None]:
    """Autocast would pass device tensors by, and leave everything in float32 without a word."""

    def init(
        self: torch.autocast, device_type: str, dtype: object = None, enabled: bool = True, cache_enabled: object = None
    ) -> None:
        if enabled and device_type == sim.kind:
            _make_refusal("torch.autocast")()
        original(self, device_type, dtype, enabled, cache_enabled)

    return init


def install(patches: Patches, sim: Simulation) -> None:
    stream, accelerator = streams.Stream(), _make_constant(torch.device(sim.kind))
    # The device draws from the CPU's generator. Seeding only the device must leave that alone, as it really does.
    shared = {
        **_make_constants(is_available=True, device_count=1),
        **_make_no_ops("empty_cache", "manual_seed", "seed", "set_per_process_memory_fraction"),
        "get_rng_state": lambda device=None: torch.get_rng_state(),
        "set_rng_state": lambda new_state, device=None: torch.set_rng_state(new_state),
        "synchronize": streams.synchronize,
        "Event": streams.Event,
    }
    gauges = _make_constants(memory_allocated=0, max_memory_allocated=0, memory_reserved=0, max_memory_reserved=0)
    gauges |= _make_no_ops("reset_peak_memory_stats")
    patches.replace(
        torch.accelerator,
        **shared,
        **gauges,
        **_make_constants(current_device_index=0, current_device_idx=0, current_stream=stream, set_stream=None),
        current_accelerator=accelerator,
        set_device_index=_select,
        set_device_idx=_select,
        device_index=_DeviceContext,
        get_device_capability=lambda device=None: {"supported_dtypes": refusals.list_dtypes(sim)},
    )
    if sim.kind == "mps":
        patches.replace(torch.mps, **shared)
        _install_mps(patches, sim)
    else:
        patches.replace(torch.cuda, **shared, **gauges)
        _install_cuda(patches, sim)
    if hasattr(backend := getattr(torch, sim.kind), "Stream"):  # MPS has streams from torch 2.15.
        _install_streams(patches, backend, stream)
    _install_deprecated_flag(patches, f"has_{sim.kind}")
    patches.set(torch, Generator=generators.Generator, Event=streams.Event, Stream=streams.Stream)
    patches.set(torch, compile=_wrap_compile(torch.compile))
    patches.set(torch.autocast, __init__=_wrap_autocast(torch.autocast.__init__, sim))

    # TensorDict remembers the first answer that it got.
    patches.replace(sys.modules["tensordict._td"], _MPS_AVAILABLE=None)
    torch.get_device_module.cache_clear()
    patches.callback(torch.get_device_module.cache_clear)
    patches.set(torch._C, _get_accelerator=accelerator, _accelerator_getAccelerator=accelerator)


def _install_deprecated_flag(patches: Patches, name: str) -> None:
    """Make ``torch.has_mps`` or ``torch.has_cuda`` true. Torch looks them up in a table of the real functions."""
    if name in (table := getattr(torch, "_deprecated_attrs", {})):
        patches.set_item(table, name, functools.wraps(table[name])(_make_constant(True)))


def _install_streams(patches: Patches, backend: ModuleType, stream: streams.Stream) -> None:
    patches.set(backend, Stream=streams.Stream, stream=lambda stream: contextlib.nullcontext())
    patches.set(backend, **_make_constants(current_stream=stream, default_stream=stream, set_stream=None))
    patches.set(torch.Tensor, record_stream=_make_constant(None))


def _select(device: object) -> None:
    if device is not None and device != -1 and memory.to_carrier(device) != memory.CARRIER:
        raise ValueError(f"Expected a cuda device, but got: {device}")


class _DeviceContext(contextlib.nullcontext[None]):
    """Replaces ``torch.cuda.device``, which is also used with ``isinstance``."""

    def __init__(self, device: object) -> None:
        super().__init__()
        _select(device)
        self.idx = 0


def _install_mps(patches: Patches, sim: Simulation) -> None:
    try_allocating = devices.find_mps_failure

    def find_mps_failure() -> str | None:
        """Finding the device is not using it."""
        used = sim.used
        try:
            return try_allocating()
        finally:
            sim.used = used

    patches.set(devices, find_mps_failure=find_mps_failure)
    features = _make_constants(is_macos_or_newer=True, is_macos13_or_newer=True, is_mpp_available=False)
    hardware = _make_constants(is_available=True, is_built=True, get_name="Simulated MPS device", get_core_count=1)
    patches.replace(torch.backends.mps, **features, **hardware)
    gauges = _make_constants(current_allocated_memory=0, driver_allocated_memory=0, recommended_max_memory=_MEMORY)
    refuse_shader = _make_refusal("A Metal shader")
    patches.replace(torch.mps, **gauges, compile_shader=refuse_shader, load_metallib=refuse_shader)
    # A Mac has no CUDA, though the machine that simulates it may.
    patches.set(torch.cuda, is_available=_make_constant(False), device_count=_make_constant(0))


def _install_cuda(patches: Patches, sim: Simulation) -> None:
    name = "Simulated CUDA device"
    properties = SimpleNamespace(name=name, major=8, minor=0, total_memory=_MEMORY, multi_processor_count=1)
    patches.set(torch.backends.cuda, is_built=_make_constant(True))
    patches.replace(
        torch.cuda,
        **_make_no_ops("init", "_lazy_init", "manual_seed_all", "seed_all"),
        **_make_constants(get_device_name=name, get_device_properties=properties, is_bf16_supported=True),
        **_make_constants(current_device=0, get_device_capability=(8, 0), mem_get_info=(_MEMORY, _MEMORY)),
        is_initialized=lambda: sim.used,
        set_device=_select,
        device=_DeviceContext,
        device_of=lambda tensor: _DeviceContext(None),
        initial_seed=torch.initial_seed,
        get_rng_state_all=lambda: [torch.get_rng_state()],
        set_rng_state_all=lambda new_states: torch.set_rng_state(*new_states),
    )
    for module in (torch.cuda, torch.cuda.graphs):
        patches.set(module, CUDAGraph=graphs.CUDAGraph, graph=graphs.graph, graph_pool_handle=_make_constant((0, 1)))
        patches.set(module, is_current_stream_capturing=streams.is_capturing)
    patches.set(torch.backends.cudnn.m, is_acceptable=_make_constant(False))  # type: ignore[attr-defined]
    patches.set(torch.backends.mps, is_available=_make_constant(False))
    patches.set(torch.mps, is_available=_make_constant(False), device_count=_make_constant(0))
