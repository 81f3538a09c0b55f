"""``info_keys`` carries entries of ``info`` beside the observation."""

import warnings

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Discrete
from torchrl.envs import ActionMask, check_env_specs

import torchrl_devicekit as dk
from tests import plain, zoo
from tests.runs import collect, roll


def reporting(info, **options):
    return dk.make_env(lambda: zoo.WithInfo(info), seed=0, **{"device": "cpu", **options})


def of_each_kind(env):
    return {
        "int": env.t,
        "flag": env.t == 2,
        "list": [env.t / 3, 1],
        "bytes": np.full((2, 2), env.t, np.uint8),
        "wide": np.uint16(env.t),
        "half": np.float16(env.t / 3),
        "tensor": torch.full((2,), env.t / 7, dtype=torch.float64),
    }


@pytest.mark.parametrize("num_envs", [None, 2])
def test_scalars_arrays_and_tensors_are_carried(accelerator, num_envs):
    keys = list(of_each_kind(zoo.ZooEnv()))
    env = reporting(of_each_kind, device=accelerator, info_keys=keys, num_envs=num_envs)
    plain.assert_replays([zoo.WithInfo(of_each_kind) for _ in range(num_envs or 1)], roll(env), 0, info_keys=keys)
    check_env_specs(env)


@pytest.mark.parametrize("keys", [["stats"], [("stats", "t"), ("stats", "name")], {"stats": {"t": 0, "name": ""}}])
def test_nested_entries_and_strings_are_carried(accelerator, keys):
    env = reporting(lambda env: {"stats": {"t": env.t, "name": f"t{env.t}"}}, device=accelerator, info_keys=keys)
    stats = env.rollout(3)["next", "stats"]
    assert (stats["t"].tolist(), stats["name"]) == ([1, 2, 3], ["t1", "t2", "t3"])


@pytest.mark.parametrize("info", [lambda env: {"cost": 1.0} if env.t else {}, lambda env: {} if env.t else {"cost": 1}])
def test_a_bare_name_that_goes_missing_points_to_the_mapping_form(info):
    with pytest.raises(dk.DeviceKitError, match=r"no 'cost'.*info_keys=\{'cost': 0.0\}"):
        roll(reporting(info, info_keys=["cost"]))


def test_a_cost_that_starts_as_an_integer_is_not_truncated():
    with pytest.raises(dk.DeviceKitError, match=r"'cost' holds 0.25.*mapping form"):
        roll(reporting(lambda env: {"cost": env.t / 4 or 0}, info_keys=["cost"]))


def test_an_entry_of_another_shape_than_its_default_is_refused():
    with pytest.raises(dk.DeviceKitError, match=r"'v' has shape \(2,\), expected shape \(\)"):
        roll(reporting(lambda env: {"v": np.ones(2)}, info_keys={"v": 0.0}))


@pytest.mark.parametrize("key", ["observation", "reward", "action"])
def test_a_name_that_is_taken_is_refused(key):
    with pytest.raises(dk.DeviceKitError, match=f"info key '{key}' collides"):
        reporting(lambda env: {key: 0.0}, info_keys=[key])


@pytest.mark.pairwise
@pytest.mark.parametrize("run", [roll, collect])
@pytest.mark.parametrize("num_envs", [None, 3])
@pytest.mark.parametrize("categorical", [False, True])
@pytest.mark.parametrize("side", ["host", "device"])
def test_action_mask_keeps_random_actions_legal(accelerator, side, categorical, num_envs, run):
    env = dk.make_env(
        lambda: zoo.WithInfo(lambda env: {"action_mask": np.int8(np.arange(4) == env.t % 4)}, Discrete(4)),
        device=accelerator,
        seed=0,
        num_envs=num_envs,
        info_keys=["action_mask"],
        categorical_action_encoding=categorical,
        transforms=[ActionMask()] * (side == "host"),
    )
    if side == "device":
        env.append_transform(ActionMask())
    # The Collector's own random policy samples from a copy of the spec, which no mask reaches.
    data = run(env, lambda tensordict: env.rand_action(tensordict)).cpu()
    assert torch.equal(
        data["action"] if categorical else data["action"].argmax(-1), data["action_mask"].int().argmax(-1)
    )


def test_taxi_s_own_mask_is_usable(accelerator):
    name = next(name for name in gymnasium.registry if name.startswith("Taxi"))
    env = dk.make_env(name, device=accelerator, seed=0, info_keys="action_mask").append_transform(ActionMask())
    data = roll(env)
    assert data["action_mask"][data["action"].bool()].all()
    assert not data["action_mask"].all()


def in_batch(kind, makers, **options):
    source = {"single": makers[-1], "vector": lambda: gymnasium.vector.SyncVectorEnv(makers)}.get(kind, makers)
    return dk.make_env(source, device="cpu", seed=0, parallel=kind == "parallel", **options)


@pytest.mark.parametrize("kind", ["single", "serial", "parallel", "vector"])
def test_a_misspelt_key_gets_one_warning_and_a_rare_key_none(kind):
    def report(env, lucky):
        ending = {"is_success": True, "stats": {"length": 1}} if env.t == 3 else {}
        return {"cost": 1.0, "goals": 0, "episode_frame_number": 0, **ending, **({"goal": 1} if lucky else {})}

    keys = dict.fromkeys(["success", ("stats", "lenght"), "crash", "episode", "cost", "costs", "goal"], 0.0)
    makers = [lambda lucky=lucky: zoo.WithInfo(lambda env: report(env, lucky)) for lucky in (False, True)]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        roll(env := in_batch(kind, makers, info_keys=keys), steps=210)
    env.close()
    said = [str(warning.message) for warning in caught if "info_keys" in str(warning.message)]
    assert sorted(text.rpartition("mean ")[2] for text in said) == ["'is_success'?", "'length'?"]
