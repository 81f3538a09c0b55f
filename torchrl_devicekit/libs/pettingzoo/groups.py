"""Which agents share a group, and where each of their values stands in it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torchrl.data import Categorical, TensorSpec, Unbounded

from torchrl_devicekit.core.devices import HOST
from torchrl_devicekit.core.dtypes import Array, Arrays, Key
from torchrl_devicekit.core.flat import as_path
from torchrl_devicekit.errors import SPACE_FIX, DeviceKitError
from torchrl_devicekit.libs.common.codecs import IndexLeaf, Leaf, as_array
from torchrl_devicekit.libs.common.info import InfoEntry, info_entries
from torchrl_devicekit.libs.common.layout import Layout, refuse_collisions
from torchrl_devicekit.libs.gymnasium.arrays import FLAGS
from torchrl_devicekit.libs.gymnasium.masks import MASK
from torchrl_devicekit.libs.pettingzoo.game import Agent, Frame
from torchrl_devicekit.specs.box import bounds, box_spec, is_box
from torchrl_devicekit.specs.spaces import Space, require_settable

Specs = dict[Key, TensorSpec]
InfoKeys = list[Key] | dict[Key, Any]


class Seat:
    """One agent's row in its group."""

    def __init__(self, env: Any, agent: Agent, group: str, row: int, categorical: bool, mask_in_info: bool) -> None:
        self.agent, self.group, self.row = agent, group, row
        self.actions = _layout(env.action_space(agent), group, "action", categorical)
        space = env.observation_space(agent)
        choice = self.actions.only if isinstance(self.actions.only, IndexLeaf) else None
        self.mask_is_observed = choice is not None and isinstance(space, spaces.Dict) and MASK in space.spaces
        if self.mask_is_observed:
            space = spaces.Dict([(name, part) for name, part in space.spaces.items() if name != MASK])
        # One-hot whatever the actions are, as in the stock wrapper.
        self.observations = _layout(space, group, "observation", categorical=False)
        self.mask: Leaf | None = None
        if choice is not None and (self.mask_is_observed or mask_in_info):
            self.mask = Leaf((group, MASK), flag_spec(int(choice.sizes.sum())), "Give one flag for each action.")

    @property
    def leaves(self) -> list[Leaf]:
        """All that its spaces declare."""
        return [*self.observations.leaves, *self.actions.leaves, *([self.mask] if self.mask else [])]

    def action(self, inputs: Mapping[Key, Array]) -> Any:
        """The agent's action as its space declares it, out of its group's."""
        leaves = self.actions.leaves
        return self.actions.join([leaf.pick(leaf.write(inputs[leaf.key][self.row, ...], ()), ...) for leaf in leaves])

    def observe(self, result: Arrays, observation: Any, info: Mapping[str, Any], acts: bool) -> None:
        """Copy the agent's observation into ``result``, and its legal actions if it ``acts`` next."""
        legal = info.get(MASK)
        if self.mask_is_observed and isinstance(observation, Mapping):
            legal = observation.get(MASK)
            observation = {name: value for name, value in observation.items() if name != MASK}
        for leaf, value in zip(self.observations.leaves, self.observations.split(observation), strict=True):
            leaf.store(result[leaf.key], self.row, leaf.read(value))
        if self.mask is None:
            return
        result[self.mask.key][self.row] = True  # It may hold a skipped frame's.
        if acts and legal is not None:
            # Gymnasium's mask for a MultiDiscrete is a tuple, with an array for each part.
            flags = np.concatenate([np.ravel(part) for part in legal]) if isinstance(legal, tuple) else legal
            result[self.mask.key][self.row] = self.mask.read(flags)


class Group:
    """Agents whose values have the same shapes, and so stack."""

    def __init__(self, name: str, seats: list[Seat], infos: Mapping[Agent, Any], info_keys: InfoKeys) -> None:
        self.name, self.seats, self.size = name, seats, len(seats)
        first = seats[0]
        given = [infos[seat.agent] for seat in seats if seat.agent in infos]
        self.infos = _info_entries(name, given or list(infos.values()), info_keys, masked=first.mask is not None)
        self.action_specs = _stacked([seat.actions.leaves for seat in seats])
        self.observation_specs = _stacked([seat.observations.leaves for seat in seats])
        self.observation_specs |= _stacked([[entry.leaf for entry in self.infos]] * self.size)
        self.observation_specs[name, "mask"] = flag_spec(self.size)
        if first.mask is not None:
            self.observation_specs |= _stacked([[first.mask]] * self.size)
        self.reward_specs: Specs = {(name, "reward"): Unbounded((self.size, 1), device=HOST, dtype=torch.float64)}
        self.done_specs: Specs = {(name, flag): flag_spec(self.size, 1) for flag in FLAGS}

    @property
    def leaves(self) -> list[Leaf]:
        """The values of one agent."""
        return [*self.seats[0].leaves, *(entry.leaf for entry in self.infos)]

    def padding(self) -> Arrays:
        """The group's observations while all its agents are absent."""
        leaves = [*self.seats[0].observations.leaves, *(entry.leaf for entry in self.infos)]
        result = {
            leaf.key: np.full((self.size, *leaf.shape), "" if leaf.dtype == object else 0, leaf.dtype)
            for leaf in leaves
        }
        result[self.name, "mask"] = np.zeros(self.size, bool)
        if (mask := self.seats[0].mask) is not None:
            result[mask.key] = np.ones((self.size, *mask.shape), bool)
        return result


