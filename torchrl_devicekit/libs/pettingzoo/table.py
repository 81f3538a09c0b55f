"""``Table``: one PettingZoo env as a function from its groups' arrays to its groups' arrays."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from torchrl_devicekit.core.dtypes import Array, Arrays, Key
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.libs.common.attributes import Task
from torchrl_devicekit.libs.pettingzoo.game import Agent, Frame, ParallelGame, TurnGame, is_pettingzoo, is_turn_based
from torchrl_devicekit.libs.pettingzoo.groups import FLAGS, Group, InfoKeys, Seat, find_groups

# The stock wrapper's flags for an agent that takes no part in a step.
_ABSENT = (True, True)


class Table:
    """Checks and copies all that passes: neither side ever holds the other's memory."""

    def __init__(self, env: Any, categorical: bool, info_keys: InfoKeys, frame_skip: int) -> None:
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
        self._seats = {seat.agent: (group, seat) for group in self.groups for seat in group.seats}
        self._padding = {key: array for group in self.groups for key, array in group.padding().items()}
        self._acting: list[Agent] = []

    def reset(self, seed: int | None, options: Any) -> Arrays:
        """Start an episode."""
        result = {key: array.copy() for key, array in self._padding.items()}
        self._observe(result, self.game.reset(seed, options))
        for flag in FLAGS:
            result[flag] = np.zeros(1, bool)
            result.update({(group.name, flag): np.zeros((group.size, 1), bool) for group in self.groups})
        return self._marked(result)

    def step(self, inputs: Mapping[Key, Array]) -> Arrays:
        """Hand the acting agents their actions ``frame_skip`` times, or until none is left or another joins."""
        if not self._acting:
            raise DeviceKitError("The env was stepped after its last agent had left. Call env.reset() first.")
        result = {key: array.copy() for key, array in self._padding.items()}
        result.update({(group.name, "reward"): np.zeros((group.size, 1)) for group in self.groups})
        ends: dict[Agent, tuple[bool, bool]] = {}
        chosen = set(self._acting)
        for _ in range(self.frame_skip):
            frame = self.game.step({agent: self._seat(agent)[1].action(inputs) for agent in self._acting})
            self._observe(result, frame)
            for agent, reward in frame.rewards.items():
                group, seat = self._seat(agent)
                result[group.name, "reward"][seat.row, 0] += reward
            last = dict.fromkeys(frame.acting, (False, False)) | frame.ends
            ends |= last
            if not chosen.issuperset(frame.acting) or all(any(ends[agent]) for agent in frame.acting):
                break
        if not self._acting:
            ends, last = ({agent: flags for agent, flags in each.items() if any(flags)} for each in (ends, last))
        self._write_ends(result, ends)
        return self._marked(result | _episode_flags(last.values()))

    def describe(self) -> list[Group]:
        """The groups."""
        return self.groups

    def run_task(self, task: Task) -> Any:
        """``task(env)``, in the process where the env is."""
        return task(self.env)

    def _seat(self, agent: Agent) -> tuple[Group, Seat]:
        if agent not in self._seats:
            raise DeviceKitError(
                f"The env reports on the agent {agent!r}, expected one of {list(self._seats)}. "
                "List every agent that may appear in its possible_agents."
            )
        return self._seats[agent]

    def _observe(self, result: Arrays, frame: Frame) -> None:
        self._acting, acting = frame.acting, set(frame.acting)
        if unseen := acting - frame.observations.keys():
            raise DeviceKitError(
                f"The env lists {sorted(map(str, unseen))} in its agents, but returned no observation for them. "
                "Return one for every agent that is present."
            )
        for agent, observation in frame.observations.items():
            group, seat = self._seat(agent)
            info = frame.infos.get(agent) or {}
            seat.observe(result, observation, info, acts=agent in acting)
            for entry in group.infos:
                entry.leaf.store(result[entry.leaf.key], seat.row, entry.read(info))

    def _marked(self, result: Arrays) -> Arrays:
        for agent in self._acting:
            group, seat = self._seats[agent]
            result[group.name, "mask"][seat.row] = True
        return result

    def _write_ends(self, result: Arrays, ends: Mapping[Agent, tuple[bool, bool]]) -> None:
        for group in self.groups:
            rows = [ends.get(seat.agent, _ABSENT) for seat in group.seats]
            result[group.name, "done"] = _column(map(any, rows))
            result[group.name, "terminated"] = _column(row[0] for row in rows)
            result[group.name, "truncated"] = _column(row[1] for row in rows)


def refuse_skipping_turns(frame_skip: int) -> None:
    """Raise if a turn-based env is to repeat its actions."""
    if frame_skip > 1:
        raise DeviceKitError(
            f"frame_skip is {frame_skip}, but in a turn-based env the next step is another agent's. "
            "Leave it out, or pass the env's parallel form."
        )


def _episode_flags(ends: Collection[tuple[bool, bool]]) -> Arrays:
    """From the flags of the agents that took part in the last frame."""
    done, terminated = all(map(any, ends)), all(row[0] for row in ends)
    # The stock wrapper sets neither flag where some agents terminate just as the others are truncated.
    truncated = all(row[1] for row in ends) or (done and not terminated)
    return {"done": np.array([done]), "terminated": np.array([terminated]), "truncated": np.array([truncated])}


def _column(flags: Iterable[bool]) -> Array:
    return np.array([[flag] for flag in flags])
