"""What the learner sends its workers with each batch: the policy, and the attributes of its env's transforms."""

from __future__ import annotations

from typing import Any

from torchrl.envs import EnvBase, Transform

from torchrl_devicekit.collect import env_parts
from torchrl_devicekit.collect.workers import graph, statistics
from torchrl_devicekit.collect.workers.host_pickle import HostPickle
from torchrl_devicekit.compat import torchrl_compat
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.libs.gymnasium import GymnasiumEnv
from torchrl_devicekit.transforms.chain import leaf_specs


def transforms_of(env: EnvBase) -> list[Transform]:
    """All but the cast."""
    return [transform for side in env_parts.sides(env) for transform in side]


def shared_parts(env: EnvBase) -> dict[Any, Any]:
    """What each process has its own of. A policy that holds its env's action spec expects to see its mask change."""
    layers = env_parts.layers(env)
    base = layers[0].base_env
    parts: dict[Any, Any] = {"base": base, **dict(enumerate(transforms_of(env)))}
    for depth, layer in enumerate(layers):
        parts.update({("env", depth): layer, ("specs", depth): layer.full_action_spec})
        parts.update({("spec", depth, key): spec for key, spec in leaf_specs(layer.full_action_spec).items()})
    simulators = base.gym_env if isinstance(base, GymnasiumEnv) else None
    for index, simulator in enumerate(simulators if isinstance(simulators, list) else [simulators]):
        if simulator is not None:
            parts.update({("simulator", index): simulator, ("unwrapped", index): simulator.unwrapped})
    return parts


class Sender:
    """Packs ``(policy, attributes of each transform, the env's parameters)``, or says what cannot be sent."""

    def __init__(self, env: EnvBase) -> None:
        self._env, self._transforms = env, transforms_of(env)
        self._generators: list[Any] = []
        #: What each worker makes for itself, such as a lock.
        self._private = [
            {name: value for name, value in _attributes(transform).items() if self._failure(value)}
            if self._failure(_attributes(transform))
            else {}
            for transform in self._transforms
        ]

    def pack(self, policy: Any) -> HostPickle:
        """As all is now."""
        now = transforms_of(self._env)
        for transform in [t for t in now + self._transforms if sum(t is other for other in now + self._transforms) < 2]:
            raise _unreachable(transform, "has been added to the env or taken from it since the workers started")
        attributes = [_attributes(transform) for transform in now]
        for transform, own, private in zip(now, attributes, self._private, strict=True):
            for name, value in private.items():
                if own.pop(name, None) is not value:
                    raise _unreachable(transform, f"has a new {name!r}, which cannot be pickled")
        try:
            value = policy, attributes, list(self._env.parameters())
            return HostPickle(value, shared_parts(self._env), self._generators)
        except Exception as error:
            for transform, own in zip(now, attributes, strict=True):
                if failure := self._failure(own):
                    raise _unreachable(transform, f"has come to hold what cannot be pickled ({failure})") from error
            raise unsendable("policy", error) from error

    def _failure(self, value: Any) -> Exception | None:
        try:
            HostPickle(value, shared_parts(self._env))
        except Exception as error:
            return error
        return None


def unsendable(what: str, error: Exception) -> DeviceKitError:
    """The error for what cannot be pickled."""
    return DeviceKitError(
        f"The {what} cannot be sent to a worker ({error}). Keep open files, locks and the like out of it."
    )


def _attributes(transform: Transform) -> dict[str, Any]:
    content = graph.slots(transform).items()
    return {
        n: value for n, value in content if n != torchrl_compat.HOLDER and not statistics.is_statistic(transform, n)
    }


def _unreachable(transform: Transform, what: str) -> DeviceKitError:
    return DeviceKitError(
        f"{type(transform).__name__} {what}, so the workers cannot follow. "
        "Make the change in the env function, and make a new collector."
    )
