"""``CatTensors`` has a fast path, which gives the stock transform's data."""

import pytest
from torchrl.envs import CatTensors

import torchrl_devicekit as dk
from tests.env.test_sampling import Masked
from tests.runs import assert_same, counting_policy, roll


class Stock(CatTensors):
    """A subclass takes the fallback."""


@pytest.mark.one_device
@pytest.mark.parametrize("side", [0, None], ids=["host", "device"])
@pytest.mark.parametrize(
    ("dtype", "options"),
    [("float32", {}), ("int32", {"out_key": "observation"}), ("float64", {"del_keys": False, "sort": False})],
)
def test_it_joins_as_the_stock_transform_does(accelerator, dtype, options, side):
    runs = []
    for kind in (CatTensors, Stock):
        env = dk.make_env(lambda: Masked(key="flags", dtype=dtype), device=accelerator, num_envs=2, seed=0)
        env.insert_transform(len(env.transform) if side is None else side, kind(["observation", "flags"], **options))
        assert (env.lean is not None) == (kind is CatTensors)
        runs.append(roll(env, counting_policy(env)))
    assert_same(*runs)
