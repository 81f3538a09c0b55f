"""Whether this process is a child that stays on the host. Apart from ``devices``, so that it needs no torch."""

_host_only = False


def stay_on_host() -> None:
    """Make every device name mean the CPU from now on. Children call this, so one env function serves both sides."""
    global _host_only
    _host_only = True


def stays_on_host() -> bool:
    """Whether this process has called :func:`stay_on_host`."""
    return _host_only
