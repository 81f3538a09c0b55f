"""What the runner tells the rules. A rule is registered for one of these types."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torchrl.envs import EnvBase, Transform

from torchrl_devicekit.check.observe.gym_values import Misfit
from torchrl_devicekit.check.observe.run import Run
from torchrl_devicekit.check.observe.structure import Branch
from torchrl_devicekit.check.observe.writes import WriteLog
from torchrl_devicekit.core.dtypes import Array, Arrays, Key
from torchrl_devicekit.specs.spaces import Space

#: Hands an event to its rules.
Emit = Callable[[object], None]
Tensors = dict[Key, torch.Tensor]


@dataclass
class SpacesDeclared:
    """The spaces of a Gymnasium env that the user passed."""

    observations: Space
    actions: Space
    location: str | None


@dataclass
class EnvBuilt:
    """A TorchRL env, before its first step."""

    env: EnvBase
    device: torch.device


@dataclass
class EnvRan:
    """A TorchRL env, after a run."""

    env: EnvBase
    device: torch.device


@dataclass
class PolicyBuilt:
    """A policy's module, before it is moved. ``placeable``: the device existed when the user placed it."""

    module: torch.nn.Module
    env: EnvBase
    device: torch.device
    placeable: bool


@dataclass
class ActionsChosen:
    """The actions that the policy wrote, and their copies on the host."""

    run: Run
    values: Tensors
    copies: Arrays


@dataclass
class ActionsUsed:
    """The same, after the step."""

    run: Run
    values: Tensors
    copies: Arrays


@dataclass
class Output:
    """What the ``hook``, ``_reset`` or ``_step``, led to, and its copy on the host."""

    run: Run
    hook: str
    values: Tensors
    copies: Arrays


@dataclass
class OutputKept:
    """The output of a step, some steps later."""

    run: Run
    values: Tensors
    copies: Arrays


@dataclass
class BatchCollected:
    """The ``"next"`` of a collector's batch, and its copy on the host."""

    run: Run
    values: Tensors
    copies: Arrays


@dataclass
class StepsEnded:
    """The transforms of a stepped env, and each step's input and output of a ``VecNormV2`` that learns."""

    chain: list[Transform]
    normalised: dict[tuple[Transform, Key], list[tuple[Array, Array]]]


@dataclass
class SimulatorReceived:
    """The leaves of the action that a Gymnasium env was given."""

    spaces: dict[Key, Space]
    values: Arrays


@dataclass
class SimulatorReturned:
    """The leaves that a Gymnasium env returned. Rewards and flags have no space; ``typed`` leaves had a dtype."""

    spaces: dict[Key, Space]
    values: Arrays
    typed: set[Key]
    location: str | None


@dataclass
class SimulatorMisfit:
    """A Gymnasium env returned something that cannot be split into leaves."""

    misfit: Misfit
    location: str | None


@dataclass
class ArraysReread:
    """Arrays that a Gymnasium env was given or has returned, ``then`` and ``now``. ``guarded``: its caller copies."""

    are_actions: bool
    then: Arrays
    now: Arrays
    guarded: bool
    location: str | None


@dataclass
class Transition:
    """Copies of one step's values. ``before`` is the observation that the action answered."""

    before: Arrays
    action: Arrays
    after: Arrays


@dataclass
class RunEnded:
    """What one simulator saw, and what was ``stored`` above it. Its data is at ``row`` of the batch, if known."""

    transitions: list[Transition]
    spaces: dict[Key, Space]
    location: str | None
    row: tuple[int, ...] | None
    branch: Branch | None
    writes: WriteLog
    stored: list[Arrays]


@dataclass
class FellBack:
    """MPS ran an operator on the CPU."""

    operator: str
    location: str
