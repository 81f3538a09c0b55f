"""Values as envs and policies really give them: carried exactly, or refused by name."""

import copy
import decimal
import fractions
from collections import OrderedDict

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import torchrl_devicekit as dk
from tests import plain, zoo
from tests.runs import general, roll

BATCHES = pytest.mark.parametrize("num_envs", [None, 2])
PATHS = pytest.mark.parametrize("path", [lambda env: env, general], ids=["lean", "general"])
GRID = zoo.box(np.float32, shape=(2, 3))


def assert_carried(make, num_envs, **options):
    data = roll(dk.make_env(make, device="cpu", seed=0, num_envs=num_envs, **options), steps=10)
    plain.assert_replays([make() for _ in range(num_envs or 1)], data, 0, **options)


def emitting(value, space):
    return lambda: zoo.Obs(lambda env, obs: value, space)


FORMS = {
    "big_endian": (GRID, lambda obs: obs.astype(">f4")),
    "big_endian_double": (GRID, lambda obs: obs.astype(">f8")),
    "fortran": (GRID, np.asfortranarray),
    "reversed": (GRID, lambda obs: obs[::-1, ::-1]),
    "broadcast": (GRID, lambda obs: np.broadcast_to(obs[0], (2, 3))),
    "long_double": (GRID, lambda obs: obs.astype(np.longdouble)),
    "half": (GRID, lambda obs: obs.astype(np.float16)),
    "nested_tuples": (GRID, lambda obs: tuple(map(tuple, obs))),
    "list_of_tensors": (GRID, lambda obs: list(torch.tensor(obs))),
    "tensor_with_grad": (GRID, lambda obs: torch.tensor(obs, requires_grad=True).T.contiguous().T),
    "objects": (GRID, lambda obs: obs.astype(object)),
    "subclass": (GRID, lambda obs: obs.view(np.recarray)),
    "leading_one": (GRID, lambda obs: obs[None]),
    "integers_for_floats": (GRID, lambda obs: (obs * 9).astype(np.int64)),
    "whole_floats_for_bytes": (zoo.box(np.uint8, 0, 255), lambda obs: obs.astype(np.float64)),
    "int64_for_bytes": (zoo.box(np.uint8, 0, 255), lambda obs: obs.astype(np.int64)),
    "uint32": (zoo.box(np.uint32, 0, 2**32 - 1), lambda obs: obs),
    "python_ints_for_uint64": (zoo.box(np.uint64, 0, 2**62), lambda obs: obs.tolist()),
    "bools_for_binary": (spaces.MultiBinary([2, 2]), lambda obs: obs.astype(bool)),
    "array_for_discrete": (spaces.Discrete(4, start=2), lambda obs: np.array([obs])),
    "bool_for_discrete": (spaces.Discrete(2), bool),
    "list_for_tuple": (spaces.Tuple([spaces.Discrete(3), GRID]), list),
    "reordered_dict": (spaces.Dict(a=GRID, b=spaces.Discrete(3)), lambda obs: OrderedDict(reversed(obs.items()))),
    "integer_keys": (spaces.Dict({0: GRID, 1: GRID}), dict),
}


@BATCHES
@pytest.mark.parametrize("form", FORMS)
def test_an_observation_in_another_form_is_carried(form, num_envs):
    space, change = FORMS[form]
    make = lambda: zoo.Obs(lambda env, obs: change(obs), space)  # noqa: E731
    reference = (lambda: zoo.ZooEnv(space)) if form == "list_of_tensors" else make
    data = roll(dk.make_env(make, device="cpu", seed=0, num_envs=num_envs), steps=10)
    plain.assert_replays([reference() for _ in range(num_envs or 1)], data, 0)


def test_an_env_may_return_tensors_on_the_device(accelerator):
    env = dk.make_env(zoo.Obs(lambda env, obs: torch.tensor(obs).to(accelerator)), device=accelerator, seed=0)
    plain.assert_replays([zoo.ZooEnv()], roll(env), 0)


def test_a_float16_space_does_not_round_wider_values_twice():
    env = dk.make_env(emitting(np.full(3, 0.1), zoo.box(np.float16)), device="cpu")
    assert env.reset()["observation"].tolist() == [np.float32(0.1)] * 3


@BATCHES
@pytest.mark.parametrize(
    "kind",
    [np.float16, np.float32, np.longdouble, np.int8, bool, decimal.Decimal, fractions.Fraction, lambda r: [[r]]],
)
def test_a_reward_of_any_numeric_type_is_carried(kind, num_envs):
    assert_carried(lambda: zoo.Reward(kind), num_envs)


@BATCHES
@pytest.mark.parametrize("kind", [int, float, np.uint8, lambda flag: np.array([flag]), torch.tensor])
def test_a_flag_of_any_numeric_type_is_carried(kind, num_envs):
    assert_carried(lambda: zoo.Flag(kind), num_envs)


