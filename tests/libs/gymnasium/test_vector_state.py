"""Vector envs and wrappers that keep state of their own give a plain loop's data or a clear error."""

import copy
import warnings
from collections import deque
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.wrappers import vector as wrappers
from gymnasium.wrappers.utils import RunningMeanStd

import torchrl_devicekit as dk
from tests import plain, zoo
from tests.runs import roll

MODES = pytest.mark.parametrize("mode", list(AutoresetMode), ids=lambda mode: mode.name)
forked = partial(AsyncVectorEnv, context="fork")


class Counting(gymnasium.Env):
    """Observes how often it was reset, and the time. It earns 1 a step."""

    observation_space, action_space = zoo.box(high=1000, shape=(2,)), gymnasium.spaces.Discrete(2)

    def __init__(self, length, report=dict):
        self.length, self.report, self.resets = length, report, 0

    def reset(self, *, seed=None, options=None):
        self.resets, self.t = self.resets + 1, 0
        return np.float32([self.resets, 0]), self.report()

    def step(self, action):
        self.t += 1
        return np.float32([self.resets, self.t]), 1.0, self.t == self.length, False, self.report()


def counting(*lengths, kind=SyncVectorEnv, mode=AutoresetMode.NEXT_STEP):
    return kind([partial(Counting, length) for length in lengths], autoreset_mode=mode)


def plain_rewards(vector, mode, steps):
    """Each sub-env's rewards, but for those of autoresets."""
    vector.reset()
    rows, done = [[] for _ in range(vector.num_envs)], np.zeros(vector.num_envs, bool)
    while min(map(len, rows)) < steps:
        _, rewards, ended, _, _ = vector.step(np.zeros(vector.num_envs, int))
        for index in np.flatnonzero(~done):
            rows[index].append(rewards[index])
        done = ended & (mode == AutoresetMode.NEXT_STEP)
        if mode == AutoresetMode.DISABLED and ended.any():
            vector.reset(options={"reset_mask": ended})
    return np.array([row[:steps] for row in rows])


@MODES
@pytest.mark.parametrize("lengths", [(10, 200, 200, 200), (60, 60)], ids=str)
def test_another_sub_env_s_reset_leaves_normalised_rewards_alone(lengths, mode):
    def build():
        return wrappers.NormalizeReward(counting(*lengths, mode=mode))

    found = roll(dk.make_env(build(), device="cpu"), steps=190)["next", "reward"][1, :, 0]
    # In NEXT_STEP mode the plain loop's sub-envs lose a step to each autoreset, so its statistics differ a little.
    tolerance = 0.03 if mode == AutoresetMode.NEXT_STEP else 1e-6
    np.testing.assert_allclose(found[20:], plain_rewards(build(), mode, 190)[1, 20:], rtol=tolerance)


def test_max_steps_is_a_reset_to_the_return_of_its_own_sub_env():
    vector, alone = (wrappers.NormalizeReward(counting(*lengths), gamma=1) for lengths in [(3, 99), (99,)])
    roll(dk.make_env(vector, device="cpu", max_steps=5), steps=7)
    for steps in (5, 2):
        plain_rewards(alone, AutoresetMode.NEXT_STEP, steps)
    assert vector.accumulated_reward[1] == alone.accumulated_reward[0]


class Stateful(VectorWrapper):
    """Adds 1 to its state at each step, and starts it anew at a reset."""

    def __init__(self, env, new, add):
        super().__init__(env)
        self.new, self.add, self.state = new, add, new()

    def reset(self, *, seed=None, options=None):
        self.state = self.new()
        return super().reset(seed=seed, options=options)

    def step(self, actions):
        self.state = self.add(self.state)
        return super().step(actions)


def updated(statistics):
    statistics.update(np.ones((3, 2)))
    return statistics


STATES = {
    "array": (partial(np.zeros, 3), lambda state: state + 1),
    "tensor": (partial(torch.zeros, 3, 2), lambda state: state + 1),
    "list": (lambda: [0.0] * 3, lambda state: [item + 1 for item in state]),
    "frames": (lambda: deque([np.zeros((3, 2))] * 2), lambda state: deque([state[1], state[1] + 1])),
    "clock": (int, lambda state: state + 1),
    "statistics": (partial(RunningMeanStd, shape=(2,)), updated),
}


@pytest.mark.parametrize("name", STATES)
def test_a_wrapper_that_forgets_every_sub_env_at_one_s_reset_is_named(name):
    with pytest.raises(dk.DeviceKitError, match=r"Stateful changed its 'state'.*only \[0\].*reset_mask"):
        roll(dk.make_env(Stateful(counting(3, 9, 9), *STATES[name]), device="cpu"))
    assert roll(dk.make_env(Stateful(counting(3, 9, 9, mode="SameStep"), *STATES[name]), device="cpu")).shape == (3, 18)


