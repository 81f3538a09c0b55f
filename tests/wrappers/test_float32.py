"""``Float32`` gives Gymnasium's users the dtypes that ``make_env`` gives."""

import pickle
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence, Text, Tuple
from gymnasium.utils.env_checker import check_env

import torchrl_devicekit as dk
from torchrl_devicekit.wrappers import Float32

pytestmark = pytest.mark.filterwarnings("ignore:.*WARN")
DTYPES = [np.bool_, np.int8, np.uint8, np.uint16, np.uint32, np.uint64, np.int64, np.float16, np.float32, np.float64]


class Strict(gymnasium.Env):
    """Observes samples of its space, takes only what its action space holds, and keeps the last action."""

    reward, observation = 0.0, None

    def __init__(self, action_space, observation_space=None):
        self.action_space = action_space
        self.observation_space = Box(-1, 1, (2,), np.float64) if observation_space is None else observation_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def observe(self):
        self.observation_space.seed(int(self.np_random.integers(1000)))
        self.seen = self.observation_space.sample() if self.observation is None else self.observation
        return self.seen

    def step(self, action):
        assert self.action_space.contains(action)
        assert not isinstance(self.action_space, Box) or action.dtype == self.action_space.dtype
        self.last = action
        return self.observe(), self.reward, False, False, {}


def small(dtype):
    return Strict(Box(-1, 1, (4,), dtype))


def test_actions_are_rounded_and_clipped():
    env = Float32(small(np.int8))
    assert env.reset()[0].dtype == env.action_space.dtype == np.float32
    env.step(np.float32([0.99, -0.6, 0.4, 7]))
    assert env.unwrapped.last.tolist() == [1, -1, 0, 1]
    env = Float32(Strict(Box(-0.1, 0.1, (2,), np.float64)))
    env.reset(), env.step([0.1, -np.inf])
    assert env.unwrapped.last.tolist() == [0.1, -0.1]


@pytest.mark.parametrize("dtype", DTYPES)
def test_spaces_and_values_are_make_env_s(dtype):
    def build():
        high = 1 if dtype is np.bool_ else 100.1 if np.dtype(dtype).kind == "f" else 100
        return Strict(Box(0, high, (3,), dtype), Box(0, high, (2,), dtype))

    wrapped, made = Float32(build()), dk.make_env(build(), device="cpu", seed=0)
    check_env(wrapped, skip_render_check=True)
    assert wrapped.action_space.high.tolist() == made.action_spec.high.tolist()
    wrapped.reset(seed=0)
    data = made.rand_step(made.reset())
    observation = wrapped.step(data["action"].numpy())[0]
    torch.testing.assert_close(torch.from_numpy(observation), data["next", "observation"], rtol=0, atol=0)
    np.testing.assert_array_equal(wrapped.unwrapped.last, made.gym_env.last, strict=True)


def nested():
    parts = [("z", Box(-1, 1, (), np.float64)), ("a", Tuple([Discrete(3, start=-1), Box(0, 255, (2, 2, 3), np.uint8)]))]
    parts += [("b", Dict(flags=MultiBinary(2), kinds=MultiDiscrete([2, 3], np.int8), name=Text(3)))]
    return Strict(Dict(parts), Dict(parts))


def test_nested_spaces_keep_their_order_pass_the_checker_and_pickle():
    env = pickle.loads(pickle.dumps(Float32(nested())))
    check_env(env, skip_render_check=True)
    observation = env.reset()[0]
    assert list(env.observation_space) == list(observation) == ["z", "a", "b"]
    assert (observation["z"].dtype, observation["a"][1].dtype) == (np.float32, np.uint8)
    action = env.action_space.sample()
    action["b"]["flags"] = np.float32([1, 0])  # As a Bernoulli policy gives them.
    env.step(action)
    assert action["a"][1].dtype == np.float32 and env.unwrapped.last["b"]["flags"].dtype == np.int8


def test_it_works_in_a_vector_env_and_is_rebuilt_from_a_spec():
    vector = gymnasium.vector.SyncVectorEnv([lambda: Float32(small(np.int8))] * 2)
    vector.reset(seed=0)
    assert vector.step(vector.action_space.sample())[0].dtype == np.float32
    assert type(gymnasium.make(Float32(gymnasium.make("Pendulum-v1")).spec)) is Float32
    with pytest.raises(dk.DeviceKitError, match="wrap each sub-env"):
        Float32(vector)


def test_what_cannot_be_carried_is_an_error_that_names_its_key():
    env = Float32(Strict(Box(-1, 1, (2,), np.int8), Dict(arm=Dict(angle=Box(-np.inf, np.inf, (1,), np.float64)))))
    env.reset()
    for action, message in (([np.nan, 0], "'action' holds nan"), ([0], r"'action' has shape \(1,\)")):
        with pytest.raises(dk.DeviceKitError, match=message):
            env.step(action)
    env.unwrapped.reward = 1e39
    with pytest.raises(dk.DeviceKitError, match=r"'reward' holds 1e\+39"):
        env.step([0, 0])
    env.unwrapped.observation = {"arm": {"angle": np.array([1e39])}}
    with pytest.raises(dk.DeviceKitError, match=r"\('arm', 'angle'\) holds 1e\+39 at index 0, which overflows"):
        env.reset()
    with pytest.raises(dk.DeviceKitError, match=r"'action' holds 1e\+39"):
        Float32(Strict(Box(1e39, 1e40, (1,), np.float64)))
    with pytest.raises(dk.DeviceKitError, match="PadSequences"):
        Float32(Strict(Discrete(2), Sequence(Discrete(2))))


@pytest.mark.parametrize("dtype", [np.int8, np.float16])
def test_td3_of_stable_baselines3_trains_on_small_actions(mps, dtype):
    learner = partial(pytest.importorskip("stable_baselines3").TD3, policy_kwargs={"net_arch": [8]}, device="mps")
    model = learner("MlpPolicy", Float32(small(dtype)), learning_starts=10, batch_size=8, buffer_size=100)
    assert_trains(model, 14)


def test_ppo_of_stable_baselines3_trains_on_mujoco(mps):
    pytest.importorskip("mujoco")
    learner = partial(pytest.importorskip("stable_baselines3").PPO, device="mps")
    env = Float32(gymnasium.make("InvertedPendulum-v5"))
    assert_trains(learner("MlpPolicy", env, n_steps=16, batch_size=16, n_epochs=1), 16)


def assert_trains(model, steps):
    before = torch.nn.utils.parameters_to_vector(model.policy.parameters()).clone()
    after = torch.nn.utils.parameters_to_vector(model.learn(steps).policy.parameters())
    assert after.device.type == "mps" and after.isfinite().all() and not torch.equal(before, after)
