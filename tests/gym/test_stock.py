"""Stepping past a stock GymEnv gives what its own step gives."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensordict import TensorDict
from torchrl.data import Unbounded, tensor_specs
from torchrl.envs import GymEnv, GymWrapper, SerialEnv, StepCounter, TransformedEnv, default_info_dict_reader

from tests import zoo
from torchrl_devicekit.gym import upstream
from torchrl_devicekit.gym.stock import direct_simulator


class Lenient(zoo.ZooEnv):
    """Takes any action, since TorchRL's are not always in the declared dtype. Its info is in a reused array."""

    def __init__(self, obs=None, act=None):
        super().__init__(obs, act)
        self.where = np.zeros(2)

    def info(self, obs, done):
        self.where += 1 / 3
        return {"where": self.where, **({"cost": np.float32(self.t / 7)} if self.t % 2 else {})}

    def step(self, action):
        self.actions.append(repr(action))
        self.t += 1
        done = self.t >= self._length
        return self.observe(), np.float32(0.1 * self.t), done and self.t < 7, done and self.t >= 7, self.info(0, done)


def reader():
    return default_info_dict_reader(["where", "cost"], [Unbounded((2,), dtype=torch.float64), Unbounded(())])


def arrays(tensordict):
    return {key: value.numpy().copy() for key, value in tensordict.items(True, True)}


def assert_equal(found, expected, rows=...):
    assert found.keys() == expected.keys()
    for key, value in expected.items():
        assert (type(found[key]), found[key].dtype, found[key].shape) == (np.ndarray, value.dtype, value.shape), key
        np.testing.assert_array_equal(found[key][rows], value[rows], err_msg=str(key))


def assert_steps_as_stock(make, change=lambda env: None, steps=14):
    """Run two envs side by side, and compare at the end, so that any reuse of memory shows."""
    stock, ours = make(), make()
    simulator = direct_simulator(ours)
    for env in (stock, ours):
        change(env)
        env.set_seed(3)
    pairs = [(simulator.reset(None), arrays(stock.reset()), ...)]
    for _ in range(steps):
        action = stock.full_action_spec.rand()
        given = arrays(action)
        for array in given.values():
            array.flags.writeable = False
        pairs.append((simulator.step(given), stepped := arrays(stock.step(action)["next"]), ...))
        if (done := stepped["done"]).any():
            request = TensorDict({"_reset": torch.from_numpy(done)}, stock.batch_size)
            rows = done[:, 0] if stock.batch_size else ...
            pairs.append((simulator.reset(done.reshape(-1)), arrays(stock.reset(request).exclude("_reset")), rows))
    for pair in pairs:
        assert_equal(*pair)
    return stock, ours


SPACES = {
    "float64": (zoo.box(np.float64), zoo.box(np.float64)),
    "scalar": (zoo.box(shape=()), zoo.box(np.int8)),
    "image": (zoo.box(np.uint8, 0, 255, (4, 4, 3)), spaces.MultiBinary(3)),
    "discrete": (spaces.Discrete(5), spaces.Discrete(3)),
    "multidiscrete": (spaces.MultiDiscrete([3, 4]), spaces.MultiDiscrete([2, 5])),
    "nested": (spaces.Dict(robot=spaces.Dict(pos=zoo.box(np.float64)), cell=spaces.Discrete(2)), None),
    "state": (spaces.Dict(state=zoo.box(), on=spaces.MultiBinary(2)), None),
    "dict_action": (None, spaces.Dict(move=zoo.box(), fire=spaces.Discrete(2))),
}


@pytest.mark.parametrize("categorical", [False, True])
@pytest.mark.parametrize("name", SPACES)
def test_each_space_gives_the_stock_data_and_the_stock_action(name, categorical):
    both = assert_steps_as_stock(lambda: GymWrapper(Lenient(*SPACES[name]), categorical_action_encoding=categorical))
    assert both[0].unwrapped.actions == both[1].unwrapped.actions


@pytest.mark.parametrize(
    "name", ["says_f32_gives_f64", "python_list_obs", "reward_f64_array", "reward_int", "done_np_bool", "nan_obs"]
)
def test_values_in_another_form_are_the_stock_ones(name):
    assert_steps_as_stock(lambda: GymWrapper(zoo.ZOO[name]()))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("CartPole-v1", {"device": "cpu"}),
        ("CartPole-v1", {"from_pixels": True, "pixels_only": False}),
        ("InvertedPendulum-v5", {"frame_skip": 2}),
    ],
)
def test_a_registered_env_gives_the_stock_data(name, options):
    assert_steps_as_stock(lambda: GymEnv(name, **options), steps=3 if "from_pixels" in options else 30)


def test_a_vector_reward_is_summed_over_skipped_frames():
    def make():
        env = zoo.Reward(lambda reward: np.array([reward, -1.0]))
        env.reward_space = zoo.box(np.float64, shape=(2,))
        return GymWrapper(env, frame_skip=2)

    assert_steps_as_stock(make)


