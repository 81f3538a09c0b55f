"""The layers of a wrapped TorchRL env, and the count of its base env's steps."""

from __future__ import annotations

from torchrl.envs import EnvBase, TransformedEnv

#: The attribute in which a base env counts its steps and resets.
STEP_VERSION = "_step_version"


def list_layers(env: EnvBase) -> list[EnvBase]:
    """Return ``env`` and each env that it wraps, outermost first. The last one is the base env."""
    layers = [env]
    while isinstance(layers[-1], TransformedEnv):
        layers.append(layers[-1].base_env)
    return layers


def get_step_version(env: EnvBase) -> int:
    """Return a number that grows with each step or reset, by which a collector tells that others used its env."""
    return vars(list_layers(env)[-1]).get(STEP_VERSION, 0)


def advance_step_version(env: EnvBase) -> None:
    """Note that ``env`` is stepped or reset. The base env keeps the count, since all its wrappers share it."""
    state = vars(list_layers(env)[-1])
    state[STEP_VERSION] = state.get(STEP_VERSION, 0) + 1
