"""Which agents share a group, and where each of their values stands in it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from torchrl_devicekit.core.arrays import FLOAT64, Array, Arrays
from torchrl_devicekit.core.keys import as_path
from torchrl_devicekit.core.mask_keys import ACTION_MASK
from torchrl_devicekit.core.spaces import require_settable
from torchrl_devicekit.errors import SPACE_FIX, DeviceKitError
from torchrl_devicekit.libs.common.codecs import Codec, DiscreteCodec, FlagCodec, GroupCodec, parse_array
from torchrl_devicekit.libs.common.info import InfoEntry, ParsedInfoKeys, make_info_entries
from torchrl_devicekit.libs.common.schema import FLAGS, Schema, refuse_collisions, store_row
from torchrl_devicekit.libs.common.space_codec import SpaceCodec
from torchrl_devicekit.libs.pettingzoo.game import Agent, Frame


class AgentRow:
    """One agent's row in its group."""

    def __init__(self, env: Any, agent: Agent, group: str, row: int, categorical: bool, mask_in_info: bool) -> None:
        self.agent, self.group, self.row = agent, group, row
        self.actions = SpaceCodec(env.action_space(agent), "action", categorical, group)
        space = env.observation_space(agent)
        choice = next(
            (c for c in self.actions.codecs if isinstance(c, DiscreteCodec) and c.space is self.actions.space), None
        )
        self.mask_is_observed = choice is not None and isinstance(space, spaces.Dict) and ACTION_MASK in space.spaces
        if self.mask_is_observed:
            space = spaces.Dict([(name, part) for name, part in space.spaces.items() if name != ACTION_MASK])
        # One-hot whatever the actions are, as in the stock wrapper.
        self.observations = SpaceCodec(space, "observation", False, group)
        self.mask: Codec | None = None
        if choice is not None and (self.mask_is_observed or mask_in_info):
            self.mask = FlagCodec((group, ACTION_MASK), (int(choice.sizes.sum()),), "Give one flag for each action.")
        #: Agents with equal signatures can share a group.
        self.signature = [c.signature for c in (*self.observations.codecs, *self.actions.codecs, self.mask) if c]

    def observe(self, result: Arrays, observation: object, info: Mapping[str, Any], acts: bool) -> None:
        """Copy the agent's observation into ``result``, and its legal actions if it ``acts`` next."""
        legal = info.get(ACTION_MASK)
        if self.mask_is_observed and isinstance(observation, Mapping):
            legal = observation.get(ACTION_MASK)
            observation = {name: value for name, value in observation.items() if name != ACTION_MASK}
        store_row(self.observations.codecs, self.observations.split(observation), result, self.row)
        if self.mask is None:
            return
        result[self.mask.key][self.row] = True  # It may hold a skipped frame's.
        if acts and legal is not None:
            # Gymnasium's mask for a MultiDiscrete is a tuple, with an array for each part.
            flags = np.concatenate([np.ravel(part) for part in legal]) if isinstance(legal, tuple) else legal
            result[self.mask.key][self.row] = self.mask.encode(flags)


class Group:
    """Agents whose values have the same shapes, and so stack."""

    def __init__(self, name: str, rows: list[AgentRow], infos: Mapping[Agent, Any], info_keys: ParsedInfoKeys) -> None:
        self.name, self.rows, self.size = name, rows, len(rows)
        first = rows[0]
        given = [infos[agent_row.agent] for agent_row in rows if agent_row.agent in infos]
        self.infos = _make_group_infos(name, given or list(infos.values()), info_keys, masked=first.mask is not None)
        self.actions = _stack([agent_row.actions.codecs for agent_row in rows])
        self.observations = [
            *_stack([[*agent_row.observations.codecs, *(entry.codec for entry in self.infos)] for agent_row in rows]),
            FlagCodec((name, "mask"), (self.size,)),
            *_stack([[agent_row.mask] for agent_row in rows if agent_row.mask is not None]),
        ]

    def make_padding(self) -> Arrays:
        """Return the group's observations while all its agents are absent."""
        padding = {c.key: np.full(c.shape, "" if c.dtype == object else 0, c.dtype) for c in self.observations}
        if (mask := self.rows[0].mask) is not None:
            padding[mask.key].fill(True)
        return padding


