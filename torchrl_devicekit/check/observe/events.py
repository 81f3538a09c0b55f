"""The events that the runner emits. Each rule is registered for one or more of these types.

In an event, ``values`` are the env's or the policy's own tensors, and ``copies`` are NumPy copies of them, taken when
they were produced. A ``location`` is the user's ``file:line`` to blame.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from gymnasium import Space
from torchrl.data import Binary, Bounded, Categorical, MultiCategorical, NonTensor, OneHot, TensorSpec
from torchrl.envs import EnvBase, Transform

from torchrl_devicekit.check.observe.definitions import locate_definition
from torchrl_devicekit.check.observe.gym_values import SpaceMismatch
from torchrl_devicekit.check.observe.structure import Branch, unwrap
from torchrl_devicekit.check.observe.writes import WriteLog
from torchrl_devicekit.core.arrays import Array, Arrays
from torchrl_devicekit.core.dtypes import to_array
from torchrl_devicekit.core.keys import Key
from torchrl_devicekit.transforms.chain import flatten_specs

#: Hands an event to its rules.
Emit = Callable[[object], None]
#: The method of a TorchRL env that produced some data.
EnvMethod = Literal["_reset", "_step"]
Tensors = dict[Key, torch.Tensor]


class Run:
    """An env with its leaf specs, their bounds and its transforms' writes. ``sampled`` means there is no policy."""

    def __init__(self, env: EnvBase, device: torch.device, writes: WriteLog, sampled: bool) -> None:
        self.env, self.device, self.writes, self.sampled = env, device, writes, sampled
        self.observations = _find_tensor_specs(env.full_observation_spec, env.full_done_spec)
        self.outputs = {**self.observations, **_find_tensor_specs(env.full_reward_spec)}
        self.actions = _find_tensor_specs(env.full_action_spec)
        self.known = {*flatten_specs(env.full_observation_spec, env.full_state_spec), *self.outputs, *self.actions}
        self.bounds = {key: _download_bounds(spec) for key, spec in {**self.outputs, **self.actions}.items()}

    def blame(self, hook: str, culprit: Transform | None) -> dict[str, Any]:
        """Return a finding's ``transform`` and ``location``: the culprit, or else the base env's method ``hook``."""
        location = locate_definition(unwrap(self.env)[0], (hook,)) if culprit is None else None
        return {"transform": culprit, "location": location}


def _find_tensor_specs(*composites: TensorSpec) -> dict[Key, TensorSpec]:
    specs = flatten_specs(*composites)
    return {key: spec for key, spec in specs.items() if not isinstance(spec, NonTensor) and spec.dtype is not None}


def _download_bounds(spec: TensorSpec) -> tuple[Array, Array] | None:
    """Return a spec's bounds as arrays. The spec's own ``is_in`` would wait for the device at every step."""
    if isinstance(spec, Bounded):
        return to_array(spec.low), to_array(spec.high)
    if isinstance(spec, (OneHot, Binary)):
        return np.array(0), np.array(1)
    if isinstance(spec, MultiCategorical):
        return np.array(0), to_array(spec.nvec) - 1
    return (np.array(0), np.array(spec.n - 1)) if isinstance(spec, Categorical) and spec.n > 0 else None


@dataclass
class SpacesDeclared:
    """The user passed a Gymnasium env with these spaces."""

    observations: Space
    actions: Space
    location: str | None


@dataclass
class EnvEvent:
    """The fields of the events that offer a whole TorchRL env for inspection."""

    env: EnvBase
    device: torch.device


class EnvBuilt(EnvEvent):
    """A TorchRL env has been built, and has not stepped yet."""


class EnvRan(EnvEvent):
    """A TorchRL env has finished a run."""


@dataclass
class PolicyBuilt:
    """A policy is about to be moved to the device. ``placeable`` says that the user could have put it there."""

    module: torch.nn.Module
    env: EnvBase
    device: torch.device
    placeable: bool


@dataclass
class DataEvent:
    """The fields of the events that carry a TorchRL env's data."""

    run: Run
    values: Tensors
    copies: Arrays


class ActionsChosen(DataEvent):
    """The policy has written its actions."""


class ActionsUsed(DataEvent):
    """The env has stepped. ``copies`` are the actions as they were before the step."""


@dataclass
class Output(DataEvent):
    """A TorchRL env has returned data from a reset or a step."""

    hook: EnvMethod


class OutputKept(DataEvent):
    """The output of a step, looked at again some steps later."""


class BatchCollected(DataEvent):
    """A collector has returned a batch. ``values`` are the entries under its ``"next"``."""


@dataclass
class StepsEnded:
    """The step-by-step run is over. ``normalized`` has each step's input and output of each unfrozen ``VecNormV2``."""

    transforms: list[Transform]
    normalized: dict[tuple[Transform, Key], list[tuple[Array, Array]]]


@dataclass
class GymEnvReceived:
    """A Gymnasium env has been given an action."""

    spaces: dict[Key, Space]
    values: Arrays


@dataclass
class GymEnvReturned:
    """A Gymnasium env has returned values.

    Rewards and done flags have no entry in ``spaces``. ``typed`` has the keys whose values came with a dtype.
    """

    spaces: dict[Key, Space]
    values: Arrays
    typed: set[Key]
    location: str | None


@dataclass
class GymEnvMismatched:
    """A Gymnasium env has returned a value that lacks the structure of its space."""

    mismatch: SpaceMismatch
    location: str | None


@dataclass
class ArraysReread:
    """Arrays that a Gymnasium env was given or has returned, as they were ``then`` and as they are ``now``.

    ``caller_copies`` says that the code above the env copies them, so that a change does no harm in this run.
    """

    are_actions: bool
    then: Arrays
    now: Arrays
    caller_copies: bool
    location: str | None


@dataclass
class Transition:
    """Copies of one step's values. ``before`` is the observation that the action answered."""

    before: Arrays
    action: Arrays
    after: Arrays


@dataclass
class RunEnded:
    """A run is over, and this is what one base env saw in it.

    ``transitions`` were recorded at the base env, and ``stored`` is each step's data as the outermost env gave it.
    ``env_index`` is the base env's index in that data's batch, or ``None`` if it is not known.
    """

    transitions: list[Transition]
    spaces: dict[Key, Space]
    location: str | None
    env_index: tuple[int, ...] | None
    branch: Branch | None
    writes: WriteLog
    stored: list[Arrays]


@dataclass
class FellBack:
    """MPS lacks an operator, and has run it on the CPU."""

    operator: str
    location: str
