"""Generated nested spaces arrive intact, and every action in the spec is legal."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torchrl.data import Bounded
from torchrl.envs import check_env_specs

import torchrl_devicekit as dk
from tests import plain, zoo
from tests.runs import assert_on, general, roll

ARRAY_SHAPES = st.sampled_from([(1,), (2,), (3,), (1, 1), (1, 2), (2, 1), (2, 2), (2, 3), (3, 1, 2)])
SHAPES = st.just(()) | ARRAY_SHAPES
INTEGERS = [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64, np.uint64]


@st.composite
def float_boxes(draw):
    low = draw(st.sampled_from([-np.inf, -1e4, -0.1, 0.0, 0.3]))
    high = draw(st.sampled_from([0.7, 1.1, 1e4, np.inf]))
    return spaces.Box(low, high, draw(SHAPES), draw(st.sampled_from([np.float16, np.float32, np.float64])))


@st.composite
def integer_boxes(draw):
    dtype = draw(st.sampled_from(INTEGERS))
    least, most = max(np.iinfo(dtype).min, -(2**62) - 1), min(np.iinfo(dtype).max, 2**62 + 1)
    return spaces.Box(draw(st.sampled_from([least, 0, 3])), draw(st.sampled_from([3, 100, most])), draw(SHAPES), dtype)


@st.composite
def multi_discretes(draw):
    shape = draw(ARRAY_SHAPES)
    random = np.random.default_rng(draw(st.integers(0, 9)))
    return spaces.MultiDiscrete(random.integers(1, 5, shape), start=random.integers(-2, 3, shape))


LEAVES = st.one_of(
    float_boxes(),
    integer_boxes(),
    SHAPES.map(lambda shape: spaces.Box(0, 1, shape, np.bool_)),
    st.builds(spaces.Discrete, st.integers(1, 4), start=st.integers(-2, 2)),
    multi_discretes(),
    ARRAY_SHAPES.map(lambda shape: spaces.MultiBinary(list(shape))),
)


def trees(leaves, names):
    return st.recursive(
        leaves,
        lambda parts: st.one_of(
            st.lists(parts, min_size=1, max_size=3).map(spaces.Tuple),
            st.dictionaries(st.sampled_from(names), parts, min_size=1, max_size=3).map(spaces.Dict),
        ),
        max_leaves=4,
    )


def with_extremes(env):
    """Random actions, then the spec's very bounds, in turn."""
    turns = iter(range(10**6))

    def policy(tensordict):
        tensordict, turn = env.rand_action(tensordict), next(turns) % 3
        assert env.full_action_spec.is_in(tensordict.select(*env.action_keys))
        for key, spec in env.full_action_spec.items(True, True):
            if turn and isinstance(spec, Bounded):
                bound = spec.space.low if turn == 1 else spec.space.high
                tensordict[key] = torch.where(bound.isfinite(), bound, tensordict[key])
        return tensordict

    return policy


@pytest.mark.one_device
@pytest.mark.filterwarnings("ignore:.*precision lowered")
@settings(max_examples=40, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    observations=trees(LEAVES | st.just(spaces.Text(4)), ["a", "b.c", "observation", "keys"]),
    actions=trees(LEAVES, ["x", "y z", "action"]),
    categorical=st.booleans(),
    num_envs=st.sampled_from([None, None, 1, 2]),
    lean=st.booleans(),
)
def test_nested_spaces_arrive_intact(accelerator, observations, actions, categorical, num_envs, lean):
    def make():
        return zoo.ZooEnv(observations, actions)

    env = dk.make_env(make, device=accelerator, seed=0, num_envs=num_envs, categorical_action_encoding=categorical)
    data = roll(env if lean else general(env), with_extremes(env), steps=9)
    assert_on(data, accelerator)
    plain.assert_replays([make() for _ in range(num_envs or 1)], data, 0, categorical=categorical)
    assert env.observation_spec.is_in(data["next"][..., 0].select(*env.observation_spec.keys()))
    check_env_specs(env)
