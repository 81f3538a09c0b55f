"""The lean forms of transforms and of policies' modules. Importing a file here enters its forms in their table."""

from torchrl_devicekit.engine.forms import counters, dtypes, elementwise, memory, modules, normalisers

__all__ = ["counters", "dtypes", "elementwise", "memory", "modules", "normalisers"]
