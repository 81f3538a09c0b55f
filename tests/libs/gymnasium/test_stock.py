"""Stepping past a stock GymEnv gives what its own step gives."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensordict import TensorDict
from torchrl import envs
from torchrl.data import Unbounded, tensor_specs
from torchrl.envs import GymEnv, GymWrapper, SerialEnv, StepCounter, TransformedEnv, default_info_dict_reader

import torchrl_devicekit as dk
from tests import zoo
from tests.runs import Unknown, assert_same, collect, counting_policy, general, roll
from torchrl_devicekit.compat import gymnasium_compat
from torchrl_devicekit.engine.base_envs import build_base_steps
from torchrl_devicekit.engine.placement import Placement


def direct_simulator(env):
    """The engine's steps for ``env``, over arrays, unless it is the fallback."""
    simulator = build_base_steps(env, Placement(env, env.device or torch.device("cpu")))
    return None if simulator.reads is None else simulator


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
    pairs = [(simulator.reset({}), arrays(stock.reset()), ...)]
    for _ in range(steps):
        action = stock.full_action_spec.rand()
        given = arrays(action)
        for array in given.values():
            array.flags.writeable = False
        pairs.append((simulator.step(given), stepped := arrays(stock.step(action)["next"]), ...))
        if (done := stepped["done"]).any():
            request = TensorDict({"_reset": torch.from_numpy(done)}, stock.batch_size)
            rows = done[:, 0] if stock.batch_size else ...
            pairs.append((simulator.reset({"_reset": done}), arrays(stock.reset(request).exclude("_reset")), rows))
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
    "dict_of_one_action": (None, spaces.Dict(fire=spaces.Discrete(2))),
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
    first = simulator.reset({})["observation"]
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
    ],
    ids=["frame_skip", "info_reader", "function"],
)
def test_a_later_change_to_the_stock_env_is_followed(change):
    assert_steps_as_stock(lambda: GymWrapper(Lenient()), change)


def test_an_info_entry_comes_in_its_spec_s_dtype():
    env = GymWrapper(Lenient()).set_info_dict_reader(default_info_dict_reader(["where"], [Unbounded((2,))]))
    assert direct_simulator(env).reset({})["where"].dtype == np.float32


@pytest.mark.parametrize("name", ["float64", "discrete", "nested"])
def test_a_serial_env_gives_the_stock_data(name):
    def member():
        return GymWrapper(Lenient(*SPACES[name]), frame_skip=2).set_info_dict_reader(reader())

    assert_steps_as_stock(lambda: SerialEnv(3, member))


def stock_chain(base, *more):
    chain = [envs.InitTracker(), StepCounter(6), envs.RewardSum(), *more, envs.DoubleToFloat()]
    return TransformedEnv(base, envs.Compose(*chain))


def member(*more):
    return stock_chain(GymWrapper(Lenient(*SPACES["float64"])).set_info_dict_reader(reader()), *more)


PORTED = {
    "one": member,
    "under_a_batch": lambda: stock_chain(SerialEnv(3, lambda: GymWrapper(Lenient(*SPACES["float64"])))),
    "within_a_batch": lambda: SerialEnv(3, member),
    "with_memory": lambda: SerialEnv(2, lambda: member(envs.CatFrames(2, -1, ["observation"]))),
    "with_an_unknown": lambda: SerialEnv(2, lambda: member(Unknown())),
}


@pytest.mark.one_device
@pytest.mark.parametrize("name", PORTED)
def test_a_ported_env_gives_the_stock_data_without_the_wrapper_s_step(name, accelerator, monkeypatch):
    stock = PORTED[name]()
    stock.set_seed(2)
    expected = roll(stock, counting_policy(stock)).apply(lambda v: v.float() if v.is_floating_point() else v)
    env = dk.make_env(PORTED[name](), device=accelerator, seed=2)
    monkeypatch.setattr(GymWrapper, "_step", None)
    assert_same(roll(env, counting_policy(env)), expected)


@pytest.mark.parametrize("name", ["one", "within_a_batch"])
def test_the_stock_collector_sees_no_difference(name):
    ours, theirs = (path(dk.make_env(PORTED[name](), device="cpu", seed=2)) for path in (lambda env: env, general))
    assert_same(*(collect(env, counting_policy(env)) for env in (ours, theirs)))


@pytest.mark.parametrize("options", [{}, {"use_buffers": False}, {"share_individual_td": True}], ids=str)
def test_a_transform_that_counts_every_row_of_a_partial_reset_gives_the_stock_data(options):
    def make():
        members = [lambda n=n: TransformedEnv(GymEnv("Pendulum-v1"), StepCounter(n)) for n in (2, 3)]
        return TransformedEnv(SerialEnv(2, members, **options), envs.VecNorm(["observation"], new_api=False))

    stock, ours = make(), dk.make_env(make(), device="cpu", seed=2)
    stock.set_seed(2)
    found, expected = (roll(env, counting_policy(env))["observation"] for env in (ours, stock))
    torch.testing.assert_close(found, expected)


def test_the_base_env_stays_the_user_s_and_what_is_done_to_it_is_followed():
    base = GymWrapper(Lenient())
    env = dk.make_env(base, device="cpu", seed=0)
    assert env.base_env is base and env.lean and len(env.rollout(9)) > 2
    base._env = gymnasium.wrappers.TimeLimit(gymnasium_compat.get_wrapped_env(base), 2)
    assert len(env.rollout(9)) == 2 and env.lean
    base.read_reward = lambda reward: torch.tensor([7.0])
    assert env.rollout(1)["next", "reward"].item() == 7


def test_a_member_s_new_setting_is_followed_and_a_closed_serial_env_starts_anew():
    base = SerialEnv(2, member)
    env = dk.make_env(base, device="cpu", seed=0)
    env.rollout(2)
    gymnasium_compat.get_sub_envs(base)[1].transform[1].max_steps = 1
    assert env.rollout(3)["next", "truncated"].flatten().tolist() == [False, True]
    base.close()
    env.rollout(3)
    assert [len(each.base_env.unwrapped.actions) for each in gymnasium_compat.get_sub_envs(base)] == [3, 3]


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
    "serial_of_subclasses": lambda: SerialEnv(2, UNCERTAIN["subclass"]),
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


@pytest.mark.parametrize("name", [*gymnasium_compat._HOOKS, "_output_transform", "_reset_output_transform"])
def test_a_method_that_the_instance_replaces_is_noticed(name):
    assert not gymnasium_compat.steps_as_stock(patched(GymWrapper(Lenient()), name))


def test_the_stock_switches_are_where_they_were(monkeypatch):
    inner = Lenient()
    env = GymWrapper(inner)
    assert gymnasium_compat.get_wrapped_env(env) is inner
    for fast in (True, False):
        env.fast_encoding(fast)
        assert gymnasium_compat.steps_as_stock(env)
    monkeypatch.setattr(tensor_specs, "_CHECK_SPEC_ENCODE", True)
    assert not gymnasium_compat.steps_as_stock(env)


def test_the_stock_double_to_float_is_lean_and_rounds_as_torch_does():
    def make():
        renamed = envs.DoubleToFloat(["observation"], ["single"], ["action"], ["move"])
        return dk.make_env(TransformedEnv(GymWrapper(Lenient(*SPACES["float64"])), renamed), device="cpu", seed=0)

    ours, theirs = make(), general(make())
    assert ours.lean
    assert_same(*(roll(env, counting_policy(env)) for env in (ours, theirs)))
    assert ours.base_env.unwrapped.actions == theirs.base_env.unwrapped.actions
