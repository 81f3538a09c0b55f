"""Small PettingZoo envs, and a plain loop to hold an env's data against."""

import numpy as np
import pytest
from gymnasium import spaces

pettingzoo = pytest.importorskip("pettingzoo")


class Party(pettingzoo.ParallelEnv):
    """Agents see N(100, 1) and earn ``level`` a step. Each stays from one time to another, and ends in its own way."""

    metadata, render_mode, level = {"name": "party"}, None, 1.0

    def __init__(self, stays=None, cut=(), jitter=0):
        self.stays = stays or {"a_0": (0, 10), "a_1": (0, 3)}
        self.possible_agents, self.cut, self.jitter = list(self.stays), cut, jitter
        self.rng = np.random.default_rng(0)

    def observation_space(self, agent):
        return spaces.Box(-np.inf, np.inf, (1,), np.float64)

    def action_space(self, agent):
        return spaces.Discrete(3)

    def set_level(self, level):
        self.level = level

    def observe(self, agent):
        return 100 + self.rng.normal(size=1)

    def info(self, agent):
        return {"cost": 0.5 * self.time if self.time else 0}

    def reset(self, seed=None, options=None):
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        self.time, self.delay = 0, self.rng.integers(self.jitter + 1)
        self.agents = [agent for agent, (start, _) in self.stays.items() if start == 0]
        return {a: self.observe(a) for a in self.agents}, {a: self.info(a) for a in self.agents}

    def step(self, actions):
        self.time, self.actions = self.time + 1, actions
        there = self.agents + [agent for agent, (start, _) in self.stays.items() if start == self.time]
        rewards = {agent: self.level + self.bonus(actions[agent]) if agent in self.agents else 0 for agent in there}
        ends = {agent: self.time >= self.stays[agent][1] + self.delay for agent in there}
        self.agents = [agent for agent in there if not ends[agent]]
        terminations, truncations = ({a: ends[a] and (a in self.cut) == way for a in there} for way in (False, True))
        return {a: self.observe(a) for a in there}, rewards, terminations, truncations, {a: self.info(a) for a in there}

    def bonus(self, action):
        return 0.0


class Paid(Party):
    """The reward tells the action."""

    def bonus(self, action):
        return 0.25 * action


class Doors(Party):
    """One door of three is locked, and trying it costs 100. The mask is in the observation or in ``info``."""

    def __init__(self, where="observation", **options):
        super().__init__(**options)
        self.where = where

    def observation_space(self, agent):
        view = super().observation_space(agent)
        mask = spaces.Box(0, 1, (3,), np.int8)
        return spaces.Dict(view=view, action_mask=mask) if self.where == "observation" else view

    def legal(self):
        return (np.arange(3) != self.time % 3).astype(np.int8)

    def observe(self, agent):
        view = super().observe(agent)
        return {"view": view, "action_mask": self.legal()} if self.where == "observation" else view

    def info(self, agent):
        return {"action_mask": self.legal()} if self.where == "info" else {}

    def bonus(self, action):
        return -100.0 * (action == (self.time - 1) % 3)


def stock(env, **options):
    from torchrl.envs import PettingZooWrapper

    return PettingZooWrapper(env, use_mask=True, done_on_any=False, **options)


def assert_replays(raw, data, group_map, seed, frame_skip=1):
    """Feed one env's stored actions, which are indices or floats, to a raw parallel env, and compare all it gives."""
    place = {agent: (group, row) for group, agents in group_map.items() for row, agent in enumerate(agents)}

    def assert_sees(stored, seen):
        for agent, (group, row) in place.items():
            assert stored[group, "mask"][row].item() == (agent in raw.agents)
            if agent in seen:
                np.testing.assert_array_equal(stored[group, "observation"][row], np.float32(seen[agent]))

    seen, _ = raw.reset(seed=seed)
    for step in data.cpu():
        assert_sees(step, seen)
        seen, earned, ended = {}, dict.fromkeys(place, 0.0), {}
        for _ in range(frame_skip):
            actions = {agent: step[place[agent][0], "action"][place[agent][1]].numpy()[()] for agent in raw.agents}
            observations, rewards, terminations, truncations, _ = raw.step(actions)
            seen |= observations
            earned = {agent: total + rewards.get(agent, 0) for agent, total in earned.items()}
            ended |= {agent: [terminations[agent], truncations[agent]] for agent in terminations}
            if not raw.agents or set(raw.agents) - set(actions):
                break
        assert_sees(step["next"], seen)
        for agent, (group, row) in place.items():
            assert step["next", group, "reward"][row].item() == np.float32(earned[agent])
            flags = [step["next", group, flag][row].item() for flag in ("terminated", "truncated")]
            assert flags == ended.get(agent, [True, True])
        assert step["next", "done"].item() == (not raw.agents)
        if not raw.agents:
            seen, _ = raw.reset()
