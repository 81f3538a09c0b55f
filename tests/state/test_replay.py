"""An env that replays its saved episodes goes on as the unbroken one does, or says why it cannot."""

import io
import os
import random
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import wrappers
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper
from torchrl.envs import GymEnv

import torchrl_devicekit as dk
from tests import zoo
from tests.collect.stateful import Arcade
from tests.runs import assert_same, general
from tests.torchrl_envs import Walk
from torchrl_devicekit.state.replay import check_episodes, record_episodes, replay_episodes, save_episodes, vary_seed

os.environ.setdefault("MUJOCO_GL", "disable")
make_env = partial(dk.make_env, device="cpu")


def play(env, data, steps, seed=0):
    """Some steps with seeded legal actions, and the data from which the next one starts."""
    torch.manual_seed(seed)
    seen = []
    for _ in range(steps):
        step, data = env.step_and_maybe_reset(env.rand_action(data.clone()))
        seen.append(step.clone())
    return seen, data


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def start(env, steps, **reset):
    record_episodes(env)
    return play(env, env.reset(**reset), steps)[1]


def assert_resumes(make, stop=11, more=14, **reset):
    first, second = make(), make()
    data = start(first, stop, **reset)
    state = through_a_file(save_episodes(first))
    assert replay_episodes(second, state) == [None] * first.batch_size.numel()
    assert save_episodes(second) == state
    for got, expected in zip(*(play(env, data, more, seed=1)[0] for env in (second, first)), strict=True):
        assert_same(got, expected)
    first.close(), second.close()


def normalised():
    return wrappers.NormalizeReward(wrappers.NormalizeObservation(zoo.ZooEnv()))


def vector(mode):
    env = SyncVectorEnv([zoo.ZooEnv] * 3, autoreset_mode=mode)
    return wrappers.vector.NormalizeReward(env) if mode == AutoresetMode.NEXT_STEP else env


def spread():
    return pytest.importorskip("mpe2.simple_spread_v4").parallel_env(max_cycles=7)


def tictactoe():
    return pytest.importorskip("pettingzoo.classic.tictactoe_v3").env()


def pursuit():
    return pytest.importorskip("pettingzoo.sisl.pursuit_v6").parallel_env(max_cycles=4, n_evaders=3, n_pursuers=2)


def cartpole():
    return pytest.importorskip("dm_control.suite").load("cartpole", "swingup", {"time_limit": 0.07})


def pong():
    gymnasium.register_envs(pytest.importorskip("ale_py"))
    return gymnasium.make("ALE/Pong-v5", obs_type="ram", max_episode_steps=9)


def hopper():
    pytest.importorskip("mujoco")
    return gymnasium.make("Hopper-v5", max_episode_steps=8)


class OwnGenerators(zoo.ZooEnv):
    """Draws from one generator of each kind. No seed reaches them."""

    def __init__(self):
        super().__init__()
        self.python, self.legacy, self.torch = random.Random(), np.random.RandomState(), torch.Generator()
        self.torch.seed()

    def observe(self):
        return np.float32([self.python.random(), self.legacy.rand(), torch.rand((), generator=self.torch)])


class Overwrites(zoo.ZooEnv):
    def step(self, action):
        self.pushed = action.copy()
        action[...] = 0
        return super().step(action)

    def observe(self):
        return np.resize(self.pushed, 3) if self.t else super().observe()


def ported():
    return GymEnv("CartPole-v1", frame_skip=2)


CASES = {
    "one": (zoo.ZooEnv, {}),
    "serial": (zoo.ZooEnv, {"num_envs": 3}),
    "parallel": (normalised, {"num_envs": 3, "parallel": 2}),
    "frame_skip": ("CartPole-v1", {"num_envs": 2, "frame_skip": 3}),
    "text": (zoo.ZOO["text_obs"], {"num_envs": 2}),
    "dict_action": (zoo.ZOO["dict_action"], {}),
    "reused_buffer": (zoo.ZOO["reused_buffer_f64"], {}),
    "overwritten_action": (Overwrites, {}),
    "own_generators": (OwnGenerators, {}),
    "nested_generators": (Arcade, {"num_envs": 2}),
    "pursuit": (pursuit, {}),
    "statistics": (normalised, {}),
    "mujoco": (hopper, {"num_envs": 2}),
    "atari": (pong, {}),
    "pettingzoo": (spread, {"num_envs": 2}),
    "masks": (tictactoe, {"num_envs": 2}),
    "dm_control": (cartpole, {}),
    "ported": (ported, {"frame_skip": 2}),
    "ported_serial": (ported, {"num_envs": 2}),
    **{f"vector_{mode.name}": (partial(vector, mode), {}) for mode in AutoresetMode},
}


@pytest.mark.parametrize(("seed", "stop"), [(3, 2), (None, 11)], ids=["first_episode", "unseeded"])
@pytest.mark.parametrize("name", CASES)
def test_a_replayed_env_goes_on_as_the_unbroken_one(name, seed, stop):
    source, options = CASES[name]
    assert_resumes(lambda: make_env(source, seed=seed, **options), stop)


