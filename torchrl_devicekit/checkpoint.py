"""Training checkpoints that are written whole or not at all, and open on any device.

>>> import tempfile
>>> with tempfile.TemporaryDirectory() as folder:
...     save(f"{folder}/run.pt", {"frames": 1000}, kind="my-script", version=1)
...     load(f"{folder}/run.pt", kind="my-script", version=1)["frames"]
1000
"""

from __future__ import annotations

import copy
import os
import uuid
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDictBase

from torchrl_devicekit.devices import HOST
from torchrl_devicekit.dtypes import downloadable
from torchrl_devicekit.errors import DeviceKitError

_HEADER = ("kind", "format_version")


def save(path: str | os.PathLike[str], state: Mapping[str, Any], *, kind: str, version: int) -> None:
    """Write ``state``, with its tensors on the host. If that fails or is interrupted, ``path`` stays as it was.

    ``kind`` names the program whose file this is, and ``version`` the layout of ``state``.
    """
    if taken := [key for key in _HEADER if key in state]:
        raise DeviceKitError(f"The state has the key {taken[0]!r}, which the file's header uses. Rename it.")
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with draft.open("wb") as file:
            torch.save({"kind": kind, "format_version": version, **_on_host(state)}, file)
            file.flush()
            os.fsync(file.fileno())
        if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(draft):
            raise DeviceKitError(
                f"The state holds {', '.join(unsafe)}, which weights_only=True would not load; expected tensors, "
                "numbers, strings, lists and dicts. Save state dicts, and convert NumPy values."
            )
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def load(path: str | os.PathLike[str], *, kind: str, version: int) -> dict[str, Any]:
    """Read onto the host what :func:`save` wrote for ``kind``, at ``version`` or before; see its ``format_version``."""
    fix = "The file is left as it is. Name another checkpoint, or start a new run."
    if not Path(path).is_file():
        raise DeviceKitError(f"There is no file {path}; expected a {kind} checkpoint. Check the path.")
    try:
        with zipfile.ZipFile(path) as archive:
            damaged = archive.testzip()  # torch.load does not compare checksums.
        state = None if damaged else torch.load(path, map_location=HOST, weights_only=True)
    except Exception as error:
        raise DeviceKitError(
            f"{path} is truncated or not a checkpoint ({type(error).__name__}); expected a {kind} checkpoint. {fix}"
        ) from error
    if damaged:
        raise DeviceKitError(f"{path} is damaged: the checksum of {damaged} is wrong. {fix}")
    found = state.get("kind") if isinstance(state, dict) else None
    if not isinstance(found, str) or found != kind:
        what = f"a {found} checkpoint" if isinstance(found, str) else "a torch file of another program"
        raise DeviceKitError(f"{path} is {what}, expected a {kind} checkpoint. {fix}")
    assert isinstance(state, dict)
    number = state.get("format_version")
    if type(number) is not int or not 1 <= number <= version:
        raise DeviceKitError(
            f"{path} has format version {number!r}, expected at most {version}. Open it with the release that wrote it."
        )
    return state


def _on_host(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return downloadable(value.detach()).to(HOST)
    if isinstance(value, TensorDictBase):
        value = value.to_dict()
    if isinstance(value, Mapping):
        result = copy.copy(value) if isinstance(value, dict) else {}  # A state dict's attributes hold its versions.
        result.update({key: _on_host(item) for key, item in value.items()})
        return result
    return type(value)(map(_on_host, value)) if type(value) in (list, tuple) else value
