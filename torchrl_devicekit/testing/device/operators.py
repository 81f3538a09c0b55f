"""The operators that MPS lacks, read from the table that the installed torch was built from."""

from __future__ import annotations

import functools
import inspect
import os
import re
import warnings
from collections import defaultdict
from collections.abc import Sequence
from importlib import resources

import torch

from torchrl_devicekit.testing.device import internals, locations
from torchrl_devicekit.testing.device.state import Simulation

FALLBACK_VARIABLE = "PYTORCH_ENABLE_MPS_FALLBACK"

# Only MPSFallback.mm names the operators that need no variable, and no wheel has that file. Each key is what reaches
# the simulated device when the operator is called.
_ALWAYS_FALL_BACK = {
    "embedding_renorm_": "embedding_renorm_",
    "_linalg_svd.U": "linalg_svd",
    "upsample_nearest3d.out": "upsample_nearest3d.vec",
}


@functools.cache
def list_missing() -> dict[str, str]:
    """Map each ATen operator that fails on MPS to the operator that PyTorch's error names."""
    path = resources.files("torchgen") / "packaged" / "ATen" / "native" / "native_functions.yaml"
    if not path.is_file():
        raise internals.make_unknown_torch_error(f"it needs {path}")
    found = parse_missing(path.read_text(encoding="utf-8"))
    if not found or "add.Tensor" in found:
        raise internals.make_unknown_torch_error(f"it cannot read {path}")
    # Torch writes a few MPS kernels in Python. Some are registered as it loads, and others only on a Mac.
    late = re.findall(r'\.impl\("([\w.]+)"', inspect.getsource(torch.backends.mps))

    def is_in_python(name: str) -> bool:
        has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", "MPS")
        return name in late or (has_kernel and name not in _ALWAYS_FALL_BACK)

    return {name: lacking for name, lacking in found.items() if not is_in_python(lacking)}


def parse_missing(native_functions: str) -> dict[str, str]:
    """Return what ``list_missing`` does, for the text of a ``native_functions.yaml``."""
    keys, delegates = _read(native_functions)
    families = defaultdict(list)
    for name in keys:
        families[name.partition(".")[0].removesuffix("_")].append(name)

    def is_composite(key: str) -> bool:
        return key.startswith("Composite") and not key.endswith("NestedTensor")

    def lacks(name: str) -> bool:
        return bool(keys[name]) and not any(key == "MPS" or is_composite(key) for key in keys[name])

    found = {}
    for overloads in families.values():
        kernels = [name for name in overloads if "CPU" in keys[name] and lacks(name)]
        has_none = kernels and not any("MPS" in keys[name] for name in overloads)
        for name in overloads:
            if name in delegates and (not keys[name] or lacks(name)):
                if lacks(delegates[name]):
                    found[name] = delegates[name]
            elif lacks(name):
                found[name] = name
            elif has_none and keys[name] and "CPU" not in keys[name]:
                # A generic form, such as put, only calls the form that has the kernels, such as put_.
                found[name] = kernels[0]
    return found


def _read(text: str) -> tuple[dict[str, set[str]], dict[str, str]]:
    """Return each operator's dispatch keys and delegate. Torch brings no YAML parser, and one would take seconds."""
    keys, delegates = {}, {}
    for entry in re.split(r"^- func: *", re.sub(r"#.*", "", text), flags=re.MULTILINE)[1:]:
        name = entry.partition("(")[0]
        table = re.search(r"^  dispatch: *\n((?:    .*\n| *\n)+)", entry, re.MULTILINE)
        rows = re.findall(r"^ +([\w, ]+):", table[1] if table else "", re.MULTILINE)
        keys[name] = set(" ".join(rows).replace(",", " ").split())
        if delegate := re.search(r"^  structured_delegate: *(\S+)", entry, re.MULTILINE):
            delegates[name] = delegate[1]
    return keys, delegates


def fall_back(sim: Simulation, name: str, args: Sequence[object]) -> None:
    """Refuse the missing operator ``name``, or warn that it runs on the CPU."""
    __tracebackhide__ = True
    # svdvals shares its kernel with svd, but not the fallback.
    always = name in _ALWAYS_FALL_BACK and not (name == "_linalg_svd.U" and args[2:3] == (False,))
    name = f"aten::{_ALWAYS_FALL_BACK[name] if always else name}"
    if not always and os.environ.get(FALLBACK_VARIABLE, "0") == "0":
        error = NotImplementedError(
            f"The operator '{name}' is not currently implemented for the MPS device. If you want this op to be "
            "considered for addition please comment on https://github.com/pytorch/pytorch/issues/141287 and mention "
            f"use-case, that resulted in missing op as well as commit hash {torch.version.git_version}. As a temporary "
            f"fix, you can set the environment variable `{FALLBACK_VARIABLE}=1` to use the CPU as a fallback for this "
            "op. WARNING: this will be slower than running natively on MPS."
        )
        sim.faults.refuse("missing-operator", error, format_fix(name), found=f"MPS lacks the operator '{name}'.")
    elif name not in sim.fallbacks:
        sim.fallbacks[name] = locations.find_running_line()
        warnings.warn(
            f"The operator '{name}' is not currently supported on the MPS backend and will fall back to run on the "
            "CPU. This may have performance implications.",
            stacklevel=len(locations.list_frames_to_caller()),
        )


def format_fix(name: str) -> str:
    """Return the fix for a missing operator."""
    return (
        f"Compute {name} on the CPU: call .cpu() on its inputs and move the result back. "
        f"Or set {FALLBACK_VARIABLE}=1 before torch is imported, which does so at every call."
    )
