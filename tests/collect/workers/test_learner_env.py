"""The learner's base env is closed while the workers collect, and opens again when it is used."""

import gc
import os
import pickle

import gymnasium
import pytest
import torch
from torchrl import envs

import torchrl_devicekit as dk
from tests.collect.stateful import false_rows, linear, pendulum
from tests.state.test_wrapper_statistics import normalised


def counted(folder):
    """A function that makes a Pendulum-v1, which has a file in ``folder`` for as long as it is open."""

    class Counted(gymnasium.Wrapper):
        def __init__(self):
            super().__init__(gymnasium.make("Pendulum-v1"))
            self.file = folder / f"{os.getpid()}-{id(self)}"
            self.file.touch()

        def close(self):
            self.file.unlink(missing_ok=True)

    return Counted


def count(folder):
    gc.collect()  # A stock batch drops the env that it has read its specs from.
    return len(list(folder.iterdir()))


def stack_frames(env):
    return envs.TransformedEnv(envs.GymWrapper(env), envs.CatFrames(2, -1, ["observation"]))


#: From a function that makes a Gymnasium env to ours, and how many of those that has.
KINDS = {
    "one env": (lambda make: dk.make_env(make, device="cpu"), 1),
    "a batch": (lambda make: dk.make_env(make, device="cpu", num_envs=2), 2),
    "a parallel batch": (lambda make: dk.make_env(make, device="cpu", num_envs=2, parallel=1), 2),
    "a stock env": (lambda make: dk.make_env(envs.GymWrapper(make()), device="cpu"), 1),
    "a stock env that skips frames": (lambda make: dk.make_env(envs.GymWrapper(make()), device="cpu", frame_skip=2), 1),
    "a stock batch": (lambda make: dk.make_env(envs.SerialEnv(2, lambda: stack_frames(make())), device="cpu"), 2),
}


@pytest.mark.parametrize("kind", KINDS)
def test_only_the_workers_envs_are_open_until_the_learner_s_is_stepped(pooled, tmp_path, kind):
    (build, size), make = KINDS[kind], counted(tmp_path)
    collector = pooled(lambda: build(make), None, resumable=True)
    collector.next()
    collector.load_state_dict(state := collector.state_dict())
    collector.next()
    assert len(collector.env.get_attr("g")) == count(tmp_path) == size
    for _ in range(2):
        assert collector.env.rollout(3).shape[-1] == 3
        assert count(tmp_path) == 2 * size
    collector.load_state_dict(state)
    collector.next()
    collector.shutdown()
    assert count(tmp_path) == 0


def test_one_worker_can_have_the_only_simulator(in_processes, tmp_path):
    make = counted(tmp_path)

    def make_only():
        assert not os.listdir(tmp_path), "The simulator is in use."
        return dk.make_env(make, device="cpu")

    assert not false_rows(in_processes(make_only, None).next()[0])


def test_the_opened_env_takes_a_seed_and_the_fast_path_and_leaves_the_global_generators_alone(pooled):
    def make():
        torch.manual_seed(0)
        return pendulum("cpu")

    env, expected = pooled(make, None).env, pendulum("cpu")
    before = torch.manual_seed(1).get_state()
    env.set_seed(5), expected.set_seed(5)
    assert torch.equal(torch.get_rng_state(), before)
    assert torch.equal(env.reset()["observation"], expected.reset()["observation"])
    assert env.lean and env.base_env.gym_env.unwrapped.state is not None


def test_a_transform_s_parent_and_a_pickled_copy_open_an_env_too(pooled, tmp_path):
    make = counted(tmp_path)
    collector = pooled(lambda: dk.make_env(make, device="cpu", max_steps=5), None)
    parent = collector.env.transform[0].parent
    assert not false_rows(parent.rollout(3)) and not false_rows(parent.rollout(3)) and count(tmp_path) == 2
    copy = pickle.loads(pickle.dumps(pooled(lambda: pendulum("cpu"), None).env))
    assert not false_rows(copy.rollout(3)) and not copy.is_closed


def test_a_function_may_return_the_same_env_each_time(pooled):
    env = pendulum("cpu")
    assert not false_rows(pooled(lambda: env, None).env.rollout(3))


def test_a_function_may_use_the_same_transforms_each_time(mps, in_processes):
    normaliser, counter, total = dk.NormalizeObservation(), envs.StepCounter(4), envs.RewardSum()
    state = dk.make_env("Pendulum-v1", normalize_obs=True).state_dict()

    def make():
        env = dk.make_env("Pendulum-v1", transforms=[normaliser]).append_transform(total).append_transform(counter)
        env.load_state_dict(state)
        return env.train()

    collector = in_processes(make, None)
    collector.next()
    env, before = collector.env.eval(), normaliser.mean().clone()
    data = env.rollout(9)
    torch.testing.assert_close(data["next", "episode_reward"].cpu(), data["next", "reward"].cpu().cumsum(0))
    assert len(data) == 4 and torch.equal(normaliser.mean(), before) and not normaliser.training
    assert all(transform.container is env for transform in (normaliser, counter, total))
    assert collector.next()["next", "step_count"].max() == 4


def test_the_closed_env_reports_the_paths_of_an_open_one(pooled, tmp_path):
    make = counted(tmp_path)
    collector = pooled(lambda: dk.make_env(make, device="cpu"), None)
    assert collector.env.lean and "[adapter]" not in str(collector.env) and count(tmp_path) == 1
    slow = pooled(lambda: dk.make_env(envs.PendulumEnv(), device="cpu"), None).env
    assert slow.lean is None and "[adapter]" in str(slow)


@pytest.mark.filterwarnings("error:The statistics")
def test_a_wrapper_s_statistics_get_a_warning_only_where_they_are_lost(pooled):
    def build(**options):
        return pooled(lambda: dk.make_env(normalised, device="cpu", seed=0), linear(), **options)

    plain, saved, fresh = (
        build(),
        build(resumable=True, max_frames_per_traj=7),
        build(resumable=True, max_frames_per_traj=7),
    )
    plain.next(), saved.next()
    fresh.load_state_dict(saved.state_dict())
    assert torch.equal(fresh.next()["observation"], saved.next()["observation"])
    for holder in (plain, saved.env):
        with pytest.warns(UserWarning, match="are not saved"):
            holder.state_dict()
