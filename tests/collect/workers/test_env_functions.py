"""A function, keywords and a seed for each worker, and ids that were registered at run time."""

import random

import gymnasium
import numpy as np
import pytest
import torch
from torchrl import envs

import torchrl_devicekit as dk
from tests.collect.stateful import pendulum


def seeded(seed, **options):
    return dk.make_env("Pendulum-v1", device="cpu", seed=seed, **options)


def first_observations(seeds):
    env = gymnasium.make("Pendulum-v1")
    return torch.from_numpy(np.stack([env.reset(seed=seed)[0] for seed in seeds]))


def with_gravity(g):
    return seeded(4, g=g)


#: The env argument, create_env_kwargs, and the seed that each env must start from.
SEEDS = {
    "one function": (lambda: seeded(4), None, [4, 5]),
    "one function and one dict": (seeded, {"seed": 4, "num_envs": 2}, [4, 5, 6, 7]),
    "one function, listed twice": ([lambda: seeded(4)] * 2, [{}, {}], [4, 5]),
    "keywords that give no seed": (with_gravity, [{"g": 1.0}, {"g": 2.0}], [4, 5]),
    "keywords that give seeds": (seeded, [{"seed": 7}, {"seed": 3}], [7, 3]),
    "keywords that give one seed": (seeded, [{"seed": 7}, {"seed": 7}], [7, 7]),
    "keywords that give seeds by another name": (lambda rank: seeded(9 * rank), [{"rank": 1}, {"rank": 2}], [9, 18]),
    "one list of seeds": (lambda: seeded([7, 3], num_envs=2), None, [7, 3, 12, 8]),
    "a list of seeds for each": (seeded, [{"seed": s, "num_envs": 2} for s in ([7, 3], [1, 9])], [7, 3, 1, 9]),
    "a function for each": ([lambda: seeded(7, num_envs=2), lambda: seeded(3, num_envs=2)], None, [7, 8, 3, 4]),
}


@pytest.mark.parametrize("name", SEEDS)
def test_own_seeds_are_kept_and_a_shared_one_counts_up(pooled, name):
    make, keywords, seeds = SEEDS[name]
    batch = pooled(make, None, workers=2, create_env_kwargs=keywords).next()
    torch.testing.assert_close(batch["observation"][..., 0, :].reshape(-1, 3), first_observations(seeds))


def test_set_seed_overrides_own_seeds(pooled):
    collector = pooled([lambda: seeded(7), lambda: seeded(None)], None, workers=2)
    collector.set_seed(20)
    torch.testing.assert_close(collector.next()["observation"][:, 0], first_observations([20, 21]))


def test_each_worker_keeps_what_its_function_has_set_up_and_follows_the_learner_s_changes(pooled):
    def make(g, steps):
        shift = envs.ObservationNorm(torch.full((3,), g), torch.ones(3), ["observation"], ["shifted"])
        return pendulum("cpu", g=g, max_steps=steps, transforms=[shift])

    collector = pooled([lambda: make(1.0, 3), lambda: make(2.0, 4)], None, workers=2)
    collector.load_state_dict(collector.state_dict())
    batch = collector.next()
    assert collector.env.get_attr("g") == (1.0, 2.0)
    assert batch["next", "step_count"].amax(1).flatten().tolist() == [3, 4]
    assert (batch["shifted"] - batch["observation"]).mean((1, 2)).tolist() == pytest.approx([1, 2])
    collector.env.transform[1].max_steps = 1
    assert collector.next()["next", "done"].all()


@pytest.mark.parametrize(
    "make, options, message",
    [
        ([pendulum] * 3, {}, "3 env functions and workers=2"),
        ([pendulum] * 2, {"workers": 0}, "2 env functions and workers=0"),
        ([], {}, "0 env functions"),
        (pendulum, {"create_env_kwargs": [{}]}, "1 dicts in create_env_kwargs and workers=2"),
        (pendulum, {"create_env_kwargs": [{}, 3]}, "holds 3, expected a dict"),
        ([pendulum, "Pendulum-v1"], {}, "expected a TorchRL env or a function"),
        ([pendulum, lambda: gymnasium.make("Pendulum-v1")], {}, "expected what make_env returns"),
        ([pendulum, lambda: pendulum(num_envs=2)], {}, r"batch size, the env of worker 1 has \[2\], expected \[\]"),
        ([pendulum, lambda: pendulum(max_steps=2)], {}, "transforms, the env of worker 1 has .*StepCounter"),
        ([pendulum, lambda: dk.make_env("MountainCarContinuous-v0")], {}, r"'observation'.* \[2\], expected .* \[3\]"),
    ],
)
def test_lists_that_do_not_fit_are_errors(pooled, make, options, message):
    with pytest.raises(dk.DeviceKitError, match=message):
        pooled(make, None, **{"workers": 2, "frames_per_batch": 4, **options})


def test_workers_know_run_time_ids_and_seed_each_global_generator_differently(in_processes, monkeypatch):
    class Careless(gymnasium.Env):
        observation_space, action_space = gymnasium.spaces.Box(0, 1, (4,), np.float64), gymnasium.spaces.Discrete(2)

        def __init__(self):
            self.level = np.random.rand()

        def reset(self, *, seed=None, options=None):
            return np.array([self.level, random.random(), np.random.rand(), torch.rand(()).item()]), {}

        def step(self, action):
            return self.reset()[0], 0.0, False, False, {}

    monkeypatch.setitem(gymnasium.registry, "Late-v0", gymnasium.envs.registration.EnvSpec("Late-v0", Careless))

    def collect(make):
        return in_processes(make, None, workers=2).next()["observation"][:, 0]

    shared = collect(lambda: dk.make_env("Late-v0", device="cpu", seed=3))
    own = collect([lambda: dk.make_env(gymnasium.make("Late-v0"), device="cpu", seed=3) for _ in range(2)])
    assert torch.equal(shared, own)
    assert (shared[0] != shared[1]).all()
