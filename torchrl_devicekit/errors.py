"""The package's errors."""


class DeviceKitError(Exception):
    """Base of the package's errors. The message says what was found, what was expected and the fix."""


class WorkerError(DeviceKitError):
    """A worker raised an exception, whose traceback is in the message, or died."""
