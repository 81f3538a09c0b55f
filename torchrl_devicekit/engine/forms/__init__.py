"""The lean forms of transforms and of policies' modules. Importing a file here enters its forms in their table."""

from torchrl_devicekit.engine.forms import (
    actions,
    counters,
    distributions,
    dtypes,
    elementwise,
    joining,
    memory,
    modules,
    normalisers,
    recurrent,
    stock_casts,
    stock_envs,
)

__all__ = [
    "actions",
    "counters",
    "distributions",
    "dtypes",
    "elementwise",
    "joining",
    "memory",
    "modules",
    "normalisers",
    "recurrent",
    "stock_casts",
    "stock_envs",
]
