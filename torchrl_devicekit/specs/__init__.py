"""Pure spec conversion. Specs are values here: nothing changes its input."""

from torchrl_devicekit.specs.convert import map_spec, move_spec, retype, safe_spec
from torchrl_devicekit.specs.spaces import spec_from_space

__all__ = ["map_spec", "move_spec", "retype", "safe_spec", "spec_from_space"]
