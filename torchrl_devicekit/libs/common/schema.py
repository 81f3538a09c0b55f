"""``Schema``: the keys of an env, each with the codec that checks and converts its values."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from torchrl_devicekit.core.arrays import Array, Arrays
from torchrl_devicekit.core.keys import Key, KeyPath, as_key, as_path
from torchrl_devicekit.core.spaces import require_settable
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.libs.common.codecs import Codec, FlagCodec, GroupCodec, RewardCodec
from torchrl_devicekit.libs.common.info import InfoEntry

#: What an env returned, by key, before the codecs have checked it.
Values = Mapping[Key, Any]

FLAGS = ("done", "terminated", "truncated")
_RESERVED = ("reward", *FLAGS, "next", "collector")


@dataclass
class Schema:
    """Describes one env. It holds no env and no tensor, so it can pass between processes.

    Args:
        observations: The codec of each observation, entries of ``info`` included.
        actions: The codec of each action.
        rewards: The codec of each reward. By default there is one number under ``"reward"``.
        info_keys: The observations that come from ``info``.
        action_masks: The key of the mask of each action that has one.
        groups: For a multi-agent env, the agents of each group. Each action is then a :class:`GroupCodec`, and the
            observation ``(group, "mask")`` says which agents act next.
        agent_flags: The codecs of the agents' own done flags.
        signature: What all envs of a batch must have in common. By default it is their codecs' signatures.
        infos: What reads each entry of ``info``.
    """

    observations: Sequence[Codec]
    actions: Sequence[Codec]
    rewards: Sequence[Codec] = (RewardCodec(),)
    info_keys: Sequence[Key] = ()
    action_masks: Mapping[Key, Key] = field(default_factory=dict)
    groups: Mapping[str, Sequence[Hashable]] = field(default_factory=dict)
    agent_flags: Sequence[Codec] = ()
    signature: object = None
    infos: Sequence[InfoEntry] = ()

    def __post_init__(self) -> None:
        #: What a reset returns.
        self.outputs = [*self.observations, *self.agent_flags]
        #: What a step returns.
        self.step_outputs = [*self.outputs, *self.rewards, FlagCodec("terminated"), FlagCodec("truncated")]
        #: What a step takes: the actions, with each group's split by agent.
        self.action_columns = [
            column for codec in self.actions for column in (codec.agents if isinstance(codec, GroupCodec) else [codec])
        ]
        if self.signature is None:
            starts = [np.asarray(getattr(codec, "start", 0)).tolist() for codec in self.action_columns]
            self.signature = self.groups, [codec.signature for codec in (*self.outputs, *self.actions)], starts

    def decode_actions(self, inputs: Mapping[Key, Array], rows: Arrays, indices: Sequence[int]) -> list[Array]:
        """Check the actions of the envs at ``indices``, and return an array for each of ``action_columns``."""
        size, columns = len(rows["terminated"]), []
        chosen: slice | Sequence[int] = slice(None) if len(indices) == size else indices
        for codec in self.actions:
            action = codec.fit_action(inputs[codec.key], (size,))[chosen]
            if isinstance(codec, GroupCodec):
                columns += codec.decode_agents(action, rows[codec.key[0], "mask"][chosen])
            else:
                columns.append(codec.decode(action, (len(indices),)))
        return columns


def allocate_rows(codecs: Iterable[Codec], size: int) -> Arrays:
    """Return zeros for ``size`` values of each codec."""
    return {codec.key: np.zeros((size, *codec.shape), codec.dtype) for codec in codecs}


def store_row(codecs: Iterable[Codec], values: Values, rows: Arrays, index: int) -> None:
    """Check one env's values, and copy them into its row."""
    for codec in codecs:
        key = codec.key
        rows[key][index] = codec.encode(values[key])


def merge_schemas(by_env: Mapping[int, Schema]) -> Schema:
    """Return the first env's schema, which serves for all. Raise if another env does not agree with it."""
    (first, schema), *others = by_env.items()
    for index, other in others:
        # By repr too: some custom spaces compare by identity.
        if other.signature != schema.signature and repr(other.signature) != repr(schema.signature):
            raise DeviceKitError(
                f"Env {index} has the spaces {other.signature}, expected those of env {first}: {schema.signature}.",
                code="bad-space",
            )
    return schema


def refuse_collisions(groups: Mapping[str, Iterable[Key]]) -> None:
    """Raise if two values would share a key, or TorchRL would take one for its own."""
    owners: dict[KeyPath, str] = {(name,): "TorchRL's own" for name in _RESERVED}
    for group, keys in groups.items():
        for key in keys:
            path = as_path(key)
            require_settable(path)
            if any(name.startswith("_") for name in path):
                raise _make_key_error(group, key, "starts with '_', and TorchRL drops such keys")
            for other, owner in owners.items():
                if path[: len(other)] == other or other[: len(path)] == path:
                    problem = f"collides with {owner} key {as_key(other)!r}; expected a name of its own"
                    raise _make_key_error(group, key, problem)
            owners[path] = f"the {group}"


def _make_key_error(group: str, key: Key, problem: str) -> DeviceKitError:
    fix = "Rename it in the env, for instance with gymnasium.wrappers.TransformObservation."
    return DeviceKitError(f"The {group} key {key!r} {problem}. {fix}", code="bad-key", key=key)
