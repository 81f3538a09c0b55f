"""Carries Gymnasium's registry to a child, which would otherwise know only the ids that its imports register."""

from __future__ import annotations

import contextlib
import copy
import functools
import pickle
import sys
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from torchrl_devicekit.processes import pickling


def dump_registry() -> dict[str, bytes]:
    """Pickle each id's spec by itself. One that cannot be pickled is left out, and so cannot harm the others."""
    specs = {}
    for name, spec in getattr(sys.modules.get("gymnasium"), "registry", {}).items():
        with contextlib.suppress(Exception):
            spec = copy.copy(spec)
            for field in ("entry_point", "vector_entry_point"):
                if callable(getattr(spec, field)):
                    setattr(spec, field, _LazyEntryPoint(getattr(spec, field)))
            specs[name] = pickling.dumps(spec)
    return specs


def load_registry(specs: Mapping[str, bytes]) -> None:
    """Register what :func:`dump_registry` gave in another process."""
    if specs:
        import gymnasium

        # A package such as ale_py registers its ids once more when the child imports it for one of them.
        warnings.filterwarnings("ignore", ".*Overriding environment .* already in registry")
        for name, spec in specs.items():
            with contextlib.suppress(Exception):
                gymnasium.registry[name] = pickle.loads(spec)


class _LazyEntryPoint:
    """An env's class or function that stays pickled until it is used, so that a child imports only what it needs."""

    def __init__(self, entry_point: Callable[..., object]) -> None:
        self._pickled = pickling.dumps(entry_point)

    def __getstate__(self) -> dict[str, bytes]:
        return {"_pickled": self._pickled}

    def __call__(self, **kwargs: object) -> object:
        return self._entry_point(**kwargs)

    @property
    def metadata(self) -> object:
        """What ``gymnasium.make`` reads the render modes from."""
        return self._entry_point.metadata

    @functools.cached_property
    def _entry_point(self) -> Any:
        return pickle.loads(self._pickled)
