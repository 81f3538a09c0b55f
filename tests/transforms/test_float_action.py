"""``FloatAction`` by hand, on stock envs."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torchrl.envs import Compose, GymWrapper, SerialEnv, TransformedEnv, check_env_specs

import torchrl_devicekit as dk
from tests import zoo


@pytest.mark.parametrize(
    ("space", "expected"),
    [
        (zoo.box(np.int8, -128, 127), [1, 127, -128]),
        (zoo.box(np.uint8, 0, 255), [1, 200, 0]),
        (zoo.box(np.float16, -1, 1), [np.float16(0.9), 1, -1]),
    ],
    ids=["int8", "uint8", "float16"],
)
@pytest.mark.parametrize("on_host", [True, False], ids=["before_the_cast", "after_the_cast"])
def test_a_stock_env_gets_the_nearest_legal_action(accelerator, space, expected, on_host):
    inner, parts = zoo.ZooEnv(act=space), [dk.FloatAction(), dk.DeviceCast(accelerator)]
    env = TransformedEnv(GymWrapper(inner), Compose(*(parts if on_host else parts[::-1])))
    check_env_specs(env)
    action = torch.tensor([0.9, 200.0, -300.0], device=accelerator)
    assert torch.equal(env.step(env.reset().set("action", action.clone()))["action"], action)
    assert inner.actions[-1].tolist() == expected
    assert env.action_spec.dtype == torch.float32


def test_it_works_over_a_stock_batch():
    env = TransformedEnv(SerialEnv(2, lambda: GymWrapper(zoo.ZooEnv(act=zoo.box(np.int8)))), dk.FloatAction())
    assert env.rollout(3)["action"].dtype == torch.float32  # The envs refuse all but int8.


def two_actions(transform):
    actions = spaces.Dict(a=zoo.box(np.int8), b=zoo.box(np.int8), choice=spaces.Discrete(2))
    return dk.GymnasiumEnv(zoo.ZooEnv(act=actions)).append_transform(transform)


@pytest.mark.parametrize(("keys", "floats"), [(None, {"a", "b"}), (["b"], {"b"})])
def test_it_takes_boxes_alone_and_of_those_the_ones_named(keys, floats):
    data = two_actions(dk.FloatAction(keys)).rollout(2)
    assert {key for key in ("a", "b", "choice") if data[key].is_floating_point()} == floats


@pytest.mark.parametrize("key", ["typo", "choice"])
def test_a_key_that_is_no_box_is_refused(key):
    with pytest.raises(dk.DeviceKitError, match=f"'{key}' in in_keys_inv"):
        two_actions(dk.FloatAction([key])).rollout(2)