def test_frame_skip_reads_flags_as_a_single_step_does():
    data = roll(dk.make_env(lambda: zoo.Flag(lambda flag: [flag]), device="cpu", seed=0, frame_skip=2))
    plain.assert_replays([zoo.ZooEnv()], data, 0, frame_skip=2)


LOSSES = {
    "fraction": (np.array([0.5, 1, 2]), zoo.box(np.uint8, 0, 255), "0.5 at index 0.*uint8"),
    "too_large_for_bytes": (np.array([1, 256, 2]), zoo.box(np.uint8, 0, 255), "256 at index 1.*uint8"),
    "negative": (np.array([1, 2, -1], np.int8), zoo.box(np.uint8, 0, 255), "-1 at index 2.*uint8"),
    "nan_for_integers": (np.array([np.nan, 1, 2]), zoo.box(np.int32), "nan at index 0"),
    "two_for_bool": (np.array([0, 2, 1]), zoo.box(np.bool_, 0, 1), "2 at index 1"),
    "past_int64": (np.full(3, 2**63, np.uint64), zoo.box(np.uint64, 0, 2**64 - 1), f"{2**63}.*int64"),
    "float_past_int64": (np.full(3, 2.0**63), zoo.box(np.int64), "int64"),
    "python_int_past_int64": ([2**70, 0, 0], zoo.box(np.int64), f"{2**70}"),
    "overflow": (np.array([0, 1e39, 0]), zoo.box(np.float64), r"1e\+39 at index 1.*normalize_obs=True"),
    "overflow_undeclared": (np.array([0, 1e39, 0]), zoo.box(), r"1e\+39 at index 1"),
    "shape": (np.zeros(4), zoo.box(), r"\(4,\), expected shape \(3,\)"),
    "transposed": (np.zeros((3, 2)), GRID, r"\(3, 2\), expected shape \(2, 3\)"),
    "scalar": (0.0, zoo.box(), r"\(\), expected shape \(3,\)"),
    "ragged": ([[1.0], [1.0, 2.0]], GRID, "regular array"),
    "none": (None, zoo.box(), "None"),
    "none_inside": ([1.0, None, 2.0], zoo.box(), "None"),
    "strings": (["1", "2", "3"], zoo.box(), "'1'"),
    "complex": (np.full(3, 1j), zoo.box(), "complex"),
    "masked": (np.ma.array([1.0, 2.0, 3.0], mask=[0, 1, 0]), zoo.box(), "masked"),
    "category": (5, spaces.Discrete(3, start=1), "5, expected 1 to 3"),
    "missing_part": ({"a": 0}, spaces.Dict(a=spaces.Discrete(2), b=spaces.Discrete(2)), r"\['a'\].*\['a', 'b'\]"),
    "extra_part": ((0, 0), spaces.Tuple([spaces.Discrete(2)]), r"\(0, 0\)"),
    "number_for_text": (3, spaces.Text(3), "expected a string"),
}


@BATCHES
@pytest.mark.parametrize("case", LOSSES)
def test_what_would_lose_data_names_the_key_and_the_value(case, num_envs):
    value, space, message = LOSSES[case]
    if num_envs:  # The env's index comes first.
        message = message.replace("index 1.*norm", r"index \(0, 1\).*norm")
    with pytest.raises(dk.DeviceKitError, match=f"'observation'.*{message}"):
        dk.make_env(emitting(value, space), device="cpu", num_envs=num_envs).reset()


@PATHS
@pytest.mark.parametrize(("reward", "message"), [(1e39, "overflows"), ([1, 2], "shape"), (None, "None"), ("1", "'1'")])
def test_a_reward_that_is_no_float32_is_refused(reward, message, path):
    with pytest.raises(dk.DeviceKitError, match=f"'reward'.*{message}"):
        roll(path(dk.make_env(zoo.Reward(lambda _: reward), device="cpu")))


@pytest.mark.parametrize(
    "space",
    [
        spaces.Sequence(spaces.Discrete(2)),
        spaces.Graph(zoo.box(), None),
        spaces.OneOf([spaces.Discrete(2), zoo.box()]),
        spaces.Space(),
    ],
    ids=lambda space: type(space).__name__,
)
def test_a_space_without_a_fixed_layout_is_refused_by_its_key(space):
    with pytest.raises(dk.DeviceKitError, match=rf"\('a', 'b'\) has the space {type(space).__name__}.*wrap the env"):
        dk.make_env(zoo.ZooEnv(spaces.Dict(a=spaces.Dict(b=space))), device="cpu")


