"""``DoubleToFloat`` in an env, and in a replay buffer."""

import numpy as np
import pytest
import torch
import torchrl.envs as stock
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer, Unbounded
from torchrl.envs import Compose, GymEnv, TransformedEnv, check_env_specs

import torchrl_devicekit as dk
from tests import plain, zoo
from tests.runs import assert_same, counting_policy, roll
from tests.torchrl_envs import Walk

F32, F64 = torch.float32, torch.float64


def doubles(*transforms, make=zoo.ZOO["f64_obs_action"]):
    return TransformedEnv(dk.GymnasiumEnv(make, seed=0, reward_dtype=F64), Compose(*transforms))


def test_observation_reward_state_and_action_are_float32_outside_and_float64_inside():
    env = TransformedEnv(Walk(), dk.DoubleToFloat())  # Walk asserts the dtypes that it is given.
    assert {value.dtype for value in roll(env).values(True, True)} == {F32, torch.bool}
    assert env.state_spec["position"].dtype == F32
    check_env_specs(env)


@pytest.mark.parametrize("keys", [None, ["observation", "reward"]])
def test_the_action_goes_back_in_the_env_s_dtype(keys):
    plain.assert_replays([zoo.ZOO["f64_obs_action"]()], roll(doubles(dk.DoubleToFloat(keys))), 0)


def test_float32_data_is_left_alone():
    env, expected = GymEnv("Pendulum-v1").append_transform(dk.DoubleToFloat()), GymEnv("Pendulum-v1")
    env.set_seed(0)
    expected.set_seed(0)
    assert env.specs == expected.specs
    assert_same(roll(env), roll(expected))


def test_a_key_that_is_added_later_is_seen():
    env = doubles(dk.DoubleToFloat())
    env.rollout(2)
    env.insert_transform(0, stock.TensorDictPrimer(memory=Unbounded(2, dtype=F64)))
    assert env.observation_spec["memory"].dtype == env.rollout(2)["next", "memory"].dtype == F32
    check_env_specs(env)


def test_a_clone_finds_the_keys_of_its_new_env():
    env = doubles(dk.DoubleToFloat())
    env.rollout(2)
    assert TransformedEnv(Walk(), env.transform[0].clone()).rollout(2)["position"].dtype == F32


def test_out_keys_keep_the_original():
    env = doubles(dk.DoubleToFloat(["observation"], ["narrow"]))
    data = env.rollout(2)
    assert torch.equal(data["narrow"], data["observation"].float()) and data["observation"].dtype == F64
    check_env_specs(env)


@pytest.mark.parametrize("argument", ["in_keys", "in_keys_inv"])
def test_a_mistyped_key_is_refused(argument):
    with pytest.raises(dk.DeviceKitError, match=f"'typo' in {argument}"):
        doubles(dk.DoubleToFloat(**{argument: ["typo"]})).rollout(2)


def test_an_overflow_is_an_error():
    with pytest.raises(dk.DeviceKitError, match=r"'observation' holds 1e\+39 at index 0"):
        doubles(dk.DoubleToFloat(), make=zoo.ZOO["huge_obs_1e39"]).reset()


def test_an_observation_at_its_bound_is_in_the_spec():
    env = doubles(dk.DoubleToFloat(), make=zoo.ZOO["bounds_0p1"])
    data = roll(env)
    assert data["observation"].max() == np.float32(0.1)
    assert env.observation_spec["observation"].is_in(data["observation"])


def test_an_action_pinned_between_two_floats_is_still_legal():
    inner = zoo.ZooEnv(act=zoo.box(np.float64, 0.1, 0.1))
    env = doubles(dk.DoubleToFloat(), make=inner)
    roll(env, counting_policy(env), steps=2)
    assert inner.actions[0].tolist() == [0.1] * 3


def through_a_buffer(transform):
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(4), transform=transform, batch_size=1)
    buffer.extend(TensorDict(single=torch.ones(1, 2), double=torch.ones(1, 2, dtype=F64), batch_size=[1]))
    return [{key: data[key].dtype for key in ("single", "double")} for data in (buffer.storage[:], buffer.sample())]


@pytest.mark.parametrize("options", [{}, {"in_keys": ["double"]}, {"in_keys": ["single"], "in_keys_inv": ["single"]}])
def test_in_a_replay_buffer_it_does_what_the_stock_class_does(options):
    assert through_a_buffer(dk.DoubleToFloat(**options)) == through_a_buffer(stock.DoubleToFloat(**options))


def test_an_empty_in_keys_inv_keeps_float32_in_storage():
    stored, sampled = through_a_buffer(dk.DoubleToFloat(in_keys=["double"], in_keys_inv=[]))
    assert (stored["single"], sampled["double"]) == (F32, F32)
