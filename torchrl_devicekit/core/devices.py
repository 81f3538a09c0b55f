"""Which device to use, and which dtypes it can hold."""

from __future__ import annotations

import contextlib
import os
import re
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager

import torch

from torchrl_devicekit.compat import torch_compat
from torchrl_devicekit.core.host_only import stays_on_host
from torchrl_devicekit.errors import DeviceKitError

DEVICE_VARIABLE = "TORCHRL_DEVICEKIT_DEVICE"
HOST = torch.device("cpu")

DeviceLike = torch.device | str | int

# In order of preference. Each probe asks about the machine, not the build. Only that of MPS starts its device.
_PROBES: dict[str, Callable[[], bool]] = {
    "cuda": lambda: torch.cuda.is_available(),
    "mps": lambda: torch.backends.mps.is_available() and find_mps_failure() is None,
    "xpu": lambda: torch.xpu.is_available(),
}
_DOUBLES = frozenset({torch.float64, torch.complex128})
_FLOAT8 = frozenset({torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz})
_EVERYWHERE = frozenset(
    {torch.bool, torch.float16, torch.bfloat16, torch.float32, torch.complex32, torch.complex64}
    | {torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8, torch.uint16, torch.uint32, torch.uint64}
)
_NAME = re.compile(r"(cuda|mps|xpu)(:\d+)?")
_NOTHING = contextlib.nullcontext()


def detect_device() -> torch.device:
    """Return the first of CUDA, MPS and XPU that this machine has, else the CPU.

    The environment variable ``TORCHRL_DEVICEKIT_DEVICE`` overrides the choice.

    Raises:
        DeviceKitError: If that variable names a device that this machine lacks.

    Example:
        >>> detect_device().type in ("cuda", "mps", "xpu", "cpu")
        True
    """
    if stays_on_host():
        return HOST
    name = os.environ.get(DEVICE_VARIABLE, "").strip()
    if name and name != "auto":
        return _require(name, f"{DEVICE_VARIABLE}={name}")
    kind = next((kind for kind, present in _PROBES.items() if present()), "cpu")
    if kind == "cpu" and (reason := _explain_mps_failure()):
        warnings.warn(f"Using the CPU.{reason} Set {DEVICE_VARIABLE}=cpu to choose it yourself.", stacklevel=2)
    return _require(kind, kind)


def find_mps_failure() -> str | None:
    """Why MPS cannot hold a tensor, if it cannot. A virtual Mac, such as a hosted CI runner, may only report it."""
    try:
        torch.empty(1, dtype=torch.float32, device="mps")
    except RuntimeError as error:
        return str(error).strip().partition("\n")[0][:120]
    return None


def list_available_devices() -> list[str]:
    """The device types that this machine has, best first."""
    return [kind for kind, present in _PROBES.items() if present()] + ["cpu"]


def resolve_device(device: DeviceLike) -> torch.device:
    """Turn ``"auto"`` or a name into the device that tensors will report, or raise if it is not there."""
    if stays_on_host() or (isinstance(device, str) and device == "auto"):
        return detect_device()
    return _require(device, f"device={str(device)!r}")


def supported_dtypes(device: DeviceLike) -> frozenset[torch.dtype]:
    """Return the dtypes that a device can hold.

    Args:
        device: A device, which this machine need not have, or ``"auto"``.

    Example:
        >>> torch.float64 in supported_dtypes("mps")
        False
    """
    device = detect_device() if device == "auto" else _parse(device, f"device={str(device)!r}")
    if device.type == "mps":
        return _EVERYWHERE
    if device.type == "xpu" and torch.xpu.is_available() and not torch.xpu.get_device_properties(device).has_fp64:
        return _EVERYWHERE | _FLOAT8
    return _EVERYWHERE | _FLOAT8 | _DOUBLES


def is_host(device: torch.device | None) -> bool:
    """Whether ``device`` is the CPU. TorchRL's ``None`` counts: such envs keep their data there."""
    return device is None or device.type == "cpu"


def names_device(value: object) -> bool:
    """Whether ``value`` is a string that names an accelerator."""
    return type(value) is str and len(value) < 9 and _NAME.fullmatch(value) is not None


def host_default() -> AbstractContextManager[object]:
    """A context in which ``torch.set_default_device`` cannot capture tensors that are meant for the host."""
    return HOST if torch_compat.default_device_may_be_set() else _NOTHING


def _explain_mps_failure() -> str:
    failure = find_mps_failure() if torch.backends.mps.is_available() else None
    return "" if failure is None else f" Torch reports MPS, but cannot allocate on it ({failure})."


def _parse(device: DeviceLike, asked: str) -> torch.device:
    try:
        return torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except (RuntimeError, TypeError):
        raise DeviceKitError(
            f"{asked} is not a device. Expected 'auto' or one that this machine has: "
            f"{', '.join(list_available_devices())}."
        ) from None


def _require(device: DeviceLike, asked: str) -> torch.device:
    device = _parse(device, asked)
    if device.type in ("cpu", "meta"):
        return device
    present = list_available_devices()
    if device.type not in present:
        raise DeviceKitError(
            f"{asked} is not available: this machine has {', '.join(present)}. Name one of those or 'auto'; "
            "torchrl_devicekit.testing.simulate imitates MPS and CUDA without the hardware."
            + (_explain_mps_failure() if device.type == "mps" else ""),
            code="absent-device",
        )
    backend = getattr(torch, device.type)
    if device.index is None:
        started = device.type != "mps" and backend.is_initialized()
        return torch.device(device.type, backend.current_device() if started else 0)
    if device.index and device.index >= backend.device_count():
        names = ", ".join(f"{device.type}:{index}" for index in range(backend.device_count()))
        message = f"{asked} is not available: this machine has {names}, cpu. Name one of those or 'auto'."
        raise DeviceKitError(message, code="absent-device")
    return device
