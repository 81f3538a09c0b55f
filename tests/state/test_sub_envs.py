"""What other code does to an env's simulators is noticed, and an assignment that would miss them is refused."""

from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from torchrl.envs import GymWrapper, PendulumEnv, TransformedEnv

import torchrl_devicekit as dk
from tests.collect.stateful import false_rows
from torchrl_devicekit.state.sub_envs import make_step_reader

make_env = partial(dk.make_env, device="cpu")


class Subclass(TransformedEnv):
    pass


#: Each makes an env from a function that builds a simulator.
ENVS = {
    "one": lambda make: make_env(make()),
    "frame_skip": lambda make: make_env(make, frame_skip=2),
    "batch": lambda make: make_env(make, num_envs=2),
    "vector": lambda make: make_env(SyncVectorEnv([make] * 2)),
    "stock": lambda make: make_env(GymWrapper(make()), frame_skip=2),
    "stock vector": lambda make: make_env(GymWrapper(SyncVectorEnv([make] * 2, autoreset_mode="Disabled"))),
    "subclass": lambda make: make_env(Subclass(GymWrapper(make()))),
    "stock batch": lambda make: make_env(lambda: GymWrapper(make()), num_envs=2),
}


@pytest.mark.parametrize("name", ENVS)
def test_the_mark_changes_with_each_step_and_reset_of_a_simulator_and_with_nothing_else(name):
    def make():
        made.append(gymnasium.make("Pendulum-v1"))
        return made[-1]

    made = []
    env = ENVS[name](make)
    env.reset()
    simulator = made[-1]
    step, seed = partial(simulator.step, simulator.action_space.sample()), partial(simulator.unwrapped.reset, seed=0)
    for use in (simulator.reset, step, seed, seed, env.reset):
        mark = (read := make_step_reader(env))()
        env.state_dict(), env.rand_action()
        assert read() == mark
        use()
        assert read() != mark


def test_the_mark_changes_with_a_reset_of_an_atari_game():
    gymnasium.register_envs(pytest.importorskip("ale_py"))
    env = make_env(simulator := gymnasium.make("ALE/Pong-v5", obs_type="ram"))
    env.rollout(2)
    mark = (read := make_step_reader(env))()
    simulator.reset()
    assert read() != mark


@pytest.mark.parametrize("other", [make_env, GymWrapper, lambda simulator: simulator])
def test_an_evaluation_on_the_same_simulator_leaves_no_false_transition(other):
    simulator = gymnasium.make("Pendulum-v1")
    evaluation, collector = other(simulator), dk.make_collector(make_env(simulator), None, frames_per_batch=5)
    collector.next()
    evaluation.reset()
    assert false_rows(collector.next()) == []


class Counting(gymnasium.Env):
    """It has no time limit, and draws nothing."""

    observation_space, action_space = gymnasium.spaces.Box(0, 99, (1,)), gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time += 1
        return np.full(1, self.time, np.float32), 0.0, False, False, {}


@pytest.mark.parametrize("parallel", [False, True])
def test_a_reset_that_draws_nothing_is_noticed_without_a_time_limit(parallel):
    make = partial(gymnasium.make, EnvSpec("Counting-v0", Counting))
    env = make_env(make, num_envs=1, parallel=parallel)
    collector, starts = dk.make_collector(env, None, frames_per_batch=3), []
    reset = partial(env.call, "reset") if parallel else env.gym_env[0].reset
    for use in (partial(env.get_attr, "time"), reset, reset, partial(env.set_attr, "level", 1)):
        batch = collector.next()
        assert (batch["next", "observation"] == batch["observation"] + 1).all()
        starts.append(batch["observation"][0, 0].item())
        use()
    assert [*starts, collector.next()["observation"][0, 0].item()] == [0, 3, 0, 0, 3]
    collector.shutdown()


@pytest.mark.parametrize(
    "build",
    [
        *(ENVS[name] for name in ("one", "batch", "vector", "stock", "stock batch")),
        lambda make: make_env(AsyncVectorEnv([make], context="fork")),
        lambda make: make_env(PendulumEnv()),
        dk.GymnasiumEnv,
        lambda make: make_env(make, num_envs=2).base_env,
    ],
)
def test_assigning_to_a_simulators_attribute_is_refused_with_a_fix_that_works(build):
    env = build(partial(gymnasium.make, "Pendulum-v1"))
    if isinstance(getattr(env, "base_env", None), PendulumEnv):
        env.base_env.g = 10
    with pytest.raises(dk.DeviceKitError, match=r"env.set_attr\('g', value\)"):
        env.g = 3
    env.set_attr("g", 3)
    env.note = "my own"
    assert set(env.get_attr("g")) == {3} and env.note == "my own"
    env.close()


@pytest.mark.parametrize("use", ["rollout", "batch"])
def test_an_assignment_to_a_stock_wrapper_is_refused_at_its_next_use(use):
    collector = dk.make_collector(make_env("Pendulum-v1"), None, frames_per_batch=2, max_frames_per_traj=9)
    env, run = collector.env, collector.next if use == "batch" else partial(collector.env.rollout, 2)
    env.g, env.note = 3, "my own"
    with pytest.raises(dk.DeviceKitError, match=r"env.set_attr\('g', value\)"):
        run()
    assert env.g == 10
    env.set_attr("g", 3)
    assert len(run()) == 2 and (env.g, env.note) == (3, "my own")


def test_assigning_to_an_attribute_of_a_vector_env_without_sub_envs_is_refused():
    env = make_env(gymnasium.make_vec("CartPole-v1", 1, vectorization_mode="vector_entry_point"))
    with pytest.raises(dk.DeviceKitError, match="set_attr"):
        env.gravity = 3
    assert env.gravity == 9.8
