"""EnvPool gives what a plain loop over the pool gives, without its autoreset rows."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.wrappers import vector as wrappers

import torchrl_devicekit as dk
from tests.runs import assert_on, collect, roll

envpool = pytest.importorskip("envpool")
pytestmark = pytest.mark.filterwarnings("ignore:.*precision lowered")


def pool(name="CartPole-v1", num_envs=3, env_type="gymnasium", **options):
    return envpool.make(name, env_type=env_type, num_envs=num_envs, num_threads=1, **options)


def assert_replays(data, seed, name="CartPole-v1", limit=None, **options):
    """Each row is a plain loop over a pool of one, which resets by itself unless ``limit`` cuts an episode short."""
    for index, row in enumerate(data):
        alone = pool(name, 1, seed=seed + index, **options)
        seen, age = alone.reset()[0], 0
        for step in row.cpu():
            assert_shows(step, seen)
            action = step["action"].numpy()
            action = action.argmax()[None] if action.dtype.kind == "i" else action[None]
            seen, reward, terminated, truncated, _ = alone.step(action)
            age += 1
            assert_shows(step["next"], seen)
            found = [step["next", key].item() for key in ("reward", "terminated", "truncated")]
            assert found == [reward[0], terminated[0], truncated[0] or age == limit]
            if terminated[0] or truncated[0]:
                seen, age = alone.step(action)[0], 0
            elif age == limit:
                seen, age = alone.reset()[0], 0


def assert_shows(step, seen):
    for key, value in (seen if isinstance(seen, dict) else {"observation": seen}).items():
        np.testing.assert_array_equal(step[key], value[0].astype(step[key].numpy().dtype))


def test_only_true_transitions_reach_the_device(accelerator):
    data = roll(dk.make_env(pool(seed=3), device=accelerator), steps=60)
    assert_on(data, accelerator)
    assert data["next", "terminated"].cpu().any(1).all()
    assert_replays(data, 3)


@pytest.mark.parametrize("run", [roll, collect])
def test_max_steps_resets_single_envs(run):
    data = run(dk.make_env(pool(seed=3), device="cpu", max_steps=17), steps=60)
    assert data["next", "terminated"].any() and data["next", "truncated"].any()
    assert_replays(data, 3, limit=17)


@pytest.mark.parametrize("name", ["HalfCheetah-v5", "CartpoleBalance-v1"])
def test_float64_and_dicts_come_as_a_plain_loop_s(name):
    data = roll(dk.make_env(pool(name, 2, max_episode_steps=4), device="cpu", seed=1), steps=9)
    assert data["next", "truncated"].sum() == 4
    assert_replays(data, 1, name, max_episode_steps=4)


def test_a_seed_is_used_and_the_pool_s_settings_stay():
    env = dk.make_env(pool(seed=99, max_episode_steps=5, render_mode="rgb_array"), device="cpu", seed=7)
    assert_replays(roll(env), 7, max_episode_steps=5)
    env.set_seed(2**32 - 9)
    assert_replays(roll(env), -9, max_episode_steps=5)
    env.set_seed(1, static_seed=True)
    assert len(env.reset()["observation"].unique(dim=0)) == 1
    assert env.gym_env.render_mode == "rgb_array"


def test_without_a_seed_the_user_s_own_pool_runs():
    own = pool()
    env = dk.make_env(own, device="cpu")
    roll(env, steps=40)
    assert env.gym_env is own


@pytest.mark.parametrize("wrap", [lambda env: env, wrappers.RecordEpisodeStatistics], ids=["bare", "wrapped"])
def test_a_running_collector_s_seed_takes_each_env_at_its_next_reset(wrap):
    env = dk.make_env(wrap(pool(seed=3)), device="cpu")
    collector = dk.make_collector(env, None, frames_per_batch=450)
    collector.set_seed(20)
    data = next(iter(collector))
    starts = [row["next", "done"].flatten().nonzero()[0].item() + 1 for row in data]
    assert len(set(starts)) > 1
    assert_replays([row[:start] for row, start in zip(data, starts, strict=True)], 3)
    assert_replays([row[start:] for row, start in zip(data, starts, strict=True)], 20)
    assert env.gym_env.unwrapped.config["seed"] == 20


def test_vector_wrappers_and_infos_see_a_row_for_every_env():
    wrapped = wrappers.RecordEpisodeStatistics(wrappers.FlattenObservation(pool()))
    if not gymnasium.__version__.startswith("1.1."):  # Its wrapper fails on a pool's infos, which have no masks.
        wrapped = wrappers.DictInfoToList(wrapped)
    env = dk.make_env(wrapped, device="cpu", seed=3, info_keys={("episode", "l"): 0, "elapsed_step": -1, "env_id": -1})
    data = roll(env, steps=60)
    assert_replays(data, 3)
    ended = data["next", "done"].squeeze(-1)
    assert torch.equal(data["next", "episode", "l"][ended], data["next", "elapsed_step"][ended])
    assert torch.equal(data["next", "elapsed_step"], data["elapsed_step"] + 1)
    assert (data["env_id"] == torch.arange(3)[:, None]).all()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: pool(batch_size=2), "batch_size=2, expected 3"),
        (lambda: pool(max_num_players=2), "max_num_players=2"),
        (lambda: pool(env_type="dm"), "env_type='gymnasium'"),
        (lambda: gymnasium.Wrapper(pool()), "gymnasium.wrappers.vector"),
    ],
)
def test_what_has_no_row_for_each_env_is_refused(make, message):
    with pytest.raises(dk.DeviceKitError, match=message):
        dk.make_env(make(), device="cpu")


@pytest.mark.parametrize(("num_envs", "wrap"), [(1, lambda env: env), (2, wrappers.RecordEpisodeStatistics)])
def test_a_lost_life_does_not_start_the_game_anew(num_envs, wrap):
    options = {"episodic_life": True, "img_height": 20, "img_width": 20, "stack_num": 1}
    env = dk.make_env(wrap(pool("Breakout-v5", num_envs, seed=0, **options)), device="cpu", info_keys={"lives": 0})
    data = roll(env, steps=60)
    assert (data["lives"] < 5).any(-1).all()
    assert_replays(data, 0, "Breakout-v5", **options)


def test_an_episode_that_a_vector_wrapper_ends_is_reset():
    class Cut(gymnasium.vector.VectorWrapper):
        def step(self, actions):
            seen, reward, terminated, _, info = self.env.step(actions)
            return seen, reward, terminated, info["elapsed_step"] == 4, info

    data = roll(dk.make_env(Cut(pool()), device="cpu", info_keys=["elapsed_step"]), steps=9)
    assert data["elapsed_step"].tolist() == [[0, 1, 2, 3, 0, 1, 2, 3, 0]] * 3
