"""Training checkpoints that are written whole or not at all, and open on any device.

>>> import tempfile
>>> with tempfile.TemporaryDirectory() as folder:
...     save(f"{folder}/run.pt", {"frames": 1000}, kind="my-script", version=1)
...     load(f"{folder}/run.pt", kind="my-script", version=1)["frames"]
1000
"""

from __future__ import annotations

import os
import shutil
import uuid
import zipfile
from collections.abc import Mapping
from numbers import Real
from pathlib import Path
from typing import Any

import torch

from torchrl_devicekit.core.devices import HOST
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.state.values.tensors import copy_state, require_version

_HEADER = ("kind", "format_version")
_EXPECTED = "expected tensors, numbers, strings, lists and dicts. Save state dicts, and convert NumPy values."


def save(path: str | os.PathLike[str], state: Mapping[str, Any], *, kind: str, version: int) -> None:
    """Write a checkpoint, with its tensors on the host. If that fails or is interrupted, the old file stays whole.

    Args:
        path: The file to write. If it is a symbolic link, the file that it points to is written.
        state: Tensors, numbers and strings, in dicts and lists. State dicts qualify.
        kind: A name for the program whose file this is. :func:`load` refuses a file of another kind.
        version: The version of the layout of ``state``, from 1.

    Raises:
        DeviceKitError: If the file cannot be written, or if ``weights_only=True`` could not load ``state``.
    """
    if not isinstance(kind, str):
        raise DeviceKitError(f"kind is {kind!r:.60}, expected a string that names the program.")
    if type(version) is not int or version < 1:
        raise DeviceKitError(f"version is {version!r:.60}, expected an int of at least 1.")
    if not isinstance(state, Mapping):
        raise DeviceKitError(f"The state is a {type(state).__name__}, expected a dict. Put it in one.")
    if taken := [key for key in _HEADER if key in state]:
        raise DeviceKitError(f"The state has the key {taken[0]!r}, which the file's header uses. Rename it.")
    target = Path(os.path.realpath(path))
    if os.path.lexists(target) and not target.is_file():
        raise DeviceKitError(f"{path} is not a regular file, so a checkpoint cannot replace it. Name a file.")
    try:
        _replace(target, {"kind": kind, "format_version": version, **copy_state(state, HOST, share=True)})
    except DeviceKitError:
        raise
    except Exception as error:
        # torch's writer fails again as it closes, which hides the system's error behind its own.
        cause = next((e for e in (error, error.__context__) if isinstance(e, OSError)), None)
        if cause is None:
            raise DeviceKitError(f"The state cannot be saved ({error}); {_EXPECTED}") from error
        raise DeviceKitError(
            f"Could not write {path}: {cause.strerror or cause}. What was there is left as it is. "
            "Free some disk space, or name a place that can be written."
        ) from error


def load(path: str | os.PathLike[str], *, kind: str, version: int) -> dict[str, Any]:
    """Read a checkpoint that :func:`save` wrote, with its tensors on the host. It runs no code from the file.

    Args:
        path: The file to read.
        kind: The ``kind`` that the file must have been saved with.
        version: The newest ``version`` to accept.

    Returns:
        The saved state, with the file's ``"kind"`` and ``"format_version"`` added.

    Raises:
        DeviceKitError: If the file is missing, damaged, of another kind, or newer than ``version``.
    """
    if not isinstance(version, Real):
        raise DeviceKitError(f"version is {version!r:.60}, expected the number of the latest version to accept.")
    fix = "The file is left as it is. Name another checkpoint, or start a new run."
    if not Path(path).is_file():
        raise DeviceKitError(f"There is no file {path}; expected a {kind} checkpoint. Check the path.")
    try:
        with zipfile.ZipFile(path) as archive:
            damaged = archive.testzip()  # torch.load does not compare checksums.
        with open(path, "rb") as file:  # Given a name, torch.load chooses the format by its suffix.
            state = None if damaged else torch.load(file, map_location=HOST, weights_only=True)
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
    require_version(state.get("format_version"), version, str(path))
    return state


def _replace(path: Path, content: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name:.40}.{uuid.uuid4().hex}")
    try:
        with draft.open("wb") as file:
            torch.save(content, file)
            file.flush()
            os.fsync(file.fileno())
        _require_loadable(draft)
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _require_loadable(path: Path) -> None:
    if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(path):
        raise DeviceKitError(
            f"The state holds {', '.join(unsafe)}, which weights_only=True would not load; {_EXPECTED}"
        )
    # The names alone do not tell: the loader also refuses some things that are built of known ones.
    torch.load(path, map_location=HOST, weights_only=True, mmap=True)
