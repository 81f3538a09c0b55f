"""``PettingZooArrayEnv``: one PettingZoo env as an :class:`ArrayEnv`."""

from __future__ import annotations

import copy
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from torchrl_devicekit.core.arrays import Arrays
from torchrl_devicekit.core.keys import Key
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.libs.common.info import ParsedInfoKeys
from torchrl_devicekit.libs.common.protocol import Options
from torchrl_devicekit.libs.common.schema import Values
from torchrl_devicekit.libs.pettingzoo.game import Agent, Frame, ParallelGame, TurnGame, is_pettingzoo, is_turn_based
from torchrl_devicekit.libs.pettingzoo.groups import AgentRow, Group, find_groups, make_schema

# The stock wrapper's flags for an agent that takes no part in a step.
_ABSENT = (True, True)


class PettingZooArrayEnv:
    """Gathers the agents' values into an array for each group."""

    def __init__(self, env: Any, categorical: bool, info_keys: ParsedInfoKeys, frame_skip: int) -> None:
        if not is_pettingzoo(env):
            raise DeviceKitError(f"The env function returned {env!r:.60}, expected a PettingZoo env at each call.")
        if not getattr(env, "possible_agents", None):
            raise DeviceKitError(
                f"{type(env.unwrapped).__name__} has no possible_agents, and tensors need a row for each agent. "
                "List every agent that may appear in that attribute."
            )
        if is_turn_based(env):
            refuse_skipping_turns(frame_skip)
        self.env, self.frame_skip = env, frame_skip
        self.game = TurnGame(env) if is_turn_based(env) else ParallelGame(env)
        self.groups = find_groups(env, is_turn_based(env), categorical, self.game.reset(None, None), info_keys)
        self.schema = make_schema(self.groups, info_keys)
        self._rows = {agent_row.agent: (group, agent_row) for group in self.groups for agent_row in group.rows}
        self._padding = {key: array for group in self.groups for key, array in group.make_padding().items()}
        #: The agent of each of the schema's action columns.
        self._column_agents = [row.agent for group in self.groups for _ in group.actions for row in group.rows]
        self._acting: list[Agent] = []

    def reset(self, seed: int | None, options: Options) -> Values:
        """Start an episode."""
        result = {key: array.copy() for key, array in self._padding.items()}
        self._observe(result, self.game.reset(seed, options))
        flags = {codec.key: np.zeros(codec.shape, bool) for codec in self.schema.agent_flags}
        return self._mark_acting(result) | flags

    def step(self, actions: Sequence[Any]) -> Values:
        """Hand the acting agents their actions ``frame_skip`` times, or until none is left or another joins."""
        if not self._acting:
            raise DeviceKitError("The env was stepped after its last agent had left. Call env.reset() first.")
        result = {key: array.copy() for key, array in self._padding.items()}
        result.update({(group.name, "reward"): np.zeros((group.size, 1)) for group in self.groups})
        ends: dict[Agent, tuple[bool, bool]] = {}
        chosen: dict[Agent, list[Any]] = {agent: [] for agent in self._acting}
        for agent, action in zip(self._column_agents, actions, strict=True):
            if agent in chosen:
                chosen[agent].append(action)
        for _ in range(self.frame_skip):
            given = chosen if self.frame_skip == 1 else copy.deepcopy(chosen)  # An env may change its action.
            joined = {agent: self._find_row(agent)[1].actions.join(given[agent]) for agent in self._acting}
            frame = self.game.step(joined)
            self._observe(result, frame)
            for agent, reward in frame.rewards.items():
                group, agent_row = self._find_row(agent)
                result[group.name, "reward"][agent_row.row, 0] += reward
            last = dict.fromkeys(frame.acting, (False, False)) | frame.ends
            ends |= last
            if frame.acting - chosen.keys() or all(any(ends[agent]) for agent in frame.acting):
                break
        if not self._acting:
            ends, last = ({agent: flags for agent, flags in each.items() if any(flags)} for each in (ends, last))
        self._write_ends(result, ends)
        return {**self._mark_acting(result), **_combine_ends(last.values())}

    def _find_row(self, agent: Agent) -> tuple[Group, AgentRow]:
        if agent not in self._rows:
            raise DeviceKitError(
                f"The env reports on the agent {agent!r}, expected one of {list(self._rows)}. "
                "List every agent that may appear in its possible_agents."
            )
        return self._rows[agent]

    def _observe(self, result: Arrays, frame: Frame) -> None:
        self._acting, acting = frame.acting, set(frame.acting)
        if unseen := acting - frame.observations.keys():
            raise DeviceKitError(
                f"The env lists {sorted(map(str, unseen))} in its agents, but returned no observation for them. "
                "Return one for every agent that is present."
            )
        for agent, observation in frame.observations.items():
            group, agent_row = self._find_row(agent)
            info = frame.infos.get(agent) or {}
            agent_row.observe(result, observation, info, acts=agent in acting)
            for entry in group.infos:
                result[entry.codec.key][agent_row.row] = entry.codec.encode(entry.read(info))

    def _mark_acting(self, result: Arrays) -> Arrays:
        for agent in self._acting:
            group, agent_row = self._rows[agent]
            result[group.name, "mask"][agent_row.row] = True
        return result

    def _write_ends(self, result: Arrays, ends: Mapping[Agent, tuple[bool, bool]]) -> None:
        for group in self.groups:
            flags = np.array([ends.get(agent_row.agent, _ABSENT) for agent_row in group.rows])
            terminated, truncated = flags[:, :1], flags[:, 1:]
            result[group.name, "done"] = terminated | truncated
            result[group.name, "terminated"], result[group.name, "truncated"] = terminated, truncated


def refuse_skipping_turns(frame_skip: int) -> None:
    """Raise if a turn-based env is to repeat its actions."""
    if frame_skip > 1:
        raise DeviceKitError(
            f"frame_skip is {frame_skip}, but in a turn-based env the next step is another agent's. "
            "Leave it out, or pass the env's parallel form."
        )


def _combine_ends(ends: Collection[tuple[bool, bool]]) -> dict[Key, bool]:
    """Return the env's flags, from those of the agents that took part in the last frame."""
    done, terminated = all(map(any, ends)), all(row[0] for row in ends)
    # The stock wrapper sets neither flag where some agents terminate just as the others are truncated.
    truncated = all(row[1] for row in ends) or (done and not terminated)
    return {"terminated": terminated, "truncated": truncated}
