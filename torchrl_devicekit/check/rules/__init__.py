"""The rules. Each is one function, registered in ``table`` for one type of event when its module loads."""

from torchrl_devicekit.check.rules import (  # noqa: F401
    actions,
    crashes,
    data,
    normalisers,
    placement,
    precision,
    sharing,
    spaces,
    specs,
    stored,
)
from torchrl_devicekit.check.rules.table import RULES, apply

__all__ = ["RULES", "apply"]
