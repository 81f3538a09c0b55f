"""Envs of every library that ``make_env`` takes, and vector rewards."""

import gymnasium
import numpy as np
import pytest
from torchrl.envs import GymWrapper

from tests.check.faults import carried, summary
from tests.zoo import ZooEnv, box
from torchrl_devicekit import check_env


def need(name):
    return pytest.importorskip(name)


def atari():
    gymnasium.register_envs(need("ale_py"))
    return gymnasium.make_vec("ALE/Pong-v5", num_envs=2, max_num_frames_per_episode=48)


def pair(value=lambda time: 2.0):
    """A PettingZoo parallel env of 6 steps, whose a_1 leaves after 2. Its space does not hold the padding's zeros."""

    class Pair(need("pettingzoo").ParallelEnv):
        metadata, possible_agents = {"name": "pair"}, ["a_0", "a_1"]

        def observation_space(self, agent):
            return box(np.float64, 1, 5, (1,))

        def action_space(self, agent):
            return gymnasium.spaces.Discrete(2)

        def reset(self, seed=None, options=None):
            self.time, self.agents = 0, list(self.possible_agents)
            return {agent: np.ones(1) for agent in self.agents}, {agent: {} for agent in self.agents}

        def step(self, actions):
            self.time += 1
            ended = {agent: self.time >= (2 if agent == "a_1" else 6) for agent in self.agents}
            self.agents = [agent for agent in ended if not ended[agent]]
            seen = {agent: np.full(1, value(self.time)) for agent in ended}
            return seen, dict.fromkeys(ended, 1.0), ended, dict.fromkeys(ended, False), {agent: {} for agent in ended}

    return Pair()


class TwoRewards(ZooEnv):
    reward_space = box(np.float64, -np.inf, np.inf, (2,))
    rewards = (1.0, -0.5)

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, np.array(self.rewards), *rest


SOUND = {
    "PettingZoo": pair,
    "PettingZoo in turns": lambda: need("pettingzoo.utils.conversions").parallel_to_aec(pair()),
    "dm_control": lambda: need("dm_control.suite").load("cartpole", "swingup", task_kwargs={"time_limit": 0.06}),
    "VMAS": lambda: need("vmas").make_env("balance", num_envs=2, max_steps=6),
    "EnvPool": lambda: need("envpool").make("Pendulum-v1", env_type="gymnasium", num_envs=2, max_episode_steps=6),
    "ALE": atari,
    "vector reward": TwoRewards,
    "vector reward under a stock wrapper": lambda: carried(env=GymWrapper(TwoRewards())),
    "vector reward in a batch": lambda: carried(env=TwoRewards, num_envs=2, frame_skip=2),
}


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_env_has_no_findings(name, monkeypatch):
    monkeypatch.setenv("MUJOCO_GL", "disable")
    report = check_env(SOUND[name], steps=8)
    assert report.findings == [], str(report)
    assert report.episodes > 0


def test_a_built_env_is_named_and_an_agent_that_leaves_ends_no_episode():
    report = check_env(pair(), steps=12)
    assert (report.env, report.findings, report.steps, report.episodes) == ("Pair", [], 27, 4)


@pytest.mark.parametrize(("value", "code"), [(np.nan, "non-finite"), (9.0, "out-of-bounds"), (1e39, "overflow")])
def test_an_agents_fault_is_found_with_its_group_and_the_users_step(value, code):
    env = pair(lambda time: value if time == 4 else 2.0)
    (finding,) = check_env(env, steps=8).findings
    assert (finding.code, finding.key) == (code, ("a", "observation"))
    assert finding.location == f"{__file__}:{env.step.__code__.co_firstlineno}"


@pytest.mark.parametrize(("rewards", "code"), [((1.0, np.inf), "non-finite"), ((1.0, 2.0, 3.0), "shape-mismatch")])
def test_a_vector_reward_is_held_against_its_space(rewards, code):
    env = TwoRewards()
    env.rewards = rewards
    assert summary(check_env(env, steps=6)) == {("error", code, "reward", None)}
