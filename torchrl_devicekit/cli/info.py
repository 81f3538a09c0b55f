"""``devicekit info``."""

from __future__ import annotations

import argparse
import os
import platform
from importlib import metadata

import torch

from torchrl_devicekit import __version__
from torchrl_devicekit.core import devices

# The release of torch that TorchRL 0.15 has its C++ extension built for. Its wheels do not say.
_BUILT_FOR = "2.14"


def main(arguments: argparse.Namespace) -> int:
    """Print versions, the device that ``"auto"`` means and why, and its dtypes."""
    rows = {"torchrl-devicekit": __version__, "python": f"{platform.python_version()} on {platform.platform()}"}
    for package in ("torch", "torchrl", "tensordict", "gymnasium", "numpy", "mujoco", "ray"):
        try:
            rows[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            rows[package] = "not installed"
    _show(rows)  # First, as they are wanted most when the rest fails.
    _show({"prioritised replay": _try_prioritized_replay(rows["torchrl"], rows["torch"])})
    device, present = devices.detect_device(), devices.list_available_devices()
    built = {"cuda": torch.backends.cuda.is_built(), "mps": torch.backends.mps.is_built(), "xpu": torch.version.xpu}
    rows = {"device": f"{device}, {_explain_choice(device)}"}
    for kind, in_build in built.items():
        why = "torch finds no such device" if in_build else "this torch is built without it"
        if kind == "mps" and kind not in present and torch.backends.mps.is_available():
            why = f"torch reports it, but cannot allocate on it ({devices.find_mps_failure()})"
        rows[kind] = "available" if kind in present else f"absent: {why}" + "; can be simulated" * (kind != "xpu")
    held = devices.supported_dtypes(device)
    rows["dtypes"] = _format_dtypes(held)
    if lacking := devices.supported_dtypes("cpu") - held:
        rows["lacks"] = _format_dtypes(lacking)
    print()
    _show(rows)
    return 0


def _try_prioritized_replay(torchrl: str, torch_release: str) -> str:
    try:
        from torchrl.data import PrioritizedSampler

        PrioritizedSampler(1, alpha=1, beta=1)
    except ImportError as error:
        return f"fails: TorchRL cannot be imported ({error})"
    except RuntimeError:
        fix = "Build TorchRL from its source, beside this torch"
        if torchrl.startswith("0.15.") and not torch_release.startswith(f"{_BUILT_FOR}."):
            fix = f"Install the torch that it is built for: pip install 'torch=={_BUILT_FOR}.*'"
        return f"fails: the C++ extension of TorchRL {torchrl} does not load beside torch {torch_release}. {fix}"
    return "works"


def _explain_choice(device: torch.device) -> str:
    if (name := os.environ.get(devices.DEVICE_VARIABLE, "").strip()) not in ("", "auto"):
        return f"because {devices.DEVICE_VARIABLE}={name}"
    return "because no accelerator is available" if device.type == "cpu" else "the first available of cuda, mps and xpu"


def _format_dtypes(dtypes: frozenset[torch.dtype]) -> str:
    return " ".join(sorted(str(dtype).removeprefix("torch.") for dtype in dtypes))


def _show(rows: dict[str, str]) -> None:
    for name, value in rows.items():
        print(f"{name:<20}{value}")