@pytest.mark.parametrize(
    "key", ["reward", "done", "terminated", "truncated", "next", "action", "_reset", "shape", "device"]
)
def test_an_observation_key_that_is_taken_is_refused(key):
    with pytest.raises(dk.DeviceKitError, match=f"'{key}'.*Rename"):
        dk.make_env(zoo.ZooEnv(spaces.Dict({key: zoo.box()})), device="cpu")


def step_with(space, action, path=lambda env: env, **options):
    inner = zoo.ZooEnv(act=space)
    env = path(dk.make_env(inner, device="cpu", **options))
    stored = env.step(env.reset().set("action", torch.as_tensor(action)))["action"]
    torch.testing.assert_close(stored, torch.as_tensor(action), rtol=0, atol=0)
    return inner.actions[0]


@PATHS
@pytest.mark.parametrize(
    ("space", "action", "expected"),
    [
        (zoo.box(np.int8, -128, 127), [0.9, 200.0, -1e30], [1, 127, -128]),
        (zoo.box(np.uint8, 0, 255), [-0.6, 255.6, np.inf], [0, 255, 255]),
        (zoo.box(np.int32, -(2**31), 2**31 - 1), [2.0**31, -(2.0**31), 1.4], [2**31 - 1, -(2**31), 1]),
        (zoo.box(np.int64, -(2**63), 2**63 - 1), [2.0**63, -np.inf, -1.6], [2**63 - 1, -(2**63), -2]),
        (zoo.box(np.uint64, 0, 2**64 - 1), [2.0**64, -1.0, 2.0**62], [2**63 - 1, 0, 2**62]),  # Travels as int64.
        (zoo.box(np.bool_, 0, 1), [0.4, 0.6, -3.0], [False, True, False]),
        (zoo.box(np.float16, -np.inf, np.inf), [1e9, -1e9, 0.1], [65504, -65504, np.float16(0.1)]),
        (zoo.box(np.int16, -5, 5, ()), 7.0, 5),
    ],
    ids=lambda value: str(value.dtype) if isinstance(value, spaces.Box) else "",
)
def test_a_float_action_is_rounded_and_clamped_and_stored_as_it_was(space, action, expected, path):
    assert step_with(space, action, path).tolist() == expected


@PATHS
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.int8, np.bool_])
def test_a_nan_action_is_an_error_that_names_the_key(accelerator, dtype, path):
    inner = zoo.ZooEnv(act=spaces.Dict(arm=spaces.Tuple([zoo.box(dtype, 0, 1)])))
    env = path(dk.make_env(inner, device=accelerator))
    with pytest.raises(dk.DeviceKitError, match=r"\('arm', '0'\) holds nan at index 1"):
        env.step(env.reset().set(("arm", "0"), torch.tensor([0, torch.nan, 0], device=accelerator)))
    assert not inner.actions


@PATHS
@pytest.mark.parametrize(
    ("space", "action", "categorical", "message"),
    [
        (zoo.box(), [0.0, 0.0], False, r"shape \(2,\), expected shape \(3,\)"),
        (zoo.box(np.int8), [0.0], False, r"shape \(1,\), expected shape \(3,\)"),
        (spaces.Discrete(3), 1, False, r"expected shape \(3,\)"),
        (spaces.Discrete(3), [0, 0, 0], False, "one-hot"),
        (spaces.Discrete(3), 3, True, "3, expected 0 to 2"),
        (spaces.Discrete(3), -1, True, "-1, expected 0 to 2"),
        (spaces.MultiDiscrete([2, 3]), [0, -1], True, "-1 at index 1"),
        (spaces.MultiDiscrete([2, 3]), [0, 1, 0, 0, 0], False, "one-hot"),
        (spaces.Discrete(3), [1.0, np.nan, 0.0], False, "nan at index 1"),
        (spaces.Discrete(3), 0.5, True, "0.5"),
        (spaces.MultiBinary(2), [0, 2], False, "expected 0 or 1"),
    ],
)
def test_an_action_of_the_wrong_kind_never_reaches_the_env(space, action, categorical, message, path):
    with pytest.raises(dk.DeviceKitError, match=f"'action'.*{message}"):
        step_with(space, action, path, categorical_action_encoding=categorical)


@pytest.mark.parametrize(
    ("action", "categorical", "expected"),
    [([0, 1, 1], False, 0), ([False, False, True], False, 1), ([-2.0, -1.0, -3.0], False, 0), (2.0, True, 1)],
)
def test_a_discrete_action_reaches_the_env_counted_from_its_start(action, categorical, expected):
    received = step_with(spaces.Discrete(3, start=-1), action, categorical_action_encoding=categorical)
    assert type(received) is np.int64 and received == expected


@BATCHES
def test_a_text_action_reaches_the_env_as_a_string(accelerator, num_envs):
    def make():
        return zoo.ZooEnv(act=spaces.Dict(say=spaces.Text(5), move=zoo.box()))

    data = roll(dk.make_env(make, device=accelerator, seed=0, num_envs=num_envs))
    plain.assert_replays([make() for _ in range(num_envs or 1)], data, 0)