def test_a_reused_buffer_is_copied():
    simulator = direct_simulator(GymWrapper(zoo.ReusedBuffer()))
    first = simulator.reset()["observation"]
    kept = first.copy()
    simulator.step({"action": np.zeros(2, np.float32)})
    np.testing.assert_array_equal(first, kept)


def double_the_reward(info, tensordict):
    return tensordict.set("reward", tensordict["reward"] * 2) if "reward" in tensordict else None


@pytest.mark.parametrize(
    "change",
    [
        lambda env: setattr(env, "wrapper_frame_skip", 3),
        lambda env: env.set_info_dict_reader(reader()),
        lambda env: env.set_info_dict_reader(double_the_reward),
        lambda env: setattr(env, "_env", gymnasium.wrappers.TimeLimit(upstream.wrapped_env(env), 2)),
    ],
    ids=["frame_skip", "info_reader", "function", "env"],
)
def test_a_later_change_to_the_stock_env_is_followed(change):
    assert_steps_as_stock(lambda: GymWrapper(Lenient()), change)


def test_an_info_entry_comes_in_its_spec_s_dtype():
    env = GymWrapper(Lenient()).set_info_dict_reader(default_info_dict_reader(["where"], [Unbounded((2,))]))
    assert direct_simulator(env).reset()["where"].dtype == np.float32


@pytest.mark.parametrize("name", ["float64", "discrete", "nested"])
def test_a_serial_env_gives_the_stock_data(name):
    def member():
        return GymWrapper(Lenient(*SPACES[name]), frame_skip=2).set_info_dict_reader(reader())

    assert_steps_as_stock(lambda: SerialEnv(3, member))


def test_a_partial_reset_keeps_the_other_rows_and_a_closed_serial_env_starts_anew():
    env = SerialEnv(2, lambda: GymWrapper(Lenient()))
    simulator, action = direct_simulator(env), {"action": np.zeros((2, 2), np.float32)}
    simulator.reset(None)
    stepped = simulator.step(action)["observation"]
    assert (simulator.reset(np.array([True, False]))["observation"] == stepped).all(-1).tolist() == [False, True]
    assert [member.t for member in upstream.members(env)] == [0, 1]
    env.close()
    simulator.reset(None), simulator.step(action)
    assert [len(member.actions) for member in upstream.members(env)] == [1, 1]


class Subclass(GymWrapper):
    pass


def patched(env, name):
    method = getattr(env, name)
    setattr(env, name, lambda *arguments: method(*arguments))
    return env


UNCERTAIN = {
    "subclass": lambda: Subclass(Lenient()),
    "transformed": lambda: TransformedEnv(GymWrapper(Lenient()), StepCounter()),
    "text": lambda: GymWrapper(Lenient(spaces.Dict(said=spaces.Text(3)))),
    "tuple": lambda: GymWrapper(Lenient(spaces.Tuple([zoo.box(), zoo.box()]))),
    "tensor_actions": lambda: GymWrapper(Lenient(), convert_actions_to_numpy=False),
    "vector": lambda: GymWrapper(gymnasium.vector.SyncVectorEnv([Lenient] * 2, autoreset_mode="Disabled")),
    "serial_of_transformed": lambda: SerialEnv(2, UNCERTAIN["transformed"]),
    "serial_of_serial": lambda: SerialEnv(2, lambda: SerialEnv(2, lambda: GymWrapper(Lenient()))),
    "serial_of_unlike": lambda: SerialEnv(2, [lambda n=n: GymWrapper(Lenient(zoo.box(shape=(n,)))) for n in (2, 3)]),
    "serial_patched": lambda: patched(SerialEnv(2, lambda: GymWrapper(Lenient())), "_step"),
}


@pytest.mark.parametrize("name", UNCERTAIN)
def test_anything_else_is_left_to_torchrl(name):
    assert direct_simulator(UNCERTAIN[name]()) is None


def test_an_env_on_the_device_is_left_to_torchrl(accelerator):
    env = GymWrapper(Lenient(), device=accelerator)
    assert (direct_simulator(env) is None) == (accelerator.type != "cpu")


@pytest.mark.parametrize("name", [*upstream._HOOKS, "_output_transform", "_reset_output_transform"])
def test_a_method_that_the_instance_replaces_is_noticed(name):
    assert not upstream.steps_as_stock(patched(GymWrapper(Lenient()), name))


def test_the_stock_switches_are_where_they_were(monkeypatch):
    inner = Lenient()
    env = GymWrapper(inner)
    assert upstream.wrapped_env(env) is inner
    for fast in (True, False):
        env.fast_encoding(fast)
        assert upstream.steps_as_stock(env)
    monkeypatch.setattr(tensor_specs, "_CHECK_SPEC_ENCODE", True)
    assert not upstream.steps_as_stock(env)
