"""``devicekit info``."""

from __future__ import annotations

import argparse
import os
import platform
from importlib import metadata

import torch

from torchrl_devicekit import __version__
from torchrl_devicekit.devices import DEVICE_VARIABLE, available_devices, detect_device, supported_dtypes


def main(arguments: argparse.Namespace) -> int:
    """Print versions, the device that ``"auto"`` means and why, and its dtypes."""
    rows = {"torchrl-devicekit": __version__, "python": f"{platform.python_version()} on {platform.platform()}"}
    for package in ("torch", "torchrl", "tensordict", "gymnasium", "numpy", "mujoco", "ray"):
        try:
            rows[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            rows[package] = "not installed"
    _show(rows)  # First, as they are wanted most when the rest fails.
    device, present = detect_device(), available_devices()
    built = {
        "cuda": torch.backends.cuda.is_built(),
        "mps": torch.backends.mps.is_built(),
        "xpu": bool(torch.version.xpu),
    }
    rows = {"device": f"{device}, {_reason(device)}"}
    for kind, in_build in built.items():
        why = "torch finds no such device" if in_build else "this torch is built without it"
        rows[kind] = "available" if kind in present else f"absent: {why}" + "; can be simulated" * (kind != "xpu")
    held = supported_dtypes(device)
    rows["dtypes"] = _names(held)
    if lacking := supported_dtypes("cpu") - held:
        rows["lacks"] = _names(lacking)
    print()
    _show(rows)
    return 0


def _reason(device: torch.device) -> str:
    if (name := os.environ.get(DEVICE_VARIABLE, "").strip()) not in ("", "auto"):
        return f"because {DEVICE_VARIABLE}={name}"
    return "because no accelerator is available" if device.type == "cpu" else "the first available of cuda, mps and xpu"


def _names(dtypes: frozenset[torch.dtype]) -> str:
    return " ".join(sorted(str(dtype).removeprefix("torch.") for dtype in dtypes))


def _show(rows: dict[str, str]) -> None:
    for name, value in rows.items():
        print(f"{name:<19}{value}")
