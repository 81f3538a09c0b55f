"""The package's errors, and the fixes that several of them name."""

SPACE_FIX = "Correct the env's space or what it returns."
ACTION_FIX = "Make the policy produce what the env's action_spec describes."


class DeviceKitError(Exception):
    """Base of the package's errors. The message says what was found, what was expected and the fix."""


class WorkerError(DeviceKitError):
    """A worker raised an exception, whose traceback is in the message, or died."""
