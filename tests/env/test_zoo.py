"""Every env of the zoo stores what a plain Gymnasium loop sees, on every device and on both paths."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torchrl.envs import InitTracker, RewardSum, check_env_specs

import torchrl_devicekit as dk
from tests import plain, zoo
from tests.runs import STEPS, assert_on, assert_same, collect, counting_policy, general, mixed, roll

CARRIED = [name for name in zoo.ZOO if name not in zoo.REFUSED]
WITH_CATEGORIES = [
    *(name for name in CARRIED if "discrete" in name),
    *("tuple_obs", "nested_dict_obs", "dict_action", "info_action_mask", "vec_same_step_dict_obs"),
]
#: CUDA differs in holding float64, and in uploading small tensors from pinned memory without a wait.
ALSO_ON_CUDA = {
    *("f64_obs_action", "f16_obs_action", "int8_action_3200", "uint64_obs", "bounds_f64_max", "reward_tensor"),
    *("nested_dict_obs", "dict_action", "text_obs", "scalar_box", "reused_buffer_f32", "read_only", "torch_outputs"),
    *("info_action_mask", "vec_same_step_info"),
}
CASES = [
    pytest.param(name, False, id=name, marks=[pytest.mark.one_device] * (name not in ALSO_ON_CUDA)) for name in CARRIED
]
CASES += [pytest.param(name, True, id=f"{name}-categorical", marks=pytest.mark.one_device) for name in WITH_CATEGORIES]


def make(name, device, categorical=False, **options):
    keys = zoo.INFO_KEYS.get(name, ())
    return dk.make_env(
        zoo.ZOO[name](), device=device, seed=3, info_keys=keys, categorical_action_encoding=categorical, **options
    )


def assert_carried(name, device, categorical):
    for run in (roll, collect):
        env = make(name, device, categorical)
        data = run(env)
        assert_on(data, device)
        fresh = plain.members(zoo.ZOO[name]())
        plain.assert_replays(fresh, data, 3, categorical=categorical, info_keys=zoo.INFO_KEYS.get(name, ()))
        for ours, theirs in zip(plain.members(env.gym_env), fresh, strict=True):
            np.testing.assert_equal(ours.actions, theirs.actions)
    # A NaN is stored as it is, and it lies outside the Box that this env declares.
    with pytest.raises(AssertionError, match="spec check failed") if name == "nan_obs" else nullcontext():
        check_env_specs(make(name, device, categorical))


@pytest.mark.parametrize(("name", "categorical"), CASES)
def test_the_cpu_stores_what_the_env_emits(name, categorical):
    assert_carried(name, torch.device("cpu"), categorical)


@pytest.mark.parametrize(("name", "categorical"), CASES)
def test_a_device_stores_what_the_env_emits(accelerator, name, categorical):
    assert_carried(name, accelerator, categorical)


@pytest.mark.parametrize("path", [lambda env: env, general], ids=["lean", "general"])
@pytest.mark.parametrize(("name", "key"), zoo.REFUSED.items())
def test_what_would_lose_data_is_refused_by_its_key(accelerator, name, key, path):
    with pytest.raises(dk.DeviceKitError, match=f"'{key}'"):
        roll(path(make(name, accelerator)))


@pytest.mark.one_device
@pytest.mark.parametrize("name", CARRIED)
def test_all_paths_give_the_same_data(accelerator, name):
    lean, slow = make(name, accelerator), general(make(name, accelerator))
    assert (lean.lean is None) == (name == "text_obs")
    expected = roll(slow, counting_policy(slow))
    for env in (lean, mixed(make(name, accelerator))) if lean.lean else (lean,):
        assert_same(roll(env, counting_policy(env)), expected)


def stateful(name, num_envs, device):
    env = dk.make_env(
        zoo.ZOO[name],
        device=device,
        seed=3,
        num_envs=num_envs,
        max_steps=6,
        normalize_obs=True,
        transforms=[RewardSum()],
    )
    return env.append_transform(InitTracker()).append_transform(RewardSum(["reward"], ["return"]))


def remembering_policy(env):
    act = counting_policy(env)

    def policy(tensordict):
        memory = tensordict.get("memory", torch.zeros((*env.batch_size, 2), device=env.device))
        tensordict["memory"], tensordict["next", "memory"] = memory, memory + 1
        tensordict["notes", "count"] = tensordict["step_count"] * 2
        return act(tensordict)

    return policy


def by_rollout(env, policy):
    return [roll(env, policy)]


def by_rollout_to_the_first_end(env, policy):
    return [env.rollout(STEPS, policy)]


def by_step_and_maybe_reset(env, policy):
    seen = [env.reset()]
    for _ in range(STEPS):
        seen.extend(env.step_and_maybe_reset(policy(seen[-1].clone())))
    return seen


def by_step_and_partial_reset(env, policy):
    seen = [env.reset()]
    for _ in range(STEPS):
        seen.append(env.step(policy(seen[-1].clone())))
        following = env.step_mdp(seen[-1]).clone()
        if following["done"].any():
            following = env.reset(following.set("_reset", following["done"].clone()))
        seen.append(following)
    return seen


@pytest.mark.one_device
@pytest.mark.parametrize("num_envs", [None, 3])
@pytest.mark.parametrize(
    "run", [by_rollout, by_rollout_to_the_first_end, by_step_and_maybe_reset, by_step_and_partial_reset]
)
def test_all_paths_agree_on_counters_and_on_what_a_policy_leaves_behind(accelerator, run, num_envs):
    lean, slow = stateful("nested_dict_obs", num_envs, accelerator), stateful("nested_dict_obs", num_envs, "cpu")
    assert lean.lean is not None
    expected = run(general(slow), remembering_policy(slow))
    for env in (lean, mixed(stateful("nested_dict_obs", num_envs, accelerator))):
        for found, wanted in zip(run(env, remembering_policy(env)), expected, strict=True):
            assert_on(found, accelerator)
            assert_same(found, wanted)