class Careful(VectorWrapper):
    """Rewards the time since each sub-env's own reset, and keeps some records."""

    def __init__(self, env):
        super().__init__(env)
        self.times, self.own, self.resets, self.log = np.zeros(3), [[0], [0], [0]], 0, []

    def reset(self, *, seed=None, options=None):
        for index in np.flatnonzero((options or {}).get("reset_mask", np.ones(3))):
            self.times[index], self.own[index] = 0, [0]
        self.latest, info = super().reset(seed=seed, options=options)
        self.resets += 1
        self.log.append(self.resets)
        return self.latest, info

    def step(self, actions):
        self.latest, _, *rest = super().step(actions)
        self.times += 1
        self.own = [[time] for time in self.times]
        return self.latest, self.times, *rest


def test_a_wrapper_that_honours_the_mask_runs():
    data = roll(dk.make_env(Careful(counting(3, 4, 9)), device="cpu"))["next"]
    assert torch.equal(data["reward"][..., 0], data["observation"][..., 1])


@pytest.mark.parametrize("options", [{}, {"seed": 0}, {"info_keys": ["x"]}], ids=str)
def test_an_async_env_that_was_stepped_before_stores_no_false_transition(options):
    def step_to_an_end():
        vector.reset()
        while not vector.step(np.zeros(2, int))[2][0]:
            pass

    vector = forked([partial(Counting, length, lambda: {"x": 0.5}) for length in (3, 5)])
    step_to_an_end()
    env = dk.make_env(vector, device="cpu", **options)
    for _ in range(2):
        data = roll(env, steps=3)
        assert (data["next", "observation"] - data["observation"] == torch.tensor([0, 1])).all()
        step_to_an_end()
    env.close()


def test_an_async_env_that_ignores_a_reset_is_refused_with_its_fix():
    vector = counting(1, 5, kind=partial(forked, shared_memory=False))
    with pytest.raises(dk.DeviceKitError, match="shared_memory=True or autoreset_mode='Disabled'"):
        dk.make_env(vector, device="cpu")
    vector.close()


def test_an_async_env_goes_on_after_a_rollout_until_all_have_ended():
    env = dk.make_env(counting(2, 5, kind=forked), device="cpu")
    env.rollout(9, break_when_any_done=False, break_when_all_done=True)
    data = roll(env, steps=6)
    assert (data["next", "observation"] - data["observation"] == torch.tensor([0, 1])).all()
    env.close()


@MODES
@pytest.mark.parametrize("first", [0, False, 0.0], ids=str)
def test_integers_for_a_float_info_give_one_warning(first, mode):
    makers = [partial(Counting, 3, lambda cost=cost: {"cost": cost, "n": 1}) for cost in (first, 0.5)]
    env = dk.make_env(SyncVectorEnv(makers, autoreset_mode=mode), device="cpu", info_keys={"cost": 0.0, "n": 0})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        costs = roll(env)["next", "cost"][1]
    said = [str(warning.message) for warning in caught if "came as integers" in str(warning.message)]
    if isinstance(first, float):
        assert not said and (costs == 0.5).all()
    else:
        assert len(said) == 1 and "'cost'" in said[0]


class Native(VectorEnv):
    """A vector env of no known kind, without autoreset."""

    metadata = {"autoreset_mode": AutoresetMode.DISABLED}  # noqa: RUF012

    def __init__(self, honours_mask):
        inner = self.inner = SyncVectorEnv([zoo.ZooEnv] * 3, autoreset_mode="Disabled")
        self.num_envs, self.honours_mask, self.step = 3, honours_mask, inner.step
        self.single_observation_space = inner.single_observation_space
        self.single_action_space = inner.single_action_space

    def reset(self, *, seed=None, options=None):
        return self.inner.reset(seed=seed, options=copy.copy(options) if self.honours_mask else None)


def test_a_native_vector_env_must_honour_the_mask_and_takes_one_seed():
    env = dk.make_env(Native(True), device="cpu", seed=4)
    plain.assert_replays([zoo.ZooEnv() for _ in range(3)], roll(env), 4)
    with pytest.raises(dk.DeviceKitError, match="takes one seed"):
        env.set_seed(1, static_seed=True), env.reset()
    with pytest.raises(dk.DeviceKitError, match="Native changed 'observation' of sub-env"):
        roll(dk.make_env(Native(False), device="cpu", seed=4))
