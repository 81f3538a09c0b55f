"""After ``make_env(stock_env)`` the user's own transforms run, and the stock env still works."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
import torchrl.envs as stock
from torchrl.envs import Compose, GymEnv, TransformedEnv
from torchrl.record import CSVLogger, VideoRecorder

import torchrl_devicekit as dk
from tests.runs import assert_same, counting_policy, roll
from tests.stock.test_outer import Film
from tests.torchrl_envs import Walk

LAYOUTS = {
    "alone": lambda t: TransformedEnv(GymEnv("Pendulum-v1"), t),
    "nested_composes": lambda t: TransformedEnv(GymEnv("Pendulum-v1"), Compose(stock.InitTracker(), Compose(t))),
    "nested_envs": lambda t: TransformedEnv(LAYOUTS["alone"](t), stock.InitTracker(), auto_unwrap=False),
    "after_a_cast": lambda t: TransformedEnv(GymEnv("Pendulum-v1", device="cpu"), Compose(dk.DeviceCast("mps"), t)),
    "around_ours": lambda t: TransformedEnv(dk.make_env("Pendulum-v1"), t),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_changed_setting_takes_effect_in_both_envs(mps, layout):
    given = LAYOUTS[layout](counter := stock.StepCounter(3))
    env = dk.make_env(given)
    for limit in (3, 7):
        counter.max_steps = limit
        assert [len(each.rollout(50)) for each in (env, given, env)] == [limit] * 3
        for each in (env, given):
            assert dk.make_collector(each, None, frames_per_batch=8).next()["next", "step_count"].max() == limit
    assert counter.container is env
    del env
    gc.collect()
    assert len(given.rollout(50)) == 7


@pytest.mark.parametrize("layout", ["alone", "around_ours"])
def test_a_transform_added_to_the_stock_env_later_is_that_env_s_alone(layout):
    given = LAYOUTS[layout](counter := stock.StepCounter(3))
    env = dk.make_env(given)
    assert "episode_reward" in given.append_transform(stock.RewardSum()).rollout(9)
    assert len(given.rollout(9)) == len(data := env.rollout(9)) == 3
    assert counter.container is env and "episode_reward" not in data


def test_what_an_earlier_make_env_has_stays_there(mps):
    inner = dk.make_env("Pendulum-v1", transforms=[counter := stock.StepCounter(3)])
    dk.make_env(TransformedEnv(inner, stock.InitTracker()))
    assert counter.container is inner


def test_init_stats_and_freeze_take_effect(mps):
    norm, running = stock.ObservationNorm(in_keys=["observation"]), stock.VecNormV2(["reward"])
    env = dk.make_env(TransformedEnv(GymEnv("Pendulum-v1"), Compose(running, norm)), seed=0)
    norm.init_stats(5)
    plain = dk.make_env(GymEnv("Pendulum-v1"), seed=1).reset()["observation"].cpu()
    env.set_seed(1)
    torch.testing.assert_close(env.rollout(4)["observation"][0].cpu(), plain * norm.scale + norm.loc)
    before = running.freeze().loc["reward"].clone()
    env.rollout(4)
    assert before != 0 and running.loc["reward"] == before


def test_the_user_s_recorder_saves_every_video(mps, tmp_path):
    recorder = VideoRecorder(CSVLogger("run", log_dir=str(tmp_path), video_format="pt"), tag="film", skip=1)
    env = dk.make_env(TransformedEnv(dk.GymnasiumEnv(Film(), from_pixels=True), recorder))
    for _ in range(3):
        env.rollout(2)
        recorder.dump()
    assert len(list(tmp_path.rglob("*.pt"))) == 3


def test_each_env_gets_its_own_action_mask(mps):
    class Masked(stock.TicTacToeEnv):
        rand_action = stock.EnvBase.rand_action

    given = TransformedEnv(Masked(), stock.ActionMask(mask_key="mask"))
    for env in (dk.make_env(given), given):
        moves = env.rollout(9)["action"].flatten().tolist()
        assert len(set(moves)) == len(moves) >= 5


@pytest.mark.parametrize("duplicate", [lambda env: env, copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
def test_the_stock_env_and_its_copies_give_what_they_gave(mps, duplicate):
    def run(env):
        env.set_seed(0)
        return roll(env, counting_policy(env))

    given = TransformedEnv(Walk(), Compose(stock.StepCounter(3), stock.RewardSum(), stock.InitTracker()))
    before = run(given)
    run(dk.make_env(given))
    copied = duplicate(given)
    mps.reset_counts()
    assert_same(run(copied), before)
    assert mps.counts.downloads == 0


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda both: pickle.loads(pickle.dumps(both))])
def test_a_transform_that_is_copied_with_the_stock_env_stays_that_env_s(duplicate):
    given = LAYOUTS["alone"](counter := stock.StepCounter(3))
    dk.make_env(given)
    copied, its_counter = duplicate((given, counter))
    its_counter.max_steps = 7
    assert [len(each.rollout(50)) for each in (given, copied)] == [3, 7]


@pytest.mark.parametrize("use", [lambda env: env.rollout(5), lambda env: env.reset()], ids=["rollout", "reset"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_collector_starts_a_new_episode_after_the_stock_env_was_used(mps, layout, use):
    given = LAYOUTS[layout](stock.StepCounter(100))
    collector = dk.make_collector(dk.make_env(given, seed=0), None, frames_per_batch=10)
    first, second = collector.next(), collector.next()
    use(given)
    third = collector.next()
    assert [int(batch["step_count"][0]) for batch in (first, second, third)] == [0, 10, 0]
    assert third["collector", "traj_ids"][0] != second["collector", "traj_ids"][-1]


class Subclass(TransformedEnv):
    pass


@pytest.mark.parametrize(("kind", "frame_skip"), [(TransformedEnv, 1), (TransformedEnv, 2), (Subclass, 1)])
def test_a_collector_starts_a_new_episode_after_an_evaluation_however_the_env_nests(kind, frame_skip):
    env = dk.make_env(kind(GymEnv("Pendulum-v1"), stock.StepCounter(100)), seed=0, frame_skip=frame_skip)
    collector = dk.make_collector(env, None, frames_per_batch=10)
    first, second = collector.next(), collector.next()
    env.rollout(5)
    assert [int(batch["step_count"][0]) for batch in (first, second, collector.next())] == [0, 10 * frame_skip, 0]


@pytest.mark.parametrize("frame_skip", [1, 2])
def test_a_second_env_gets_clones(frame_skip):
    given = TransformedEnv(GymEnv("Pendulum-v1"), normaliser := dk.NormalizeObservation())
    training = dk.make_env(given, frame_skip=frame_skip)
    training.rollout(3)
    before = normaliser.mean().clone()
    for evaluation in (dk.make_env(given), dk.make_env(given, frame_skip=frame_skip), dk.make_env(training)):
        evaluation.eval().rollout(3)
    assert normaliser.training and torch.equal(normaliser.mean(), before)
    training.eval()
    assert not normaliser.training


def test_the_transforms_keep_their_mode():
    given = TransformedEnv(Walk(), transform := stock.InitTracker()).train()
    dk.make_env(given)
    assert transform.training


def test_the_device_side_is_cloned_for_another_device(mps):
    given = LAYOUTS["around_ours"](norm := stock.ObservationNorm(torch.ones(3), torch.ones(3), ["observation"]))
    assert dk.make_env(given, device="cpu").rollout(2).device.type == "cpu"
    assert norm.loc.device == given.rollout(2).device == mps.device


def test_a_refused_call_takes_nothing():
    given = TransformedEnv(Walk(), transform := stock.InitTracker())
    with pytest.raises(dk.DeviceKitError):
        dk.make_env(given, transforms=[dk.DeviceCast("cpu")])
    assert dk.make_env(given).transform[0] is transform


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("keeps", [False, True])
def test_the_stock_env_may_be_assigned_a_transform(mps, layout, keeps):
    given = LAYOUTS[layout](counter := stock.StepCounter(3))
    env = dk.make_env(given)
    env.rollout(2)
    given.transform = given.transform if keeps else stock.RewardSum()
    counter.max_steps = 4
    still_counts = keeps or layout == "nested_envs"
    assert [len(each.rollout(9)) for each in (env, given, env)] == [4, 4 if still_counts else 9, 4]
    assert counter.container is env


def test_both_envs_are_collected():
    given = LAYOUTS["alone"](stock.StepCounter(3))
    references = weakref.ref(given), weakref.ref(dk.make_env(given))
    assert len(given.rollout(9)) == 3
    del given
    gc.collect()
    assert [reference() for reference in references] == [None, None]