class Vandal(gymnasium.Wrapper):
    """Overwrites each action after using it, and keeps all that it has returned."""

    def __init__(self, dtype):
        super().__init__(zoo.WithInfo(lambda env: {"v": np.full(2, env.t)}, zoo.box(dtype)))
        self.returned = []

    def reset(self, **kwargs):
        return self._keep(self.env.reset(**kwargs))

    def step(self, action):
        result = self.env.step(action)
        action[...] = 0
        return self._keep(result)

    def _keep(self, result):
        self.returned += [(array, array.copy()) for array in (result[0], result[-1]["v"])]
        return result


@PATHS
@BATCHES
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int8])
def test_an_env_that_changes_its_action_cannot_alter_stored_data(dtype, num_envs, path):
    data = roll(path(dk.make_env(lambda: Vandal(dtype), device="cpu", seed=0, num_envs=num_envs)))
    plain.assert_replays([Vandal(dtype) for _ in range(num_envs or 1)], data, 0)


@PATHS
@BATCHES
def test_changing_data_in_place_alters_neither_the_env_nor_the_defaults(num_envs, path):
    default = np.ones(2)
    keys = {"v": np.zeros(2, int), "absent": default}
    env = path(dk.make_env(lambda: Vandal(np.float32), device="cpu", num_envs=num_envs, info_keys=keys))
    for _ in range(2):
        data = env.rand_step(env.reset())
        assert (data["absent"] == 1).all()
        data.zero_()
    assert default.tolist() == [1, 1]
    for inner in env.gym_env if num_envs else [env.gym_env]:
        for array, kept in inner.returned:
            np.testing.assert_array_equal(array, kept)


def test_changing_data_in_place_does_not_alter_an_env_that_sits_a_step_out():
    env = dk.GymnasiumEnv(zoo.ZooEnv, num_envs=2, seed=0)
    start = env.reset()
    expected = start["observation"][1].clone()
    start["observation"].zero_()
    stepped = env.rand_step(start.set("_step", torch.tensor([True, False])))
    assert torch.equal(stepped["next", "observation"][1], expected)


@pytest.mark.parametrize(
    "old",
    [
        {"step": lambda self, action: (self.observe(), 0.0, False, {})},
        {"reset": lambda self, seed=None: self.observe()},
        {"reset": lambda self: self.observe()},
    ],
)
def test_the_old_gym_api_is_named_as_such(old):
    for name, method in old.items():
        method.__name__ = method.__qualname__ = name
    with pytest.raises(dk.DeviceKitError, match="Port it to Gymnasium's API, or wrap it with Shimmy"):
        roll(dk.make_env(type("Old", (zoo.ZooEnv,), old), device="cpu"))


def test_an_env_of_the_old_gym_package_is_refused_with_a_fix_that_works():
    gym, shimmy = pytest.importorskip("gym"), pytest.importorskip("shimmy")
    old = gym.make("Pendulum-v1", disable_env_checker=True)
    with pytest.raises(dk.DeviceKitError, match=r"old gym package.*shimmy.GymV26CompatibilityV0\(env=env\)"):
        dk.make_env(old, device="cpu")
    data = roll(dk.make_env(shimmy.GymV26CompatibilityV0(env=old), device="cpu", seed=0))
    assert data["observation"][0].tolist() == old.reset(seed=0)[0].tolist()


@pytest.mark.parametrize("batch", [{}, {"num_envs": 2}, "vector"], ids=str)
@pytest.mark.parametrize("name", ["f64_obs_action", "uint8_action", "discrete", "multidiscrete", "multibinary"])
def test_a_dtype_may_be_given_as_a_numpy_class(name, batch):
    def make():
        env = gymnasium.Wrapper(zoo.ZOO[name]())
        env.observation_space, env.action_space = copy.deepcopy((env.observation_space, env.action_space))
        for space in (env.observation_space, env.action_space):
            space.dtype = space.dtype.type
        return env

    given, options = (gymnasium.vector.SyncVectorEnv([make] * 2), {}) if batch == "vector" else (make, batch)
    data = roll(dk.make_env(given, device="cpu", seed=0, **options))
    plain.assert_replays([zoo.ZOO[name]() for _ in range(2 if batch else 1)], data, 0)


def test_a_dtype_that_was_assigned_later_does_not_hide_the_real_values():
    env = gymnasium.make("InvertedPendulum-v5")
    env.observation_space.dtype = np.float32
    expected = gymnasium.make("InvertedPendulum-v5").reset(seed=0)[0].astype(np.float32)
    assert dk.make_env(env, device="cpu", seed=0).reset()["observation"].tolist() == expected.tolist()