@pytest.mark.parametrize("source", [zoo.ZooEnv, ported])
def test_steps_that_torchrl_takes_are_recorded_too(source):
    assert_resumes(lambda: general(make_env(source, seed=0)))


def test_the_options_of_a_reset_are_replayed():
    assert_resumes(lambda: make_env("Pendulum-v1"), stop=3, options={"x_init": 0.1, "y_init": 0.1})


@pytest.mark.parametrize("source", ["CartPole-v1", ported, partial(vector, AutoresetMode.SAME_STEP)])
def test_recording_changes_no_data_and_keeps_the_fast_path(source):
    plain, recorded = make_env(source, seed=0), make_env(source, seed=0)
    record_episodes(recorded)
    for got, expected in zip(*(play(env, env.reset(), 25)[0] for env in (recorded, plain)), strict=True):
        assert_same(got, expected)
    assert recorded.lean is not None


def test_the_state_grows_with_the_running_episode_alone():
    env = make_env("Pendulum-v1", max_episode_steps=20, seed=0)
    data, sizes = start(env, 1), []
    for steps in (0, 18, 102):
        data = play(env, data, steps)[1]
        sizes.append(len(save_episodes(env)["episodes"]))
    assert sizes[2] < sizes[0] + 400 < sizes[1]


class Careless(zoo.ZooEnv):
    def observe(self):
        return np.random.rand(3).astype(np.float32)


class Fragile(zoo.ZooEnv):
    broken = False

    def step(self, action):
        if self.broken:
            self.broken = False
            raise OSError("no licence")
        return super().step(action)


def test_a_sub_env_that_does_not_come_back_says_why_and_spares_the_others():
    first, second = (make_env(Fragile, num_envs=2, parallel=1, seed=0) for _ in range(2))
    data = start(first, 2)
    second.set_attr("broken", [False, True])
    fine, reason = replay_episodes(second, save_episodes(first))
    assert fine is None and "no licence" in reason
    restarted = second.reset(data.clone().set("_reset", torch.tensor([[False], [True]])))
    assert second.get_attr("t") == (2, 0)
    assert_same(play(second, restarted, 9)[0][-1][0], play(first, data, 9)[0][-1][0])
    first.close(), second.close()


def test_an_env_that_draws_from_a_global_generator_is_caught():
    first = make_env(Careless, seed=0)
    start(first, 2)
    state = save_episodes(first)
    (reason,) = replay_episodes(make_env(Careless, seed=0), state)
    assert "did not end in the saved observation" in reason


def pool():
    return pytest.importorskip("envpool").make("CartPole-v1", env_type="gymnasium", num_envs=2)


@pytest.mark.parametrize(
    ("source", "why"),
    [
        (pool, "cannot be replayed"),
        (Walk, "a Walk cannot be replayed"),
        (lambda: type("Mine", (VectorWrapper,), {})(vector(AutoresetMode.DISABLED)), "the vector wrapper Mine"),
    ],
)
def test_an_env_that_cannot_be_replayed_says_why(source, why):
    first = make_env(source)
    start(first, 2)
    reasons = replay_episodes(make_env(source), through_a_file(save_episodes(first)))
    assert len(reasons) == first.batch_size.numel() and all(why in reason for reason in reasons)


def test_an_episode_that_was_not_recorded_whole_says_so():
    env = make_env(zoo.ZooEnv)
    env.reset()
    assert "no episode had begun" in replay_episodes(env, save_episodes(env))[0]
    env.reset(options={"task": object()})
    assert "type object cannot be saved" in replay_episodes(env, save_episodes(env))[0]


def test_a_mismatched_state_is_refused():
    start(env := make_env(zoo.ZooEnv, seed=0), 3)
    state = save_episodes(env)
    for unlike in (make_env(zoo.ZooEnv, num_envs=2), make_env(Careless), make_env(ported, num_envs=2)):
        with pytest.raises(dk.DeviceKitError, match="were saved from ZooEnv"):
            check_episodes(unlike, state)


def seeded_by_its_maker():
    (env := zoo.ZooEnv()).reset(seed=0)
    return env


@pytest.mark.parametrize(
    "make",
    [
        partial(make_env, zoo.ZooEnv, num_envs=2, seed=0),
        partial(make_env, ported, num_envs=2, seed=0),
        partial(make_env, seeded_by_its_maker),
        lambda: make_env(dk.GymnasiumEnv(zoo.ZooEnv, seed=0)),
        partial(make_env, pool),
    ],
)
def test_a_varied_seed_gives_other_episodes_that_depend_on_the_salt(make):
    def first_observation(salt):
        env = make()
        if salt is not None:
            vary_seed(env, salt)
        return tuple(env.reset()["observation"].flatten().tolist())

    usual, varied, again, other = map(first_observation, (None, 1, 1, 2))
    assert varied == again and len({usual, varied, other}) == 3