def make_schema(groups: Sequence[Group], info_keys: ParsedInfoKeys) -> Schema:
    """Return the schema of an env with these groups."""
    asked = {as_path(key)[0] for key in info_keys}
    schema = Schema(
        [codec for group in groups for codec in group.observations],
        [codec for group in groups for codec in group.actions],
        [Codec((group.name, "reward"), (group.size, 1), FLOAT64) for group in groups],
        info_keys=[entry.codec.key for group in groups for entry in group.infos],
        infos=[entry for group in groups for entry in group.infos if entry.path[0] in asked],
        action_masks={(g.name, "action"): (g.name, ACTION_MASK) for g in groups if g.rows[0].mask is not None},
        groups={group.name: [agent_row.agent for agent_row in group.rows] for group in groups},
        agent_flags=[FlagCodec((group.name, flag), (group.size, 1)) for group in groups for flag in FLAGS],
    )
    for codec in (*schema.observations, *schema.actions):
        require_settable(as_path(codec.key))
    return schema


def find_groups(env: Any, turn_based: bool, categorical: bool, first: Frame, info_keys: ParsedInfoKeys) -> list[Group]:
    """Return the stock wrapper's groups, except that agents who cannot stack are each a group of their own."""
    named: dict[str, list[Agent]] = {}
    for agent in env.possible_agents:
        prefix, _, suffix = str(agent).rpartition("_")
        named.setdefault(prefix if prefix and suffix.isdigit() and not turn_based else str(agent), []).append(agent)

    def group(name: str, agents: list[Agent]) -> Iterator[Group]:
        # An env may give a mask only to the agents that act. If none in this group acts yet, go by the other groups.
        telling = first.infos if set(agents).isdisjoint(first.acting) else agents
        mask_in_info = any(ACTION_MASK in (first.infos.get(agent) or ()) for agent in telling)
        rows = [AgentRow(env, agent, name, row, categorical, mask_in_info) for row, agent in enumerate(agents)]
        if all(agent_row.signature == rows[0].signature for agent_row in rows[1:]):
            yield Group(name, rows, first.infos, info_keys)
        else:
            for agent in agents:
                yield from group(str(agent), [agent])

    groups = [found for name, agents in named.items() for found in group(name, agents)]
    refuse_collisions({"agent group": [found.name for found in groups]})
    return groups


def _stack(by_agent: Sequence[Sequence[Codec]]) -> list[Codec]:
    return [GroupCodec(codecs) for codecs in zip(*by_agent, strict=True)]


def _make_group_infos(group: str, infos: Sequence[Any], info_keys: ParsedInfoKeys, masked: bool) -> list[InfoEntry]:
    """Return the entries that ``info_keys`` names, and as in the stock wrapper the first reset's numbers."""
    if not all(isinstance(info, Mapping) for info in infos):
        raise DeviceKitError(f"The env's infos are {infos!r:.60}, expected a dict for each agent. {SPACE_FIX}")
    first = {name: value for info in reversed(infos) for name, value in info.items()}
    taken = {as_path(key)[0] for key in info_keys} | ({ACTION_MASK} if masked else set())
    found = {
        name: zeros for name in first if name not in taken and (zeros := _make_default(name, first[name])) is not None
    }
    entries = [*make_info_entries(info_keys, lambda: first), *make_info_entries(found, dict)]
    for entry in entries:
        entry.codec.key = (group, "info", *entry.path)
    return entries


def _make_default(name: object, value: object) -> Array | None:
    """Return the default of a numeric entry. It is a float, since a first 0 may be followed by 0.5."""
    if not isinstance(name, str) or name.startswith("_"):
        return None
    try:
        array = parse_array(value, name)
    except DeviceKitError:
        return None
    return np.zeros(array.shape) if array.dtype.kind in "biuf" and array.size else None
