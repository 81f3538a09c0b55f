"""A collector with workers that is saved, built again and loaded goes on as if nothing had happened."""

import contextlib
import copy
import random
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl import envs

import torchrl_devicekit as dk
from tests.collect import parts, sample_states
from tests.collect.parts import IDS, short_env
from tests.collect.stateful import STATES, pendulum
from tests.collect.test_resume import (
    ENVS,
    OPTIONS,
    POLICIES,
    SAMPLES,
    TRANSFORMS,
    Clock,
    assert_identical,
    frames,
    gravity_curriculum,
    through_a_file,
)


def take(collector, count=2):
    return torch.cat([collector.next().cpu() for _ in range(count)], -1)


def assert_resumes(build, between=lambda collector: None, into=None, stop=2):
    first = build()
    for _ in range(stop):
        first.next()
    between(first)
    second = build() if into is None else into
    second.load_state_dict(through_a_file(first.state_dict()))
    assert_identical(take(second), take(first))
    torch.testing.assert_close(second.env.state_dict(), first.env.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("seed", range(8))
def test_any_run_resumes_bit_for_bit_from_any_batch(pooled, seed):
    rng = random.Random(seed)
    name, make_policy = list(ENVS)[seed % len(ENVS)], POLICIES[seed % len(POLICIES)]
    allowed = [make for make in TRANSFORMS if not isinstance(make(), envs.VecNorm)]  # Workers refuse that one.
    chain, split, options = rng.sample(allowed, rng.randint(0, 4)), rng.randint(0, 4), rng.choice(OPTIONS)
    env_seed, steps = rng.choice([None, 5]), rng.choice([3, 5])

    def make_both():
        env = ENVS[name]("cpu", seed=env_seed, transforms=[make() for make in chain[:split]])
        for make in chain[split:]:
            env.append_transform(make())
        return env, make_policy(env)  # A recurrent policy appends transforms.

    def build():
        env, policy = make_both()
        size = 2 * steps * env.batch_size.numel()
        return pooled(lambda: make_both()[0], policy, workers=2, frames_per_batch=size, resumable=True, **options)

    assert_resumes(build, stop=rng.randint(0, 3))


def test_real_workers_resume_with_their_global_generators_on_another_device(mps, in_processes, tmp_path):
    def noise(action):
        return action + 0.01 * (random.random() + np.random.rand())

    def build(device):
        make = partial(dk.make_env, "Hopper-v5", device=device, num_envs=2, normalize_obs=True, max_steps=7, seed=0)
        actor = TensorDictModule(torch.nn.Sequential(torch.nn.Linear(11, 3), torch.nn.Dropout()), "observation", "a")
        policy = TensorDictSequential(actor, TensorDictModule(noise, ["a"], ["action"])).to(device)
        return in_processes(make, policy, workers=2, resumable=True)

    first, second = build("mps"), build("cpu")
    take(first)
    dk.checkpoint.save(tmp_path / "run.pt", first.state_dict(), kind="test", version=1)
    second.load_state_dict(dk.checkpoint.load(tmp_path / "run.pt", kind="test", version=1))
    assert_identical(take(second), take(first))


@pytest.mark.parametrize("stop", [0, 2])
def test_a_state_can_be_saved_again_straight_after_loading(pooled, stop):
    def build():
        return pooled(lambda: short_env("cpu", normalize_obs=True), None, workers=2, resumable=True)

    first, second, third = build(), build(), build()
    for _ in range(stop):
        first.next()
    second.load_state_dict(first.state_dict())
    third.load_state_dict(second.state_dict())
    assert_identical(take(third), take(first))


def test_workers_episodes_of_format_1_resume():
    sample = torch.load(SAMPLES / "collector_state_v1_workers.pt")
    with contextlib.closing(sample_states.build(resumable=True, workers=1)) as collector:
        collector.load_state_dict(sample["state"])
        assert sample["next"]["step_count"][..., 0].any()
        torch.testing.assert_close(collector.next().to_dict(), sample["next"])


def test_saving_changes_no_data(pooled):
    def run(resumable):
        torch.manual_seed(0)
        make = partial(short_env, "cpu", normalize_obs=True)
        collector = pooled(make, parts.stochastic(make()), workers=2, resumable=resumable)
        return torch.cat([(collector.state_dict(), collector.next())[1] for _ in range(3)])

    assert_identical(run(True), run(False))


@pytest.mark.parametrize("state", ["numpy generator", "torch generator", "frozen parameter"])
def test_what_a_replica_has_of_its_own_resumes_in_a_running_collector_too(pooled, state):
    def build():
        return pooled(lambda: pendulum("cpu"), STATES[state]().on("cpu"), workers=2, resumable=True)

    take(used := build(), 3)
    assert_resumes(build, into=used)


class Scaled(envs.Transform):
    """Has a setting that the learner changes, and a count and a generator that the workers advance."""

    def __init__(self):
        super().__init__(in_keys=["reward"], out_keys=["reward"])
        self.gain, self.calls, self.rng = 1.0, 0, random.Random(0)

    def _apply_transform(self, reward):
        self.calls += 1
        return reward * self.gain + self.calls + self.rng.random()


def anneal(collector):
    collector.env.transform[0].gain /= 2
    collector.policy[1].sigma.fill_(0.1)


@pytest.mark.parametrize(
    "between",
    [anneal, lambda each: each.reset(), lambda each: each.set_seed(9), lambda each: each.env.rollout(3)],
    ids=["annealing", "reset", "set_seed", "evaluation"],
)
def test_what_the_learner_has_done_since_the_last_batch_counts(pooled, between):
    def make():
        return short_env("cpu", transforms=[Scaled(), frames()])

    def build():
        return pooled(make, parts.gaussian_noise(make()), workers=2, resumable=True)

    assert_resumes(build, between)


def test_a_curriculum_that_set_attr_drives_resumes(pooled):
    def build():
        return pooled(lambda: pendulum("cpu", max_steps=8), None, workers=2, frames_per_batch=8, resumable=True)

    assert_resumes(build, gravity_curriculum, stop=0)


def test_the_learner_s_transforms_resume_too(pooled):
    first, second = (pooled(lambda: pendulum("cpu", transforms=[Scaled()]), None, resumable=True) for _ in range(2))
    first.env.transform[0].gain = 0.5
    second.load_state_dict(first.state_dict())
    assert second.env.transform[0].gain == 0.5


def test_masks_and_functions_for_each_worker_resume(pooled):
    def make(seed):
        return short_env(
            "cpu", "info_action_mask", info_keys=["action_mask"], transforms=[envs.ActionMask()], seed=seed
        )

    keywords = [{"seed": 7}, {"seed": 3}]
    assert_resumes(lambda: pooled(make, parts.epsilon_greedy(make(0)), 2, create_env_kwargs=keywords, resumable=True))


def test_only_an_env_that_does_not_come_back_starts_a_new_episode(pooled):
    def make(noisy):
        return dk.make_env([partial(Clock, each) for each in noisy], device="cpu", transforms=[frames()])

    noisy = [[False, True], [True, True], [False, False]]
    options = {"workers": 3, "frames_per_batch": 12, "create_env_kwargs": [{"noisy": each} for each in noisy]}
    first, second = (pooled(make, parts.deterministic(make([False])), resumable=True, **options) for _ in range(2))
    earlier = take(first)
    with pytest.warns(UserWarning, match=r"\[1, 2, 3\] starts a new episode"):
        second.load_state_dict(first.state_dict())
    got, want, noisy = take(second), take(first), torch.tensor(noisy)
    new = got[noisy][:, 0]
    assert not new["observation"][:, 1].any() and torch.equal(new["frames"], new["observation"].repeat(1, 2))
    assert new[IDS].min() > earlier[IDS].max() and len(got[IDS].unique()) == 6
    assert_identical(got[~noisy], want[~noisy])


@pytest.mark.parametrize("keywords", [{"seed": 0}, [{"seed": 7}, {"seed": 3}]], ids=["shared seed", "own seeds"])
def test_without_the_option_episodes_are_new_clean_and_repeatable(pooled, keywords):
    def build():
        make = lambda seed: short_env("cpu", seed=seed, transforms=[frames()])  # noqa: E731
        return pooled(make, None, workers=2, create_env_kwargs=keywords)

    def resume():
        (collector := build()).load_state_dict(first.state_dict())
        return take(collector)

    seen = take(first := build())
    start = (got := resume())[:, 0]
    assert not torch.isin(start["observation"], seen["observation"]).all(-1).any()
    assert not torch.equal(*start["observation"])
    assert torch.equal(start["frames"], start["observation"].repeat(1, 2))
    assert_identical(resume(), got)


def test_a_damaged_or_mismatched_state_is_an_error_that_changes_nothing(pooled):
    def start(make=lambda: pendulum("cpu", normalize_obs=True), workers=2):
        policy = STATES["numpy generator"]().on("cpu")
        take(collector := pooled(make, policy, workers, frames_per_batch=6, resumable=True))
        return collector

    collector, other = start(), start()
    take(other)
    damaged = copy.deepcopy(other.state_dict())
    damaged["episodes"]["envs"]["workers"][1]["generators"][0]["learner"] += 1

    class Other(gymnasium.envs.classic_control.PendulumEnv):
        pass

    mixed = [lambda: pendulum("cpu", normalize_obs=True), lambda: dk.make_env(Other, device="cpu", normalize_obs=True)]
    bad = {
        "damaged": damaged,
        "Worker 1 cannot resume.*Other": start(mixed).state_dict(),
        "workers=0": start(lambda: pendulum("cpu", normalize_obs=True), 0).state_dict(),
        "workers=3": start(workers=3).state_dict(),
    }
    for message, state in bad.items():
        with pytest.raises(dk.DeviceKitError, match=f"{message}.*delete the state's 'episodes'"):
            collector.load_state_dict(state)
    assert_identical(take(collector), take(start()))
    del state["episodes"]
    with pytest.warns(UserWarning, match="new episode"):
        (fresh := pooled(mixed[0], collector.policy, 2, resumable=True)).load_state_dict(state)
    assert fresh.next().shape == (2, 10)
