"""The package's errors."""


class DeviceKitError(Exception):
    """Base of the package's errors. The message says what was found, what was expected and the fix."""
