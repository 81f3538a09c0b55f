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
from torchrl_devicekit.testing.device import generators, memory, refusals, streams
from torchrl_devicekit.testing.device.patches import Patches
from torchrl_devicekit.testing.device.state import Simulation

_MEMORY = 16 * 2**30


def _make_constant(value: object) -> Callable[..., object]:
    return lambda *args, **kwargs: value


def _make_refusal(what: str) -> Callable[..., NoReturn]:
    def refuse(*args: object, **kwargs: object) -> NoReturn:
        __tracebackhide__ = True
        raise DeviceKitError(
            f"{what} cannot be simulated. Run this code without it, or on real hardware.", code="not-simulated"
        )

    return refuse


def _wrap_compile(original: Callable[..., Any]) -> Callable[..., Any]:
    def compile(model: object = None, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if kwargs.get("disable"):
            return original(model, **kwargs)
        return _make_refusal("torch.compile")()

    return compile


def _wrap_autocast(original: Callable[..., None], sim: Simulation) -> Callable[..., None]:
    """Autocast would pass device tensors by, and leave everything in float32 without a word."""

    def init(
        self: torch.autocast, device_type: str, dtype: object = None, enabled: bool = True, cache_enabled: object = None
    ) -> None:
        __tracebackhide__ = True
        if enabled and device_type == sim.kind:
            _make_refusal("torch.autocast")()
        original(self, device_type, dtype, enabled, cache_enabled)

    return init


def install(patches: Patches, sim: Simulation) -> None:
    stream, accelerator = streams.Stream(), _make_constant(torch.device(sim.kind))
    # The device draws from the CPU's generator. Seeding only the device must leave that alone, as it really does.
    shared: dict[str, object] = {
        "is_available": _make_constant(True),
        "device_count": _make_constant(1),
        "synchronize": streams.synchronize,
        "empty_cache": _make_constant(None),
        "manual_seed": _make_constant(None),
        "seed": _make_constant(None),
        "get_rng_state": lambda device=None: torch.get_rng_state(),
        "set_rng_state": lambda new_state, device=None: torch.set_rng_state(new_state),
        "set_per_process_memory_fraction": _make_constant(None),
        "Event": streams.Event,
    }
    gauges = {
        **dict.fromkeys(("memory_allocated", "max_memory_allocated"), _make_constant(0)),
        **dict.fromkeys(("memory_reserved", "max_memory_reserved"), _make_constant(0)),
        "reset_peak_memory_stats": _make_constant(None),
    }
    patches.replace(
        torch.accelerator,
        **shared,
        **gauges,
        current_accelerator=accelerator,
        current_device_index=_make_constant(0),
        current_device_idx=_make_constant(0),
        set_device_index=_select,
        set_device_idx=_select,
        device_index=_DeviceContext,
        current_stream=_make_constant(stream),
        set_stream=_make_constant(None),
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
    tensordict = sys.modules["tensordict._td"]
    patches.replace(tensordict, _MPS_AVAILABLE=None)
    if hasattr(torch.get_device_module, "cache_clear"):
        torch.get_device_module.cache_clear()
        patches.callback(torch.get_device_module.cache_clear)
    patches.set(torch._C, _get_accelerator=accelerator, _accelerator_getAccelerator=accelerator)


def _install_deprecated_flag(patches: Patches, name: str) -> None:
    """Make ``torch.has_mps`` or ``torch.has_cuda`` true. Torch looks them up in a table of the real functions."""
    if name in (table := getattr(torch, "_deprecated_attrs", {})):
        patches.set_item(table, name, functools.wraps(table[name])(_make_constant(True)))


def _install_streams(patches: Patches, backend: ModuleType, stream: streams.Stream) -> None:
    patches.set(backend, Stream=streams.Stream, stream=lambda stream: contextlib.nullcontext())
    patches.set(backend, current_stream=_make_constant(stream), default_stream=_make_constant(stream))
    patches.set(backend, set_stream=_make_constant(None))
    patches.set(torch.Tensor, record_stream=_make_constant(None))


def _select(device: object) -> None:
    __tracebackhide__ = True
    if device is not None and device != -1 and memory.to_carrier(device) != memory.CARRIER:
        raise ValueError(f"Expected a cuda device, but got: {device}")


class _DeviceContext:
    """Replaces ``torch.cuda.device``, which is also used with ``isinstance``."""

    def __init__(self, device: object) -> None:
        _select(device)
        self.idx = 0

    def __enter__(self) -> None:
        return None

    def __exit__(self, *exception: object) -> None:
        return None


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
    patches.replace(
        torch.backends.mps,
        is_available=_make_constant(True),
        is_built=_make_constant(True),
        is_macos_or_newer=_make_constant(True),
        is_macos13_or_newer=_make_constant(True),
        is_mpp_available=_make_constant(False),
        get_name=_make_constant("Simulated MPS device"),
        get_core_count=_make_constant(1),
    )
    patches.replace(
        torch.mps,
        current_allocated_memory=_make_constant(0),
        driver_allocated_memory=_make_constant(0),
        recommended_max_memory=_make_constant(_MEMORY),
        compile_shader=_make_refusal("A Metal shader"),
        load_metallib=_make_refusal("A Metal shader"),
    )
    # A Mac has no CUDA, though the machine that simulates it may.
    patches.set(torch.cuda, is_available=_make_constant(False), device_count=_make_constant(0))


def _install_cuda(patches: Patches, sim: Simulation) -> None:
    name = "Simulated CUDA device"
    properties = SimpleNamespace(name=name, major=8, minor=0, total_memory=_MEMORY, multi_processor_count=1)
    patches.set(torch.backends.cuda, is_built=_make_constant(True))
    patches.replace(
        torch.cuda,
        init=_make_constant(None),
        _lazy_init=_make_constant(None),
        is_initialized=lambda: sim.used,
        current_device=_make_constant(0),
        set_device=_select,
        device=_DeviceContext,
        device_of=lambda tensor: _DeviceContext(None),
        get_device_name=_make_constant(name),
        get_device_capability=_make_constant((properties.major, properties.minor)),
        get_device_properties=_make_constant(properties),
        is_bf16_supported=_make_constant(True),
        mem_get_info=_make_constant((_MEMORY, _MEMORY)),
        manual_seed_all=_make_constant(None),
        seed_all=_make_constant(None),
        initial_seed=torch.initial_seed,
        get_rng_state_all=lambda: [torch.get_rng_state()],
        set_rng_state_all=lambda new_states: torch.set_rng_state(*new_states),
        is_current_stream_capturing=_make_constant(False),
        CUDAGraph=_make_refusal("A CUDA graph"),
    )
    patches.set(torch.backends.cudnn.m, is_acceptable=_make_constant(False))  # type: ignore[attr-defined]
    patches.set(torch.backends.mps, is_available=_make_constant(False))
    patches.set(torch.mps, is_available=_make_constant(False), device_count=_make_constant(0))
