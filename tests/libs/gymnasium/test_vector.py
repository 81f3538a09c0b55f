"""Vector envs give each sub-env's own episodes: true final observations, and nothing across a reset."""

from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import vector as wrappers

import torchrl_devicekit as dk
from tests import plain, zoo
from tests.runs import assert_same, collect, counting_policy, general, roll

MODES = pytest.mark.parametrize("mode", list(AutoresetMode), ids=lambda mode: mode.name)
KINDS = {
    "sync": SyncVectorEnv,
    "sync_uncopied": partial(SyncVectorEnv, copy=False),
    # Forked, which takes milliseconds; these workers use no torch.
    "async_shared": partial(AsyncVectorEnv, context="fork", copy=False),
    # Without shared memory wherever that is not refused.
    "async_piped": lambda makers, autoreset_mode: AsyncVectorEnv(
        makers, context="fork", shared_memory=autoreset_mode == AutoresetMode.NEXT_STEP, autoreset_mode=autoreset_mode
    ),
}
INFO = {"x": 0.0, "odd": -1.0, "is_success": False}


class Nested(zoo.ZooEnv):
    def __init__(self):
        actions = gymnasium.spaces.Dict(move=zoo.box(np.int8), fire=gymnasium.spaces.Discrete(2, start=1))
        super().__init__(zoo.ZOO["nested_dict_obs"]().observation_space, actions)

    def info(self, obs, done):
        return {"x": self.t + 0.5, **({"odd": float(self.t)} if self.t % 2 else {}), "is_success": done}


@pytest.mark.pairwise
@MODES
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("wrapped", [False, True], ids=["bare", "wrapped"])
def test_each_row_is_a_plain_loop(kind, mode, wrapped):
    vector = KINDS[kind]([Nested] * 3, autoreset_mode=mode)
    env = dk.make_env(wrappers.RecordEpisodeStatistics(vector) if wrapped else vector, device="cpu", info_keys=INFO)
    runs = [roll, lambda env: roll(general(env)), collect] if wrapped else [roll, collect]  # The Collector closes it.
    for seed, run in enumerate(runs, 5):
        env.set_seed(seed)
        plain.assert_replays([Nested() for _ in range(3)], run(env), seed, info_keys=INFO)
    env.close()


@MODES
@pytest.mark.parametrize("kind", ["sync", "async_piped"])
def test_max_steps_resets_a_sub_env_that_has_not_ended(kind, mode):
    env = dk.make_env(KINDS[kind]([zoo.ZooEnv] * 3, autoreset_mode=mode), device="cpu", seed=5, max_steps=6)
    plain.assert_replays([gymnasium.wrappers.TimeLimit(zoo.ZooEnv(), 6) for _ in range(3)], roll(env), 5)
    env.close()


def doubled(env, vector):
    module = wrappers if vector else gymnasium.wrappers
    space = env.observation_space
    wide = gymnasium.spaces.Box(space.low * 2, space.high * 2)
    return module.TransformReward(module.TransformObservation(env, lambda obs: obs * 2, wide), lambda reward: -reward)


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.DISABLED], ids=lambda mode: mode.name)
@pytest.mark.parametrize("kind", ["sync", "async_shared", "async_piped"])
def test_a_vector_wrapper_also_changes_first_and_last_observations(kind, mode):
    env = dk.make_env(doubled(KINDS[kind]([zoo.ZooEnv] * 3, autoreset_mode=mode), True), device="cpu", seed=5)
    plain.assert_replays([doubled(zoo.ZooEnv(), False) for _ in range(3)], roll(env), 5)
    env.close()


def wrapper_drops_a_step():
    vector = SyncVectorEnv([lambda: gymnasium.wrappers.TimeLimit(zoo.ZooEnv(), 2)], autoreset_mode="SameStep")
    vector = wrappers.RecordEpisodeStatistics(vector)
    vector.reset()
    infos = [vector.step(vector.action_space.sample())[-1] for _ in range(4)]
    return infos[-1]["episode"]["l"][0] != 2


@MODES
def test_recorded_episode_statistics_survive_the_reset_of_another_sub_env(mode):
    vector = wrappers.RecordEpisodeStatistics(SyncVectorEnv([zoo.ZooEnv] * 3, autoreset_mode=mode))
    if mode == AutoresetMode.SAME_STEP and wrapper_drops_a_step():
        pytest.skip("In this release of Gymnasium the wrapper itself miscounts in SAME_STEP mode.")
    data = roll(dk.make_env(vector, device="cpu", seed=0, max_steps=99, info_keys={("episode", "l"): 0}))["next"]
    ended = data["done"].squeeze(-1)
    assert ended.sum() > 6
    assert data["episode", "l"][ended].tolist() == data["step_count"][ended].flatten().tolist()


@MODES
def test_a_second_rollout_starts_new_episodes_from_its_seed(mode):
    env = dk.make_env(SyncVectorEnv([zoo.ZooEnv] * 3, autoreset_mode=mode), device="cpu", seed=0)
    env.rollout(99)
    env.set_seed(7)
    plain.assert_replays([zoo.ZooEnv() for _ in range(3)], roll(env), 7)


@MODES
def test_a_rollout_until_all_have_ended_is_that_of_separate_envs(mode):
    vector = dk.make_env(SyncVectorEnv([zoo.ZooEnv] * 3, autoreset_mode=mode), device="cpu", seed=0)
    serial = dk.make_env(zoo.ZooEnv, device="cpu", seed=0, num_envs=3)
    found, expected = (
        env.rollout(99, counting_policy(env), break_when_any_done=False, break_when_all_done=True)
        for env in (vector, serial)
    )
    assert expected["next", "done"].any(1).all()
    assert_same(found, expected)


@MODES
def test_a_vector_env_of_one_keeps_its_batch_dimension(mode):
    data = roll(dk.make_env(SyncVectorEnv([Nested], autoreset_mode=mode), device="cpu", seed=2))
    assert data.shape[0] == 1
    plain.assert_replays([Nested()], data, 2)


def test_a_native_vector_env_is_refused_with_a_fix_that_works(accelerator):
    with pytest.raises(dk.DeviceKitError, match='vectorization_mode="sync"'):
        dk.make_env(gymnasium.make_vec("CartPole-v1", 4), device=accelerator)
    env = dk.make_env(gymnasium.make_vec("CartPole-v1", 4, vectorization_mode="sync"), device=accelerator, seed=0)
    plain.assert_replays([gymnasium.make("CartPole-v1") for _ in range(4)], roll(env, steps=40), 0)


def test_gymnasium_s_vector_normaliser_is_refused_in_favour_of_ours():
    with pytest.raises(dk.DeviceKitError, match="normalize_obs=True"):
        dk.make_env(wrappers.NormalizeObservation(SyncVectorEnv([zoo.ZooEnv] * 2)), device="cpu")


def test_a_list_of_infos_is_read_like_a_dict_of_them():
    env = dk.make_env(wrappers.DictInfoToList(SyncVectorEnv([Nested] * 2)), device="cpu", seed=0, info_keys=INFO)
    plain.assert_replays([Nested(), Nested()], roll(env), 0, info_keys=INFO)


def test_stepping_an_ended_sub_env_is_an_error_and_no_made_up_transition():
    env = dk.make_env(zoo.ZOO["vec_next_step"](), device="cpu", seed=0)
    last = env.step_mdp(env.rollout(99)[:, -1])
    with pytest.raises(dk.DeviceKitError, match="Reset what has ended"):
        env.step(last.set("action", torch.zeros(3, 2)))
