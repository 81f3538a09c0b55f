"""A batch whose envs each have their own function or seed, and what its child processes inherit."""

import random
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from torchrl.envs import GymEnv, GymWrapper

import torchrl_devicekit as dk
from tests import zoo

make_env = partial(dk.make_env, device="cpu")


def tagged(tag):
    return zoo.Obs(lambda env, observation: observation * 0 + tag)


def wrapped(make):
    return GymWrapper(make())


def spread(**options):
    return pytest.importorskip("mpe2.simple_spread_v4").parallel_env(**options)


@pytest.mark.parametrize(("parallel", "wrap"), [(False, None), (1, None), (False, wrapped)])
def test_each_env_has_its_own_function(parallel, wrap):
    functions = [partial(tagged, tag) for tag in (0.5, 0.25, 0.75)]
    env = make_env([partial(wrap, make) for make in functions] if wrap else functions, parallel=parallel)
    assert env.rollout(2)["observation"][:, :, 0].tolist() == [[0.5] * 2, [0.25] * 2, [0.75] * 2]
    env.close()


def test_other_libraries_and_the_base_env_take_a_list_too():
    env = make_env((partial(spread, max_cycles=2), partial(spread, max_cycles=3)), num_envs=2)
    assert env.get_attr("max_cycles") == (2, 3)
    assert dk.GymnasiumEnv([partial(tagged, 1)]).reset()["observation"].tolist() == [[1, 1, 1]]


@pytest.mark.parametrize(
    ("source", "options"),
    [
        ("Pendulum-v1", {"num_envs": 3}),
        ("Pendulum-v1", {"num_envs": 3, "parallel": 2}),
        (partial(GymEnv, "Pendulum-v1"), {"num_envs": 3}),
        (spread, {"num_envs": 3}),
        (partial(gymnasium.make_vec, "Pendulum-v1", 3, "sync"), None),
    ],
)
def test_each_env_has_its_own_seed(source, options):
    env = make_env(source, seed=[7, 3, 9], **options or {})
    key = next(key for key in env.observation_keys if "observation" in key)
    alone = [make_env(source if options else "Pendulum-v1", seed=seed).reset()[key] for seed in (7, 3, 9)]
    assert torch.equal(env.reset()[key], torch.stack(alone)) and env.last_seed == [7, 3, 9]
    env.set_seed(np.array([9, 9, 7]))
    assert torch.equal(env.reset()[key], torch.stack([alone[2], alone[2], alone[0]]))
    env.close()


def vector():
    return gymnasium.make_vec("Pendulum-v1", 2, "sync", {"autoreset_mode": "Disabled"})


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ([], {}, "expected a function for each env"),
        (["CartPole-v1"], {}, "expected a function for each env"),
        ([zoo.ZooEnv] * 2, {"num_envs": 3}, "there are 2 env functions"),
        ([zoo.ZooEnv, zoo.ZOO["discrete"]], {}, "Env 1 has the spaces"),
        ([vector, vector], {}, "a batch already"),
        (zoo.ZooEnv, {"num_envs": 3, "seed": [1, 2]}, "one for each of 3 envs"),
        (zoo.ZooEnv, {"seed": [1, 2]}, "one for each of 1 envs"),
        (zoo.ZooEnv, {"num_envs": 2, "seed": [1, None]}, r"seed\[1\] is None"),
        (lambda: GymWrapper(vector()), {"seed": [1, 2]}, "takes one seed for its batch"),
    ],
)
def test_lists_that_do_not_fit_are_refused(source, options, message):
    with pytest.raises(dk.DeviceKitError, match=message):
        make_env(source, **options)


class Careless(zoo.ZooEnv):
    """Draws from all three global generators."""

    def __init__(self):
        super().__init__()
        self.built_with = np.random.rand()

    def observe(self):
        return np.float32([random.random(), np.random.rand(), torch.rand(())])


@pytest.mark.parametrize("wrap", [lambda env: env, GymWrapper], ids=["gymnasium", "torchrl"])
def test_children_know_a_late_id_and_seed_their_global_generators_each_differently(monkeypatch, wrap):
    monkeypatch.setitem(gymnasium.registry, "Late-v0", gymnasium.envs.registration.EnvSpec("Late-v0", Careless))
    make = lambda: wrap(gymnasium.make("Late-v0", disable_env_checker=True))  # noqa: E731
    env = make_env(make, num_envs=2, parallel=True, seed=[4, 4])
    first = env.reset()["observation"]
    assert (first[0] != first[1]).all() and (env.reset()["observation"] != first).all()
    env.set_seed([4, 4])
    assert torch.equal(env.reset()["observation"], first)
    assert gymnasium.registry["Late-v0"].entry_point is Careless
    env.close()


def test_children_are_seeded_before_they_build_their_envs():
    envs = [make_env(Careless, num_envs=2, parallel=True, seed=0) for _ in range(2)]
    first, second = (env.get_attr("built_with") for env in envs)
    assert first == second and first[0] != first[1]
    for env in envs:
        env.close()
