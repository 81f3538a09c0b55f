"""Provides the device that a check runs on, and restores the global state that the check changes."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from torchrl_devicekit import testing
from torchrl_devicekit.core.devices import HOST, DeviceLike, detect_device, resolve_device
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.state.values.generators import preserve_global_generators, seed_global_generators
from torchrl_devicekit.testing.device.patches import Patches


@dataclass
class Target:
    """The device of a check. ``existed_before`` says whether the caller could have put anything on it."""

    device: torch.device
    simulated: bool
    existed_before: bool
    #: The operators that a simulated device has run on the CPU in this check, with their lines.
    fallbacks: dict[str, str]


@contextlib.contextmanager
def isolate(device: DeviceLike) -> Iterator[Target]:
    """Provide ``device``, simulated if it is absent, with seeded generators and no warnings."""
    kind = _parse_kind(device)
    running = testing.active()
    simulated = kind in ("mps", "cuda") and not testing.is_present(kind)
    starts = simulated and (running is None or running.kind != kind)
    with Patches() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        stack.enter_context(_seed_generators(None if simulated or kind == "cpu" else kind))
        if starts:
            stack.enter_context(testing.simulate(kind))
        stack.enter_context(_restore_torch_settings())
        target = Target(HOST if kind == "cpu" else resolve_device(device), simulated, not starts, fallbacks={})
        if simulated:
            stack.set(testing.active(), fallbacks=target.fallbacks)
        yield target


def _parse_kind(device: DeviceLike) -> str:
    try:
        if isinstance(device, int):
            return "cuda"
        kind = (detect_device() if device == "auto" else torch.device(device)).type
    except (RuntimeError, TypeError):
        kind = None
    if kind not in ("mps", "cuda", "xpu", "cpu"):
        raise DeviceKitError(f"device={device!r} cannot be checked. Expected 'mps', 'cuda', 'xpu', 'cpu' or 'auto'.")
    return kind


@contextlib.contextmanager
def _seed_generators(hardware: str | None) -> Iterator[None]:
    # An env that calls torch.manual_seed reaches every real device, but those that are not in use have no state yet.
    started = [kind for kind in ("cuda", "xpu") if testing.is_present(kind) and getattr(torch, kind).is_initialized()]
    kinds = {kind for kind in (*started, hardware, "mps") if kind and testing.is_present(kind)}
    backends = [getattr(torch, kind) for kind in kinds]
    states = [(b, index, b.get_rng_state(index)) for b in backends for index in range(b.device_count())]
    with preserve_global_generators(), contextlib.ExitStack() as stack:
        for backend, index, state in states:
            stack.callback(backend.set_rng_state, state, index)
        seed_global_generators(0)
        for backend in backends:
            backend.manual_seed(0)
        yield


@contextlib.contextmanager
def _restore_torch_settings() -> Iterator[None]:
    """Undo what an env function may set. A default device that was simulated would outlive its simulation."""
    dtype, device, threads = torch.get_default_dtype(), torch.get_default_device(), torch.get_num_threads()
    strict = torch.are_deterministic_algorithms_enabled()
    lenient = torch.is_deterministic_algorithms_warn_only_enabled()
    try:
        with torch.set_grad_enabled(torch.is_grad_enabled()):
            yield
    finally:
        torch.set_default_dtype(dtype)
        if torch.get_default_device() != device:
            torch.set_default_device(None if device == HOST else device)
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        if torch.are_deterministic_algorithms_enabled() != strict:
            torch.use_deterministic_algorithms(strict, warn_only=lenient)
