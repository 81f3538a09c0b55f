"""A reward may be a vector, as in MO-Gymnasium."""

from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from torchrl.envs import RewardSum, check_env_specs

import torchrl_devicekit as dk
from tests import zoo
from tests.runs import collect, roll

pytestmark = pytest.mark.filterwarnings("ignore:.*(precision lowered|The reward returned by)")
TREASURE = "deep-sea-treasure-v0"


class TwoRewards(zoo.ZooEnv):
    """Reports them in one array, which it reuses."""

    reward_space = zoo.box(np.float64, -np.inf, np.inf, (2,))

    def __init__(self):
        super().__init__()
        self.both = np.zeros(2)

    def reward(self, value):
        self.both[:] = value, -0.5
        return self.both


@pytest.fixture
def mo():
    return pytest.importorskip("mo_gymnasium")


def plain_rewards(make, data, seed=0, frame_skip=1):
    rows = []
    for index, row in enumerate(data.cpu().reshape(-1, data.shape[-1])):
        env = make()
        env.reset(seed=seed + index)
        for action in row["action"].numpy():
            total = 0.0
            for _ in range(frame_skip):
                _, reward, terminated, truncated, _ = env.step(action.argmax() if action.dtype.kind == "i" else action)
                total = total + np.array(reward, np.float64, ndmin=1)
                if terminated or truncated:
                    env.reset()
                    break
            rows.append(total)
    return torch.from_numpy(np.float32(rows)).reshape(*data.shape, -1)


@pytest.mark.parametrize("run", [roll, collect])
@pytest.mark.parametrize("options", [{}, {"num_envs": 2}, {"frame_skip": 3}, {"num_envs": 2, "frame_skip": 3}], ids=str)
def test_it_is_a_plain_loop_s_through_frame_skip_and_batches(options, run):
    data = run(dk.make_env(TwoRewards, device="cpu", seed=0, **options))
    assert data["next", "reward"].shape == (*data.shape, 2)
    assert torch.equal(data["next", "reward"], plain_rewards(TwoRewards, data, 0, options.get("frame_skip", 1)))


@pytest.mark.parametrize("on_host", [True, False])
def test_each_part_is_summed_over_an_episode(on_host, accelerator):
    env = dk.make_env(
        TwoRewards, device=accelerator, num_envs=2, seed=0, max_steps=99, transforms=[RewardSum()] * on_host
    )
    data = roll(env if on_host else env.append_transform(RewardSum())).cpu()["next"]
    assert torch.equal(data["episode_reward"][..., 1:], -0.5 * data["step_count"])
    check_env_specs(env)


@pytest.mark.parametrize("kind", ["id", "sync", "async"])
def test_mo_gymnasium_s_envs_and_vector_envs(mo, kind):
    make, vector = partial(mo.make, TREASURE), mo.wrappers.vector
    if kind == "id":
        env = dk.make_env(TREASURE, device="cpu", num_envs=2, seed=0, disable_env_checker=True)
    else:
        built = vector.MOSyncVectorEnv if kind == "sync" else partial(vector.MOAsyncVectorEnv, context="fork")
        env = dk.make_env(vector.MORecordEpisodeStatistics(built([make] * 2)), device="cpu", seed=0)
    data = roll(env, steps=30)
    env.close()
    assert data["next", "done"].any() and torch.equal(data["next", "reward"], plain_rewards(make, data))


def test_a_linear_reward_is_one_number(mo):
    def make():
        return mo.wrappers.LinearReward(mo.make(TREASURE), np.array([0.8, 0.2]))

    data = roll(dk.make_env(make, device="cpu", seed=0))
    assert data["next", "reward"].shape == (18, 1) and torch.equal(data["next", "reward"], plain_rewards(make, data))


@pytest.mark.parametrize(("change", "size"), [(np.sum, 1), (np.negative, 2), (partial(np.append, values=1), 3)])
def test_a_wrapper_may_change_the_shape_without_saying_so(change, size):
    def make():
        return gymnasium.wrappers.TransformReward(TwoRewards(), change)

    data = roll(dk.make_env(make, device="cpu", num_envs=2, seed=0))
    assert data["next", "reward"].shape[-1] == size and torch.equal(data["next", "reward"], plain_rewards(make, data))


def test_a_vector_wrapper_may_too(mo):
    make = partial(mo.make, TREASURE)
    summed = gymnasium.wrappers.vector.TransformReward(
        mo.wrappers.vector.MOSyncVectorEnv([make] * 2), lambda r: r.sum(1)
    )
    data = roll(dk.make_env(summed, device="cpu", seed=0))
    torch.testing.assert_close(data["next", "reward"], plain_rewards(make, data).sum(-1, keepdim=True))


def test_no_step_is_taken_where_the_shape_is_certain():
    inner = TwoRewards()
    dk.make_env(gymnasium.wrappers.TimeLimit(inner, 5), device="cpu", frame_skip=2)
    assert not inner.actions


@pytest.mark.parametrize("options", [{}, {"num_envs": 2}, {"frame_skip": 2}], ids=str)
@pytest.mark.parametrize("declared", [None, zoo.box(shape=(3,))], ids=["none", "three"])
def test_a_shape_that_was_not_declared_is_an_error(declared, options):
    kind = type("Undeclared", (TwoRewards,), {"reward_space": declared})
    with pytest.raises(dk.DeviceKitError, match=r"'reward' has shape \(2,\).*reward_space"):
        roll(dk.make_env(kind, device="cpu", **options))
