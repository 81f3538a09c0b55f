"""One PettingZoo env of either API, as a function from the acting agents' actions to what each agent gets."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.libs.common.codecs import as_number
from torchrl_devicekit.libs.common.protocol import Options

Agent = Hashable
ByAgent = Mapping[Agent, object]


@dataclass
class Frame:
    """What an env shows after a reset or a step, by agent. It may share memory with the env."""

    observations: ByAgent
    infos: Mapping[Agent, Any]
    #: The agents whose actions the next step takes.
    acting: list[Agent]
    rewards: dict[Agent, float]
    #: ``terminated`` and ``truncated`` of each agent that took part.
    ends: dict[Agent, tuple[bool, bool]]


def is_pettingzoo(env: object) -> bool:
    """Whether ``env`` is PettingZoo's. If the library has not been imported, it cannot be."""
    library = sys.modules.get("pettingzoo")
    return library is not None and isinstance(env, (library.ParallelEnv, library.AECEnv))


def is_turn_based(env: object) -> bool:
    """Whether ``env`` has PettingZoo's AEC API."""
    return is_pettingzoo(env) and isinstance(env, sys.modules["pettingzoo"].AECEnv)


class ParallelGame:
    """All agents that are present act at once."""

    def __init__(self, env: Any) -> None:
        self.env = env

    def reset(self, seed: int | None, options: Options) -> Frame:
        result = _reset(self.env.reset, seed, options)
        observations, infos = _require_dicts(result, "reset", ("observations", "infos"))
        return Frame(observations, infos, list(self.env.agents), {}, {})

    def step(self, actions: dict[Agent, object]) -> Frame:
        names = "observations", "rewards", "terminations", "truncations", "infos"
        observations, rewards, terminations, truncations, infos = _require_dicts(self.env.step(actions), "step", names)
        rewards, ends = _read_rewards(rewards), _read_ends(terminations, truncations)
        return Frame(observations, infos, list(self.env.agents), rewards, ends)


class TurnGame:
    """One agent acts at a time. The turns in which PettingZoo only removes an agent that has ended are not steps."""

    def __init__(self, env: Any) -> None:
        self.env = env

    def reset(self, seed: int | None, options: Options) -> Frame:
        env = self.env
        _reset(env.reset, seed, options)
        return Frame(self._observe(), env.infos, [env.agent_selection], {}, {})

    def step(self, actions: dict[Agent, object]) -> Frame:
        env = self.env
        env.step(actions[env.agent_selection])
        rewards, ends = _read_rewards(env.rewards), _read_ends(env.terminations, env.truncations)
        observations, infos = self._observe(), dict(env.infos)
        if not all(map(any, ends.values())) and any(ends[env.agent_selection]):
            while any(ends[env.agent_selection]):
                env.step(None)
                ends |= _read_ends(env.terminations, env.truncations)
            # What an agent sees, its legal moves above all, may depend on whose turn it is.
            observations, infos = observations | self._observe(), infos | env.infos
        return Frame(observations, infos, [env.agent_selection] if env.agents else [], rewards, ends)

    def _observe(self) -> dict[Agent, object]:
        # Copies, since an env may draw each agent's view in one buffer.
        return {agent: copy.deepcopy(self.env.observe(agent)) for agent in self.env.agents}


def _reset(reset: Callable[..., Any], seed: int | None, options: Options) -> Any:
    return reset(seed=seed) if options is None else reset(seed=seed, options=copy.copy(options))


def _require_dicts(result: object, method: str, names: tuple[str, ...]) -> tuple[Any, ...]:
    if not isinstance(result, tuple) or len(result) != len(names) or not all(isinstance(r, Mapping) for r in result):
        raise DeviceKitError(
            f"The env's {method} returned {result!r:.60}, expected ({', '.join(names)}), each a dict by agent. "
            "Port it to PettingZoo's parallel API."
        )
    return result


def _read_rewards(rewards: ByAgent) -> dict[Agent, float]:
    return {agent: as_number(reward, "reward") for agent, reward in rewards.items()}


def _read_ends(terminations: ByAgent, truncations: ByAgent) -> dict[Agent, tuple[bool, bool]]:
    if terminations.keys() != truncations.keys():
        raise DeviceKitError(
            f"The env has terminations for {list(terminations)} and truncations for {list(truncations)}, "
            "expected both for the same agents. Correct its step."
        )
    return {
        agent: (bool(as_number(ended, "terminated")), bool(as_number(truncations[agent], "truncated")))
        for agent, ended in terminations.items()
    }
