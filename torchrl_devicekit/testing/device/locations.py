"""Which frames of a stack are the user's."""

from __future__ import annotations

import os
import sys
import traceback
from types import FrameType

_LIBRARIES = frozenset({"torch", "tensordict", "torchrl", "torchrl_devicekit", "gymnasium", "numpy", "pyvers"})
_DEVICE = "torchrl_devicekit.testing.device."
# The last four only pass calls on, between frames of the others.
_TENSOR_LIBRARIES = (
    *("torch.", "tensordict.", "torchrl.", _DEVICE),
    *("pyvers.", "copy.", "contextlib.", "threading."),
)

# Not sys.base_prefix, which under Homebrew is a link to where the files are.
_STANDARD_LIBRARY = (os.path.dirname(traceback.__file__), "<frozen")

#: Frames with their line numbers, innermost first.
Stack = list[tuple[FrameType, int]]


def is_users(module: str | None, filename: str) -> bool:
    """Whether code is neither the standard library's nor that of a library which stands between a user and torch."""
    package = (module or "").partition(".")[0]
    # A user's file may be named like a module of the standard library, such as ``test`` or ``code``.
    standard = package in sys.stdlib_module_names and filename.startswith(_STANDARD_LIBRARY)
    return package not in _LIBRARIES and not standard


def stack_of(error: BaseException) -> Stack:
    """The frames that ``error`` passed through, and before them those of its cause."""
    frames = list(traceback.walk_tb(error.__traceback__))[::-1]
    return frames if error.__cause__ in (None, error) else [*stack_of(error.__cause__), *frames]


def users_frames(stack: Stack) -> Stack:
    """The user's frames, with those of installed packages last."""
    frames = [entry for entry in stack if is_users(entry[0].f_globals.get("__name__"), entry[0].f_code.co_filename)]
    return sorted(frames, key=lambda entry: "site-packages" in entry[0].f_code.co_filename)


def line_of(stack: Stack) -> str | None:
    """The user's ``file:line`` in a stack."""
    return next((f"{frame.f_code.co_filename}:{line}" for frame, line in users_frames(stack)), None)


def running_line(innermost: FrameType | None = None) -> str:
    """The user's ``file:line`` in this thread or from ``innermost`` outward; if there is none, the caller's."""
    innermost = innermost or sys._getframe(1)
    # A pool's thread has only the standard library below a job of TorchRL's, such as a replay buffer's prefetch.
    frames = frames_to_caller(innermost)
    caller = next((frame for frame in reversed(frames) if not _is_standard(frame)), frames[-1])
    return line_of(list(traceback.walk_stack(innermost))) or f"{caller.f_code.co_filename}:{caller.f_lineno}"


def frames_to_caller(innermost: FrameType | None = None) -> list[FrameType]:
    """The stack outward to the first frame that is not torch's, TensorDict's, TorchRL's or the simulator's."""
    frames = [innermost or sys._getframe(1)]
    while (outer := frames[-1].f_back) is not None and _module(frames[-1]).startswith(_TENSOR_LIBRARIES):
        frames.append(outer)
    return frames


def caller_chose_non_blocking() -> bool:
    """Whether the running non-blocking copy is the caller's choice, not one that TensorDict or TorchRL made."""
    called = frames_to_caller()[-2]
    if _module(called).startswith("tensordict."):
        names = called.f_locals
        return names.get("non_blocking", names.get("kwargs", {}).get("non_blocking")) is True
    return not _module(called).startswith("torchrl.")


def called_by_autograd() -> bool:
    """Whether the running kernel serves one of torch's own derivatives, and not a hook or a custom function."""
    outer = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if not _module(frame).startswith(_DEVICE))
    return _module(next(outer)).startswith("torch.autograd.")


def _is_standard(frame: FrameType) -> bool:
    return _module(frame).partition(".")[0] in sys.stdlib_module_names


def _module(frame: FrameType) -> str:
    return f"{frame.f_globals.get('__name__')}."
