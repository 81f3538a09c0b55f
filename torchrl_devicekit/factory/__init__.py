"""``make_env``, and which library an env is from."""

from torchrl_devicekit.factory.make import make_env

__all__ = ["make_env"]
