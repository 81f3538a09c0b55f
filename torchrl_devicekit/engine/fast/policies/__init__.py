"""Fast paths for the modules of a policy."""

from torchrl_devicekit.engine.fast.policies import actions, distributions, modules, networks, recurrent  # noqa: F401
