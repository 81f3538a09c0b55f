"""The two interfaces of this layer: :class:`ArrayEnv` for one env of any library, and :class:`EnvBatch` for several."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from gymnasium.vector import VectorWrapper

from torchrl_devicekit.core.arrays import Array, Arrays
from torchrl_devicekit.libs.common.attributes import SubEnvs
from torchrl_devicekit.libs.common.info import InfoEntry
from torchrl_devicekit.libs.common.schema import Schema, Values
from torchrl_devicekit.state.simulators.episode_log import LogTask

#: The ``options`` of a reset, which go to the env as they are.
Options = dict[str, Any] | None
#: The envs to reset, by index, each with its seed or ``None``.
Seeds = Mapping[int, int | None]


class CannotReplay(Exception):
    """Its text says why the episodes of a batch cannot be replayed."""


class ArrayEnv(Protocol):
    """One env of some library, which takes and returns plain values. It never resets by itself.

    The batch checks, converts and copies all values through the schema's codecs, so they may share the env's memory.
    """

    @property
    def env(self) -> Any:
        """The library's own env, which ``call``, ``get_attr``, ``set_attr``, ``render`` and ``close`` reach."""

    @property
    def schema(self) -> Schema:
        """The env's keys, each with its codec."""

    def reset(self, seed: int | None, options: Options) -> Values:
        """Start an episode, and return a value for each of the schema's ``outputs``."""

    def step(self, actions: Sequence[Any]) -> Values:
        """Take a value for each of the schema's ``action_columns``, and return one for each of its ``step_outputs``."""


class EnvBatch(Protocol):
    """Numbered envs with one schema. ``rows`` holds what each env last returned, in the row of its index."""

    size: int
    rows: Arrays

    @property
    def schema(self) -> Schema:
        """The schema that the envs share."""

    @property
    def sub_envs(self) -> SubEnvs:
        """What reaches the attributes of each env."""

    @property
    def wrappers(self) -> Sequence[VectorWrapper] | None:
        """If the batch is a Gymnasium vector env, the vector wrappers around it."""

    def reset(self, seeds: Seeds, options: Options, fresh: bool) -> None:
        """Reset the envs in ``seeds``. Unless ``fresh``, a reset that an env has just made by itself will do."""

    def step(self, indices: Sequence[int], actions: list[Array]) -> None:
        """Step these envs with what :meth:`Schema.decode_actions` returned for them. The envs may keep it."""

    def run_on_logs(self, tasks: Sequence[LogTask]) -> list[Any]:
        """Run a task on each env's episode log, or raise :class:`CannotReplay`. The first call starts the logs."""

    def list_infos(self) -> Sequence[InfoEntry]:
        """Return the entries of ``info`` of all envs, with what each has seen so far."""

    def close(self) -> None:
        """Close the envs."""
