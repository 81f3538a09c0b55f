"""Training checkpoints that are written whole or not at all, and open on any device.

>>> import tempfile
>>> policy = torch.nn.Linear(3, 1)
>>> with tempfile.TemporaryDirectory() as folder:
...     save(f"{folder}/run.pt", {"policy": policy, "frames": 1000}, kind="my-script", version=1)
...     load(f"{folder}/run.pt", kind="my-script", version=1, into={"policy": policy})["frames"]
1000
"""

from __future__ import annotations

import contextlib
import io
import os
import shutil
import sys
import uuid
import zipfile
from collections.abc import Mapping
from numbers import Real
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch.utils.serialization import config

from torchrl_devicekit.core.devices import HOST
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.state.values.tensors import copy_state, require_version
from torchrl_devicekit.training.parts import restore_parts, save_parts

_DRAFT = ".devicekit-draft"
_HEADER = ("kind", "format_version")


def save(path: str | os.PathLike[str], state: Mapping[str, Any], *, kind: str, version: int) -> None:
    """Write a checkpoint, with its tensors on the host. If that fails or is interrupted, the old file stays whole.

    Args:
        path: The file to write. If it is a symbolic link, the file that it points to is written.
        state: Tensors, numbers, strings and objects that have a ``state_dict``, in dicts and lists. A stock replay
            buffer over a tensor storage is saved as its rows in use. NumPy's scalars become numbers, and a TensorDict
            becomes a dict.
        kind: A name for the program whose file this is. :func:`load` refuses a file of another kind.
        version: The version of the layout of ``state``, from 1.

    Raises:
        DeviceKitError: If the file cannot be written, or if ``weights_only=True`` could not load an entry. The
            error names that entry.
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
    content = save_parts({"kind": kind, "format_version": version, **state})
    try:
        _replace(target, copy_state(content, HOST, share=True))
    except Exception as error:
        # torch's writer fails again as it closes, which hides the system's error behind its own.
        if cause := next((e for e in (error, error.__context__) if isinstance(e, OSError)), None):
            raise DeviceKitError(
                f"Could not write {path}: {cause.strerror or cause}. What was there is left as it is. "
                "Free some disk space, or name a place that can be written."
            ) from error
        raise DeviceKitError(
            f"{_describe_unloadable(content, 'state')}, cannot be saved so that weights_only=True loads it; expected "
            "tensors, numbers, strings, lists, dicts and objects that have a state_dict. Convert it, or leave it out."
        ) from error


def load(
    path: str | os.PathLike[str], *, kind: str, version: int, into: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Read a checkpoint that :func:`save` wrote, with its tensors on the host. It runs no code from the file.

    Args:
        path: The file to read.
        kind: The ``kind`` that the file must have been saved with.
        version: The newest ``version`` to accept.
        into: Objects and tensors to restore in place, each on its own device, under the keys that they were saved
            with. A ``GlobalRNGState`` is restored last, and without the state of a device that this machine lacks.

    Returns:
        The saved state, with the file's ``"kind"`` and ``"format_version"`` added.

    Raises:
        DeviceKitError: If the file is missing, damaged, of another kind, or newer than ``version``. Also if it lacks
            a part of ``into``, or one does not fit; all the objects then keep their state, but for lazy modules.
    """
    if not isinstance(version, Real):
        raise DeviceKitError(f"version is {version!r:.60}, expected the number of the latest version to accept.")
    if not isinstance(into, Mapping | None):
        raise DeviceKitError(f"into is a {type(into).__name__}, expected a dict of objects. Put it in one.")
    fix = "The file is left as it is. Name another checkpoint, or start a new run."
    if not Path(path).is_file():
        raise DeviceKitError(f"There is no file {path}; expected a {kind} checkpoint. Check the path.")
    try:
        with zipfile.ZipFile(path) as archive:
            # torch.load does not compare checksums, and torch.save can be told to write none.
            damaged = archive.testzip() if any(entry.CRC for entry in archive.infolist()) else None
        with open(path, "rb") as file:  # Given a name, torch.load chooses the format by its suffix.
            state = None if damaged else torch.load(file, map_location=HOST, weights_only=True, mmap=False)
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
    if into:
        restore_parts(into, state, path)
    return state


def _replace(path: Path, content: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    for left in path.parent.glob(f".*{_DRAFT}"):
        with contextlib.suppress(OSError), left.open("r+b") as other:
            if _lock(other, wait=False):
                left.unlink()
    draft = path.with_name(f".{path.name:.40}.{uuid.uuid4().hex}{_DRAFT}")
    try:
        with draft.open("wb") as file, config.patch("save.compute_crc32", True):  # type: ignore[attr-defined]
            _lock(file, wait=True)  # It tells other saves to leave the draft alone, and ends with the process.
            if not draft.exists():  # Another save has removed it before it was locked.
                return _replace(path, content)
            torch.save(content, file)
            file.flush()
            os.fsync(file.fileno())
            torch.load(draft, map_location=HOST, weights_only=True, mmap=True)  # Raises if load would.
            if path.exists():
                shutil.copymode(path, draft)
            if sys.platform == "win32":  # It renames no open file.
                file.close()
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _lock(file: BinaryIO, wait: bool) -> bool:
    """Lock a file until it is closed, and return whether that worked. Windows and some file systems have no locks."""
    with contextlib.suppress(ImportError, OSError):
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


def _describe_unloadable(value: object, name: str) -> str:
    """Return the name and the type of the innermost entry that cannot be saved and loaded again."""
    entries = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, (list, tuple)) else ()
    for key, entry in entries:
        try:
            torch.save(copy_state(entry, HOST, share=True), file := io.BytesIO())
            file.seek(0)
            torch.load(file, weights_only=True, mmap=False)
        except Exception:
            return _describe_unloadable(entry, f"{name}[{key!r}]")
    return f"{name}, a {type(value).__module__}.{type(value).__name__}"
