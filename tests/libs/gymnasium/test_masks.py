"""A Gymnasium env says which observation masks which action."""

import numpy as np
import pytest
from gymnasium.spaces import Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from torchrl.envs import ActionMask

import torchrl_devicekit as dk
from tests import zoo

THREE, MASK = MultiBinary(3), "action_mask"


@pytest.mark.parametrize(
    ("seen", "actions", "expected"),
    [
        ({MASK: zoo.box(np.float32, 0, 1)}, Discrete(3), {"action": MASK}),
        ({"game": Dict({MASK: THREE})}, Discrete(3), {"action": ("game", MASK)}),
        ({MASK: MultiBinary(5)}, MultiDiscrete([2, 3]), {"action": MASK}),
        ({MASK: THREE}, Dict(pick=Discrete(3), push=zoo.box()), {"pick": MASK}),
        ({MASK: Dict(a=THREE, b=THREE)}, Dict(a=Discrete(3), b=Discrete(3)), {"a": (MASK, "a"), "b": (MASK, "b")}),
        ({MASK: Tuple([THREE])}, Tuple([Discrete(3), Discrete(3)]), {("action", "0"): (MASK, "0")}),
        ({MASK: THREE}, Dict(a=Discrete(3), b=Discrete(3)), {}),
        ({MASK: THREE}, Discrete(4), {}),
        ({MASK: THREE}, zoo.box(), {}),
        ({"flags": THREE}, Discrete(3), {}),
    ],
)
def test_a_mask_belongs_to_the_action_that_it_fits(seen, actions, expected):
    assert dk.GymnasiumEnv(zoo.ZooEnv(Dict(seen), actions)).action_masks == expected


def test_a_mask_from_info_binds_through_the_stock_transform():
    env = dk.make_env(zoo.ZOO["info_action_mask"], device="cpu", num_envs=2, info_keys=[MASK])
    assert env.action_masks == {}
    data = env.append_transform(ActionMask()).rollout(20, break_when_any_done=False)
    assert data[MASK][data["action"].bool()].all()
