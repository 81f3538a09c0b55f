"""The module and class names that earlier releases wrote into pickles, and what each resolves to now.

A transform that was pickled from an env refers to that env, and so its pickle names the env's internal classes. Those
that have only moved load from their new module. The transform needs none of them, so the rest load as placeholders. The
transforms and specs themselves are still where the releases had them.
"""

from __future__ import annotations

import importlib
import sys
from functools import partial
from types import ModuleType

_PACKAGE = __name__.partition(".")[0]

#: The modules whose contents are now in another, by the same names.
_MOVED_MODULES = {
    **{f"libs.gymnasium.vector.{name}": "libs.gymnasium.vector.driver" for name in ("asynchronous", "atari", "sync")},
    "env.lending": "stock.lending",
    "env.outer": "stock.outer",
    "env.own_sampler": "env.sampling",
    "env.sub_envs": "state.sub_envs",
    "libs.common.episode_log": "libs.common.logged",
    "libs.common.lasting_state": "state.simulators.lasting_state",
    "libs.gymnasium.logged": "libs.common.logged",
    # A stock DeviceCastTransform keeps its device's synchronize function, and calls it at each step.
    "testing.streams": "testing.device.streams",
}

#: The modules that no longer exist. No new module may take one of these names.
OLD_MODULES = (
    *_MOVED_MODULES,
    *("attributes", "devices", "dtypes", "families", "flat", "host_env", "pickling", "transfer", "upstream"),
    *("dm_env", "dm_env.env", "vmas", "vmas.env", "env.members", "gym", "pettingzoo"),
    *(f"gym.{name}" for name in ("arrays", "env", "info", "layout", "leaves", "masks", "open", "parallel", "rewards")),
    *(f"gym.{name}" for name in ("schema", "shared", "sources", "stock", "upstream", "vector", "wrappers")),
    *(f"gym.vector.{name}" for name in ("asynchronous", "atari", "driver", "envpool", "source", "sync", "wrappers")),
    *(f"pettingzoo.{name}" for name in ("arrays", "env", "game", "groups", "pool", "table")),
)

#: The base envs in those modules, whose specs a stock transform still reads.
_OLD_BASE_ENVS = ("gym.env.GymnasiumEnv", "pettingzoo.env.PettingZooEnv", "vmas.env.VmasEnv")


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
    placeholder = _resolve_placeholder(name)
    if f"{module}.{name}" in _OLD_BASE_ENVS:
        return importlib.import_module(f"{_PACKAGE}.compat.old_env").OldBaseEnv
    if module in _MOVED_MODULES:
        return getattr(importlib.import_module(f"{_PACKAGE}.{_MOVED_MODULES[module]}"), name, placeholder)
    return placeholder


def _resolve_placeholder(name: str) -> type[Placeholder]:
    if name.startswith("__"):  # Tools such as inspect probe every module and object for special names.
        raise AttributeError(name)
    return Placeholder
