"""The module and class names that earlier releases wrote into pickles, and what each resolves to now.

A transform that was pickled from an env refers to that env, and so its pickle names the env's internal classes. The
transform needs none of them, so they load as placeholders and are dropped. The transforms and specs themselves are
still where the releases had them.
"""

from __future__ import annotations

import importlib
import sys
from functools import partial
from types import ModuleType

_PACKAGE = __name__.partition(".")[0]

#: The modules that no longer exist. No new module may take one of these names.
OLD_MODULES = (
    *("attributes", "devices", "dtypes", "families", "flat", "host_env", "pickling", "transfer", "upstream"),
    *("dm_env", "dm_env.env", "vmas", "vmas.env", "env.members", "testing.streams", "gym", "pettingzoo"),
    *(f"gym.{name}" for name in ("arrays", "env", "info", "layout", "leaves", "masks", "open", "parallel", "rewards")),
    *(f"gym.{name}" for name in ("schema", "shared", "sources", "stock", "upstream", "vector", "wrappers")),
    *(f"gym.vector.{name}" for name in ("asynchronous", "atari", "driver", "envpool", "source", "sync", "wrappers")),
    *(f"pettingzoo.{name}" for name in ("arrays", "env", "game", "groups", "pool", "table")),
)

#: The names in those modules that need more than a ``Placeholder``, each with the module and name of its replacement.
_REPLACEMENTS = {
    "gym.env.GymnasiumEnv": ("compat.old_env", "OldBaseEnv"),
    "pettingzoo.env.PettingZooEnv": ("compat.old_env", "OldBaseEnv"),
    "vmas.env.VmasEnv": ("compat.old_env", "OldBaseEnv"),
    # A stock DeviceCastTransform keeps its device's synchronize function, and calls it at each step.
    "testing.streams.synchronize": ("testing.device.streams", "synchronize"),
}


class Placeholder:
    """Loads in place of a class or a function that no longer exists, and ignores whatever the pickle gives it."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass

    def __getattr__(self, name: str) -> type[Placeholder]:
        # Pickle restores a bound method with getattr, and a Gymnasium vector env closes its sub-envs when it is freed.
        return _resolve_placeholder(name)


def register_old_modules() -> None:
    """Enter each old module in ``sys.modules``, where pickle looks for it. This imports nothing."""
    for name in OLD_MODULES:
        module = ModuleType(f"{_PACKAGE}.{name}", "A module of an earlier release, kept so that its pickles load.")
        vars(module)["__getattr__"] = partial(_resolve, name)
        sys.modules.setdefault(module.__name__, module)


def _resolve(module: str, name: str) -> object:
    if replacement := _REPLACEMENTS.get(f"{module}.{name}"):
        return getattr(importlib.import_module(f"{_PACKAGE}.{replacement[0]}"), replacement[1])
    return _resolve_placeholder(name)


def _resolve_placeholder(name: str) -> type[Placeholder]:
    if name.startswith("__"):  # Tools such as inspect probe every module and object for special names.
        raise AttributeError(name)
    return Placeholder
