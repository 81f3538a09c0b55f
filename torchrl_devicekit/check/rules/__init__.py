"""The checker's rules. Each is one function, which registers itself for a type of event when its module loads."""

from torchrl_devicekit.check.rules import crashes, data, modules, sharing, spaces, specs, stored  # noqa: F401
from torchrl_devicekit.check.rules.registry import RULES, apply_rules

__all__ = ["RULES", "apply_rules"]
