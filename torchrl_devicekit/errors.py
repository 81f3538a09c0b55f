"""The package's errors, their codes, and the fixes that several of them name."""

from __future__ import annotations

from typing import Literal

SPACE_FIX = "Correct the env's space or what it returns."
ACTION_FIX = "Make the policy produce what the env's action_spec describes."

#: The kinds of error that a program can tell apart without reading the message.
Code = Literal[
    "absent-device",  # The machine lacks the device that was named.
    "bad-action",  # An action is missing, NaN, or outside its spec.
    "bad-key",  # A key is unknown, reserved or taken.
    "bad-space",  # A space or spec cannot be carried.
    "bad-value",  # A value lacks the dtype, shape, parts or range that was declared for it.
    "gym-api",  # An env's reset or step does not return what Gymnasium's do.
    "not-an-env",  # What was passed is no env of a library that the package knows.
    "not-simulated",  # The simulated device cannot imitate this.
    "overflow",  # A value is too large for the dtype that it must take.
    "refused",  # A call or an env cannot be served, for a reason that has no code of its own.
    "unsupported-dtype",  # The device cannot hold a dtype.
    "worker-failed",  # A worker process has died or raised.
    # The simulated device sets these, also on the errors of PyTorch's that it imitates.
    "float64",
    "missing-operator",
    "numpy-on-device",
    "operand-dtype",
    "thread-race",
    "unsafe-copy",
    "unshareable",
    "unsupported-operation",
    "wrong-device",
]


class DeviceKitError(Exception):
    """Base of the package's errors. The message says what was found, what was expected and the fix.

    Args:
        message: The text of the error.
        *args: Further arguments of ``Exception``.
        code: The kind of error, for programs that tell errors apart. The default is ``"refused"``.
        key: The tensordict key that the error is about, or ``None``.

    Example:
        >>> DeviceKitError("'reward' holds 1e+39, which overflows float32.", code="overflow", key="reward").code
        'overflow'
    """

    code: Code = "refused"

    def __init__(
        self, message: str = "", *args: object, code: Code | None = None, key: str | tuple[str, ...] | None = None
    ) -> None:
        super().__init__(message, *args)
        self.code, self.key = code or self.code, key


class StateError(DeviceKitError, RuntimeError):
    """A saved state does not fit. It is a ``RuntimeError`` too, since torch's ``load_state_dict`` raises those."""


class WorkerError(DeviceKitError):
    """A worker raised an exception, whose traceback is in the message, or died."""

    code: Code = "worker-failed"
