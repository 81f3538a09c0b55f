"""The events that the runner emits. Each rule is registered for one or more of these types.

In an event, ``values`` are the env's or the policy's own tensors, and ``copies`` are NumPy copies of them, taken when
they were produced. A ``location`` is the user's ``file:line`` to blame.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from gymnasium import Space
from torchrl.envs import EnvBase, Transform

from torchrl_devicekit.check.observe.gym_values import SpaceMismatch
from torchrl_devicekit.check.observe.run import Run
from torchrl_devicekit.check.observe.structure import Branch
from torchrl_devicekit.check.observe.writes import WriteLog
from torchrl_devicekit.core.arrays import Array, Arrays
from torchrl_devicekit.core.keys import Key

#: Hands an event to its rules.
Emit = Callable[[object], None]
#: The method of a TorchRL env that produced some data.
EnvMethod = Literal["_reset", "_step"]
Tensors = dict[Key, torch.Tensor]


@dataclass
class SpacesDeclared:
    """The user passed a Gymnasium env with these spaces."""

    observations: Space
    actions: Space
    location: str | None


@dataclass
class EnvBuilt:
    """A TorchRL env has been built, and has not stepped yet."""

    env: EnvBase
    device: torch.device


@dataclass
class EnvRan:
    """A TorchRL env has finished a run."""

    env: EnvBase
    device: torch.device


@dataclass
class PolicyBuilt:
    """A policy is about to be moved to the device. ``placeable`` says that the user could have put it there."""

    module: torch.nn.Module
    env: EnvBase
    device: torch.device
    placeable: bool


@dataclass
class ActionsChosen:
    """The policy has written its actions."""

    run: Run
    values: Tensors
    copies: Arrays


@dataclass
class ActionsUsed:
    """The env has stepped. ``copies`` are the actions as they were before the step."""

    run: Run
    values: Tensors
    copies: Arrays


@dataclass
class Output:
    """A TorchRL env has returned data from a reset or a step."""

    run: Run
    hook: EnvMethod
    values: Tensors
    copies: Arrays


@dataclass
class OutputKept:
    """The output of a step, looked at again some steps later."""

    run: Run
    values: Tensors
    copies: Arrays


@dataclass
class BatchCollected:
    """A collector has returned a batch. ``values`` are the entries under its ``"next"``."""

    run: Run
    values: Tensors
    copies: Arrays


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
