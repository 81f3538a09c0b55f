"""Finds the user's own lines in a stack, so that a fault or a transfer is blamed on them."""

from __future__ import annotations

import os
import sys
import traceback
from types import FrameType

_LIBRARIES = frozenset({"torch", "tensordict", "torchrl", "torchrl_devicekit", "gymnasium", "numpy", "pyvers"})
_DEVICE = "torchrl_devicekit.testing.device."
# The last four only pass calls on, between frames of the others.
_TENSOR_LIBRARIES = ("torch.", "tensordict.", "torchrl.", _DEVICE, "pyvers.", "copy.", "contextlib.", "threading.")
# Not sys.base_prefix, which under Homebrew is a link to where the files are.
_STANDARD_LIBRARY = (os.path.dirname(traceback.__file__), "<frozen")

#: Frames with their line numbers, innermost first.
Stack = list[tuple[FrameType, int]]


def is_user_code(module: str | None, filename: str) -> bool:
    """Whether code belongs neither to the standard library nor to torch, TorchRL, this package or the like."""
    package = (module or "").partition(".")[0]
    # A user's file may be named like a module of the standard library, such as ``test`` or ``code``.
    standard = package in sys.stdlib_module_names and filename.startswith(_STANDARD_LIBRARY)
    return package not in _LIBRARIES and not standard


def list_frames(error: BaseException) -> Stack:
    """Return the frames that ``error`` passed through, after those of its cause."""
    frames = list(traceback.walk_tb(error.__traceback__))[::-1]
    return frames if error.__cause__ in (None, error) else [*list_frames(error.__cause__), *frames]


def select_user_frames(stack: Stack) -> Stack:
    """Return the user's frames, with those of installed packages last."""
    frames = [entry for entry in stack if is_user_code(entry[0].f_globals.get("__name__"), entry[0].f_code.co_filename)]
    return sorted(frames, key=lambda entry: "site-packages" in entry[0].f_code.co_filename)


def find_user_line(stack: Stack) -> str | None:
    """Return the user's innermost ``file:line`` in a stack."""
    return next((f"{frame.f_code.co_filename}:{line}" for frame, line in select_user_frames(stack)), None)


def find_running_line(innermost: FrameType | None = None) -> str:
    """Return the user's running ``file:line``, from ``innermost`` outward. Without one, return the caller's."""
    innermost = innermost or sys._getframe(1)
    # A pool's thread has only the standard library below a job of TorchRL's, such as a replay buffer's prefetch.
    frames = list_frames_to_caller(innermost)
    caller = next((frame for frame in reversed(frames) if not _is_standard(frame)), frames[-1])
    return find_user_line(list(traceback.walk_stack(innermost))) or f"{caller.f_code.co_filename}:{caller.f_lineno}"


def find_profiled_line() -> tuple[str, int, str]:
    """Return the user's innermost file, line and function. In a thread that runs none, those of torch's caller."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    found = (frame for frame in frames if is_user_code(frame.f_globals.get("__name__"), frame.f_code.co_filename))
    frame = next(found, None) or list_frames_to_caller()[-1]
    return frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name


def list_frames_to_caller(innermost: FrameType | None = None) -> list[FrameType]:
    """Return the stack out to the first frame that is not torch's, TensorDict's, TorchRL's or this device's."""
    frames = [innermost or sys._getframe(1)]
    while (outer := frames[-1].f_back) is not None and _get_module(frames[-1]).startswith(_TENSOR_LIBRARIES):
        frames.append(outer)
    return frames


def caller_chose_non_blocking() -> bool:
    """Whether the running non-blocking copy is the caller's choice, not one that TensorDict or TorchRL made."""
    called = list_frames_to_caller()[-2]
    if _get_module(called).startswith("tensordict."):
        names = called.f_locals
        return names.get("non_blocking", names.get("kwargs", {}).get("non_blocking")) is True
    return not _get_module(called).startswith("torchrl.")


def called_by_autograd() -> bool:
    """Whether the running kernel serves one of torch's own derivatives, and not a hook or a custom function."""
    outer = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if not _get_module(frame).startswith(_DEVICE))
    return _get_module(next(outer)).startswith("torch.autograd.")


def is_prefetching(innermost: FrameType) -> bool:
    """Whether a thread's stack is that of a replay buffer's ``prefetch``: a pool's job, which calls its ``_sample``."""
    frames = [frame for frame, _ in traceback.walk_stack(innermost)]
    names = [frame.f_code.co_name for frame in frames if _get_module(frame).startswith("torchrl.data.replay_buffers.")]
    in_pool = any(_get_module(frame) == "concurrent.futures.thread." for frame in frames)
    # Any other caller comes through the buffer's ``sample``.
    return in_pool and "_sample" in names and "sample" not in names[names.index("_sample") :]


def _is_standard(frame: FrameType) -> bool:
    return _get_module(frame).partition(".")[0] in sys.stdlib_module_names


def _get_module(frame: FrameType) -> str:
    return f"{frame.f_globals.get('__name__')}."
