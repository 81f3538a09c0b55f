"""Fast paths. Importing this package registers them all."""

from torchrl_devicekit.engine.fast import envs, policies, transforms  # noqa: F401