def find_groups(env: Any, turn_based: bool, categorical: bool, first: Frame, info_keys: InfoKeys) -> list[Group]:
    """The stock wrapper's groups, but that agents who cannot stack are each a group of their own."""
    named: dict[str, list[Agent]] = {}
    for agent in env.possible_agents:
        prefix, _, suffix = str(agent).rpartition("_")
        named.setdefault(prefix if prefix and suffix.isdigit() and not turn_based else str(agent), []).append(agent)

    def group(name: str, agents: list[Agent]) -> Iterator[Group]:
        # An env may give a mask only to the agents that act. Until one of these does, the others stand in.
        telling = first.infos if set(agents).isdisjoint(first.acting) else agents
        mask_in_info = any(MASK in (first.infos.get(agent) or ()) for agent in telling)
        seats = [Seat(env, agent, name, row, categorical, mask_in_info) for row, agent in enumerate(agents)]
        if all(_stack_with(seat.leaves, seats[0].leaves) for seat in seats[1:]):
            yield Group(name, seats, first.infos, info_keys)
        else:
            for agent in agents:
                yield from group(str(agent), [agent])

    groups = [found for name, agents in named.items() for found in group(name, agents)]
    refuse_collisions({"agent group": [found.name for found in groups]})
    return groups


def flag_spec(*shape: int) -> TensorSpec:
    """The spec of a mask or a done flag."""
    return Categorical(2, shape=torch.Size(shape), device=HOST, dtype=torch.bool)


def _layout(space: Space, group: str, name: str, categorical: bool) -> Layout:
    layout = Layout(space, name, categorical)
    prefix = (group, name) if isinstance(space, spaces.Dict) else (group,)
    for leaf in layout.leaves:
        leaf.key = (*prefix, *as_path(leaf.key))
        require_settable(leaf.key)
    return layout


def _stack_with(leaves: Sequence[Leaf], others: Sequence[Leaf]) -> bool:
    return len(leaves) == len(others) and all(
        (leaf.key, leaf.shape, leaf.dtype) == (other.key, other.shape, other.dtype)
        and (leaf.dtype == object or (is_box(leaf.spec) and is_box(other.spec)) or leaf.spec == other.spec)
        for leaf, other in zip(leaves, others, strict=True)
    )


def _stacked(rows: Sequence[Sequence[Leaf]]) -> Specs:
    specs: Specs = {}
    for leaves in zip(*rows, strict=True):
        first, shape = leaves[0], (len(leaves), *leaves[0].shape)
        if is_box(first.spec) and any(leaf.spec != first.spec for leaf in leaves):
            low, high = (np.stack(side) for side in zip(*(bounds(leaf.spec) for leaf in leaves), strict=True))
            specs[first.key] = box_spec(low, high, shape, first.spec.dtype)
        else:
            specs[first.key] = first.spec.expand(shape).clone()
    return specs


def _info_entries(group: str, infos: Sequence[Any], info_keys: InfoKeys, masked: bool) -> list[InfoEntry]:
    """The entries that ``info_keys`` names, and as in the stock wrapper the numbers that the first reset gave."""
    if not all(isinstance(info, Mapping) for info in infos):
        raise DeviceKitError(f"The env's infos are {infos!r:.60}, expected a dict for each agent. {SPACE_FIX}")
    first = {name: value for info in reversed(infos) for name, value in info.items()}
    taken = {as_path(key)[0] for key in info_keys} | ({MASK} if masked else set())
    found = {
        name: zeros for name in first if name not in taken and (zeros := _zeros_for(name, first[name])) is not None
    }
    entries = [*info_entries(info_keys, lambda: first), *info_entries(found, dict)]
    for entry in entries:
        entry.leaf.key = (group, "info", *entry.path)
        require_settable(entry.leaf.key)
    return entries


def _zeros_for(name: Any, value: Any) -> Array | None:
    """What stands for a numeric entry while it is absent. A float, since a first 0 may be followed by 0.5."""
    if not isinstance(name, str) or name.startswith("_"):
        return None
    try:
        array = as_array(value, name)
    except DeviceKitError:
        return None
    return np.zeros(array.shape) if array.dtype.kind in "biuf" and array.size else None
