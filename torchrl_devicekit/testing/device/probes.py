"""`torch.mps`, `torch.cuda` and `torch.accelerator`, answering as on a machine with one such device."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NoReturn

import torch

from torchrl_devicekit.core import devices
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.testing.device import generators, memory, rules, streams
from torchrl_devicekit.testing.device.patches import Patches
from torchrl_devicekit.testing.device.state import Simulation

_MEMORY = 16 * 2**30


def _returns(value: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


def _refuses(what: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        __tracebackhide__ = True
        raise DeviceKitError(
            f"{what} cannot be simulated. Run this code without it, or on real hardware.", code="not-simulated"
        )

    return refuse


def _compile(original: Callable[..., Any]) -> Callable[..., Any]:
    def compile(model: Any = None, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if kwargs.get("disable"):
            return original(model, **kwargs)
        return _refuses("torch.compile")()

    return compile


def _autocast(original: Callable[..., None], sim: Simulation) -> Callable[..., None]:
    """Autocast would pass device tensors by, and leave everything in float32 without a word."""

    def init(self: Any, device_type: str, dtype: Any = None, enabled: bool = True, cache_enabled: Any = None) -> None:
        __tracebackhide__ = True
        if enabled and device_type == sim.kind:
            _refuses("torch.autocast")()
        original(self, device_type, dtype, enabled, cache_enabled)

    return init


def install(patches: Patches, sim: Simulation) -> None:
    stream = streams.Stream()
    # The device draws from the CPU's generator. Seeding only the device must leave that alone, as it really does.
    shared = {
        "is_available": _returns(True),
        "device_count": _returns(1),
        "synchronize": streams.synchronize,
        "empty_cache": _returns(None),
        "manual_seed": _returns(None),
        "seed": _returns(None),
        "get_rng_state": lambda device=None: torch.get_rng_state(),
        "set_rng_state": lambda new_state, device=None: torch.set_rng_state(new_state),
        "set_per_process_memory_fraction": _returns(None),
        "Event": streams.Event,
    }
    gauges = {
        **dict.fromkeys(("memory_allocated", "max_memory_allocated"), _returns(0)),
        **dict.fromkeys(("memory_reserved", "max_memory_reserved"), _returns(0)),
        "reset_peak_memory_stats": _returns(None),
    }
    patches.replace(
        torch.accelerator,
        **shared,
        **gauges,
        current_accelerator=_returns(torch.device(sim.kind)),
        current_device_index=_returns(0),
        current_device_idx=_returns(0),
        set_device_index=_select,
        set_device_idx=_select,
        device_index=_DeviceContext,
        current_stream=_returns(stream),
        set_stream=_returns(None),
        get_device_capability=lambda device=None: {"supported_dtypes": rules.dtypes(sim.kind)},
    )
    if sim.kind == "mps":
        patches.replace(torch.mps, **shared)
        _install_mps(patches, sim)
    else:
        patches.replace(torch.cuda, **shared, **gauges)
        _install_cuda(patches, sim, stream)
    patches.set(torch, Generator=generators.Generator, Event=streams.Event, Stream=streams.Stream)
    patches.set(torch, compile=_compile(torch.compile))
    patches.set(torch.autocast, __init__=_autocast(torch.autocast.__init__, sim))

    # TensorDict remembers the first answer that it got.
    tensordict = sys.modules["tensordict._td"]
    patches.replace(tensordict, _MPS_AVAILABLE=None)
    if hasattr(torch.get_device_module, "cache_clear"):
        torch.get_device_module.cache_clear()
        patches.callback(torch.get_device_module.cache_clear)
    accelerator = _returns(torch.device(sim.kind))
    patches.set(torch._C, _get_accelerator=accelerator, _accelerator_getAccelerator=accelerator)


def _select(device: Any) -> None:
    __tracebackhide__ = True
    if device is not None and device != -1 and memory.to_carrier(device) != memory.CARRIER:
        raise ValueError(f"Expected a cuda device, but got: {device}")


class _DeviceContext:
    """Stands in for `torch.cuda.device`, which is also used with `isinstance`."""

    def __init__(self, device: Any) -> None:
        _select(device)
        self.idx = 0

    def __enter__(self) -> None:
        return None

    def __exit__(self, *exception: object) -> None:
        return None


def _install_mps(patches: Patches, sim: Simulation) -> None:
    try_allocating = devices.mps_failure

    def mps_failure() -> str | None:
        """Finding the device is not using it."""
        used = sim.used
        try:
            return try_allocating()
        finally:
            sim.used = used

    patches.set(devices, mps_failure=mps_failure)
    patches.replace(
        torch.backends.mps,
        is_available=_returns(True),
        is_built=_returns(True),
        is_macos_or_newer=_returns(True),
        is_macos13_or_newer=_returns(True),
        get_name=_returns("Simulated MPS device"),
        get_core_count=_returns(1),
    )
    patches.replace(
        torch.mps,
        current_allocated_memory=_returns(0),
        driver_allocated_memory=_returns(0),
        recommended_max_memory=_returns(_MEMORY),
        compile_shader=_refuses("A Metal shader"),
    )
    # A Mac has no CUDA, though the machine that simulates it may.
    patches.set(torch.cuda, is_available=_returns(False), device_count=_returns(0))


def _install_cuda(patches: Patches, sim: Simulation, stream: streams.Stream) -> None:
    name = "Simulated CUDA device"
    properties = SimpleNamespace(name=name, major=8, minor=0, total_memory=_MEMORY, multi_processor_count=1)
    patches.set(torch.backends.cuda, is_built=_returns(True))
    patches.replace(
        torch.cuda,
        init=_returns(None),
        _lazy_init=_returns(None),
        is_initialized=lambda: sim.used,
        current_device=_returns(0),
        set_device=_select,
        device=_DeviceContext,
        device_of=lambda tensor: _DeviceContext(None),
        get_device_name=_returns(name),
        get_device_capability=_returns((properties.major, properties.minor)),
        get_device_properties=_returns(properties),
        is_bf16_supported=_returns(True),
        mem_get_info=_returns((_MEMORY, _MEMORY)),
        manual_seed_all=_returns(None),
        seed_all=_returns(None),
        initial_seed=torch.initial_seed,
        get_rng_state_all=lambda: [torch.get_rng_state()],
        set_rng_state_all=lambda new_states: torch.set_rng_state(*new_states),
        Stream=streams.Stream,
        stream=lambda stream: contextlib.nullcontext(),
        current_stream=_returns(stream),
        default_stream=_returns(stream),
        set_stream=_returns(None),
        is_current_stream_capturing=_returns(False),
        CUDAGraph=_refuses("A CUDA graph"),
    )
    patches.set(torch.backends.cudnn.m, is_acceptable=_returns(False))  # type: ignore[attr-defined]
    patches.set(torch.Tensor, record_stream=_returns(None))
    patches.set(torch.backends.mps, is_available=_returns(False))
    patches.set(torch.mps, is_available=_returns(False), device_count=_returns(0))
