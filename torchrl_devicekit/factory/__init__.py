"""``make_env``, and which library an env is from."""

from torchrl_devicekit.compat.old_names import Placeholder
from torchrl_devicekit.factory.make import make_env

__all__ = ["make_env"]

# Pickles of the first release name this function, from the time when this package was a module.
_member = Placeholder
