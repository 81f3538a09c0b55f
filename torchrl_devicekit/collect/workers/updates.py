"""The update that the learner sends its workers with each batch: the policy, and the attributes of its transforms."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from torch import nn
from torchrl.envs import EnvBase, Transform

from torchrl_devicekit.collect.contents import read_contents
from torchrl_devicekit.collect.workers.generators import Generator
from torchrl_devicekit.collect.workers.host_pickle import HostPickle
from torchrl_devicekit.compat.torchrl_compat import HOLDER, Policy
from torchrl_devicekit.env import wrapped
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.libs.gymnasium.env import GymnasiumEnv
from torchrl_devicekit.state import statistics
from torchrl_devicekit.transforms.chain import flatten_specs


class Update(NamedTuple):
    """What the workers follow of the learner."""

    policy: Policy | None
    #: The modules that the policy is, or holds in other ways.
    networks: list[nn.Module]
    #: Those of each of :func:`list_transforms`.
    attributes: list[dict[str, object]]
    env_parameters: list[nn.Parameter]


class UpdatePickler:
    """Pickles an :class:`Update` from the learner's env, or says what cannot be sent."""

    def __init__(self, env: EnvBase) -> None:
        self._env, self._transforms = env, list_transforms(env)
        self._generators: list[Generator] = []
        #: Each transform's attributes that cannot be pickled, such as a lock. A worker's env function makes its own.
        self._unsent = [self._find_unpicklable(_read_attributes(transform)) for transform in self._transforms]

    def dump(self, policy: Policy | None, networks: list[nn.Module]) -> HostPickle:
        """The policy and the transforms as they are now."""
        transforms = list_transforms(self._env)
        both = transforms + self._transforms
        for transform in both:
            if sum(transform is other for other in both) < 2:
                raise _make_follow_error(
                    transform, "has been added to the env or taken from it since the workers started"
                )
        attributes = [_read_attributes(transform) for transform in transforms]
        for transform, sent, unsent in zip(transforms, attributes, self._unsent, strict=True):
            for name, value in unsent.items():
                if sent.pop(name, None) is not value:
                    raise _make_follow_error(transform, f"has a new {name!r}, which cannot be pickled")
        try:
            update = Update(policy, networks, attributes, list(self._env.parameters()))
            return HostPickle(update, find_shared_objects(self._env), self._generators)
        except Exception as error:
            for transform, sent in zip(transforms, attributes, strict=True):
                if failure := self._try_pickling(sent):
                    raise _make_follow_error(
                        transform, f"has come to hold what cannot be pickled ({failure})"
                    ) from error
            raise make_send_error("policy", error) from error

    def _find_unpicklable(self, attributes: dict[str, object]) -> dict[str, object]:
        if self._try_pickling(attributes) is None:
            return {}
        return {name: value for name, value in attributes.items() if self._try_pickling(value)}

    def _try_pickling(self, value: object) -> Exception | None:
        try:
            HostPickle(value, find_shared_objects(self._env))
        except Exception as error:
            return error
        return None


def list_transforms(env: EnvBase) -> list[Transform]:
    """All transforms but the ``DeviceCast``."""
    return [transform for side in wrapped.list_sides(env) for transform in side]


def find_shared_objects(env: EnvBase) -> dict[Hashable, object]:
    """The env's parts, under names that are the same in each process. In a worker's replica they are the worker's.

    For example, a policy that holds its env's action spec must see the mask that the worker's ``ActionMask`` sets.
    """
    layers = wrapped.list_outer_layers(env)[::-1]
    base = layers[0].base_env
    shared: dict[Hashable, object] = {"base": base}
    shared.update(enumerate(list_transforms(env)))
    for depth, layer in enumerate(layers):
        shared.update({("env", depth): layer, ("specs", depth): layer.full_action_spec})
        shared.update({("spec", depth, key): spec for key, spec in flatten_specs(layer.full_action_spec).items()})
    gym_envs = base.gym_env if isinstance(base, GymnasiumEnv) else None
    for index, gym_env in enumerate(gym_envs if isinstance(gym_envs, list) else [gym_envs]):
        if gym_env is not None:
            shared.update({("gym_env", index): gym_env, ("unwrapped", index): gym_env.unwrapped})
    return shared


def make_send_error(what: str, error: Exception) -> DeviceKitError:
    """The error for a policy or an env function that cannot be pickled."""
    return DeviceKitError(
        f"The {what} cannot be sent to a worker ({error}). Keep open files, locks and the like out of it."
    )


def _read_attributes(transform: Transform) -> dict[str, object]:
    slots = read_contents(transform, with_hooks=True).items()
    return {name: value for name, value in slots if name != HOLDER and not statistics.is_statistic(transform, name)}


def _make_follow_error(transform: Transform, what: str) -> DeviceKitError:
    return DeviceKitError(
        f"{type(transform).__name__} {what}, so the workers cannot follow. "
        "Make the change in the env function, and make a new collector."
    )
