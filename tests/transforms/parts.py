"""Envs for the normalizers' tests."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from torchrl import envs
from torchrl.data import Unbounded


class Pays(gymnasium.Env):
    """Each step's observation and reward depend on its number alone. Its info has a cost of 5."""

    observation_space, action_space = Box(-np.inf, np.inf, (1,), np.float64), Discrete(2)

    def __init__(self, length=7, scale=1.0):
        self.length, self.scale = length, scale

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self.observe(), {"cost": np.float64(5)}

    def step(self, action):
        self.time += 1
        reward = self.scale * float(np.float32(1 + np.sin(self.time * self.length)))
        return self.observe(), reward, self.time == self.length, False, {"cost": np.float64(5)}

    def observe(self):
        return np.array([100.0 + self.time])


class Masked(Pays):
    """Observes a mask as well."""

    def __init__(self, dtype=np.int8):
        super().__init__()
        self.observation_space = Dict(observation=Pays.observation_space, action_mask=Box(0, 1, (2,), dtype))

    def observe(self):
        mask = np.array([1, self.time % 2], self.observation_space["action_mask"].dtype)
        return {"observation": super().observe(), "action_mask": mask}


def stock_with_info():
    reader = envs.default_info_dict_reader(["cost"], spec=[Unbounded((), dtype=torch.float64)])
    return envs.GymWrapper(Pays()).set_info_dict_reader(reader)


def two_agents(log):
    """Both agents see N(100, 1) and earn 1 a step; a_1 leaves after 3 steps of 10. ``log`` gets what those left see."""
    pettingzoo = pytest.importorskip("pettingzoo")

    class TwoAgents(pettingzoo.ParallelEnv):
        def __init__(self):
            self.metadata, self.possible_agents, self.rng = {}, ["a_0", "a_1"], np.random.default_rng(0)

        def observation_space(self, agent):
            return Pays.observation_space

        def action_space(self, agent):
            return Pays.action_space

        def observe(self, agents):
            seen = {agent: 100 + self.rng.normal(size=1) for agent in agents}
            log.append([seen[agent][0] if agent in self.agents else np.nan for agent in self.possible_agents])
            return seen

        def reset(self, seed=None, options=None):
            self.time, self.agents = 0, list(self.possible_agents)
            return self.observe(self.agents), {agent: {"cost": 5.0} for agent in self.agents}

        def step(self, actions):
            self.time, acted = self.time + 1, self.agents
            ended = {agent: self.time >= (3 if agent == "a_1" else 10) for agent in acted}
            self.agents = [agent for agent in acted if not ended[agent]]
            info = {agent: {"cost": 5.0} for agent in acted}
            return self.observe(acted), dict.fromkeys(acted, 1.0), ended, dict.fromkeys(acted, False), info

    env = envs.PettingZooWrapper(TwoAgents(), use_mask=True, done_on_any=False, categorical_actions=True)
    log.clear()
    return env
