"""Changes to attributes and dicts that can be undone exactly."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any
from unittest import mock


class Patches(ExitStack):
    """Undoes its changes, last first, when it is closed."""

    def set(self, owner: object, **values: object) -> None:
        """Set attributes of a module or class. One that was inherited is inherited again afterwards."""
        for name, value in values.items():
            self.enter_context(mock.patch.object(owner, name, value, create=True))

    def replace(self, owner: object, **values: object) -> None:
        """Like ``set``, but leave out the names that this release of ``owner`` lacks."""
        self.set(owner, **{name: value for name, value in values.items() if hasattr(owner, name)})

    def set_item(self, entries: dict[Any, Any], key: object, value: object) -> None:
        """Set an entry of a dict."""
        if key in entries:
            self.callback(entries.__setitem__, key, entries[key])
        else:
            self.callback(entries.pop, key, None)
        entries[key] = value
