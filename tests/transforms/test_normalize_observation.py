"""Running normalisation, against NumPy."""

import numpy as np
import pytest
import torch
import torchrl.envs as stock
from gymnasium import spaces
from tensordict import TensorDict
from torchrl.envs import Compose, GymEnv, TransformedEnv, check_env_specs

import torchrl_devicekit as dk
from tests import zoo
from tests.runs import assert_same, collect, general, roll
from torchrl_devicekit.transforms.moments import Moments

PATHS = pytest.mark.parametrize("path", [lambda env: env, general], ids=["lean", "general"])
KINDS = {
    "mean_100": (np.float64, lambda noise: 100 + noise),
    "timestamps": (np.float64, lambda noise: 1.7e9 + 0.001 * noise),
    "huge": (np.float64, lambda noise: 1e39 * (3 + noise)),
    "tiny": (np.float64, lambda noise: 1e-30 * noise),
    "integers": (np.int64, lambda noise: 10**12 + np.rint(9 * noise)),
    "bytes": (np.uint8, lambda noise: np.rint(128 + 20 * noise)),
    "half": (np.float16, lambda noise: 1000 + 100 * noise),
    "constant": (np.float32, lambda noise: noise * [1, 0, 1] + 5),
}


class Noisy(zoo.ZooEnv):
    """Appends each observation to ``log``."""

    def __init__(self, kind, log):
        self.dtype, self.change = KINDS[kind]
        super().__init__(zoo.box(self.dtype, 0, 1))
        self.log = log

    def observe(self):
        self.log.append(self.change(self.np_random.normal(size=3)).astype(self.dtype))
        return self.log[-1]


def standard(value, seen):
    seen = np.array(seen, np.float64)
    value, seen = value - seen[0], seen - seen[0]
    return (value - np.nanmean(seen, 0)) / np.where(np.nanstd(seen, 0) > 0, np.nanstd(seen, 0), 1)


@pytest.mark.pairwise
@PATHS
@pytest.mark.parametrize("num_envs", [None, 3])
@pytest.mark.parametrize("kind", KINDS)
def test_each_observation_is_counted_once_in_one_set_of_statistics(kind, num_envs, path):
    log = []
    env = path(dk.make_env(lambda: Noisy(kind, log), device="cpu", seed=0, num_envs=num_envs, normalize_obs=True))
    last = roll(env)["next", "observation"][..., -1, :].reshape(-1, 3)
    np.testing.assert_allclose(last, [standard(value, log) for value in log[-len(last) :]], atol=1e-5)
    check_env_specs(env)


@PATHS
def test_eval_freezes_and_train_resumes(accelerator, path):
    log = []
    env = path(dk.make_env(Noisy("timestamps", log), device=accelerator, seed=0, normalize_obs=True))
    roll(env)
    seen = list(log)
    env.eval()
    env.append_transform(stock.InitTracker()).to("cpu").to(accelerator)
    roll(env)
    np.testing.assert_allclose(env.reset()["observation"].cpu(), standard(log[-1], seen), atol=1e-5)
    env.train()
    np.testing.assert_allclose(env.reset()["observation"].cpu(), standard(log[-1], [*seen, log[-1]]), atol=1e-5)


def test_it_learns_by_hand_in_a_stock_env_and_under_the_collector(accelerator):
    log, parts = [], [dk.NormalizeObservation(), dk.DoubleToFloat(), dk.DeviceCast(accelerator)]
    env = TransformedEnv(dk.GymnasiumEnv(Noisy("mean_100", log), seed=0), Compose(*parts))
    collect(env)
    env.eval()
    seen = list(log)
    np.testing.assert_allclose(env.reset()["observation"].cpu(), standard(log[-1], seen), atol=1e-5)


def test_a_frozen_env_stays_frozen_inside_another(accelerator):
    env = dk.make_env("Pendulum-v1", device="cpu", normalize_obs=True)
    roll(env)
    before = env.eval().state_dict()
    roll(dk.make_env(env, device=accelerator))
    assert_same(TensorDict(env.state_dict()), TensorDict(before))


def test_a_training_env_goes_on_learning_inside_another():
    inner = TransformedEnv(GymEnv("Pendulum-v1"), dk.NormalizeObservation())
    env = dk.make_env(inner, device="cpu")
    env.rollout(4)
    assert [value.tolist() for key, value in env.state_dict().items() if key.endswith("count")] == [[5] * 3]


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("at", [0, 3])
def test_a_value_that_is_not_finite_passes_through_and_is_not_counted(bad, at):
    rows, transform = np.random.default_rng(0).normal(50, 2, (9, 2)), dk.NormalizeObservation()
    rows[at, 0] = bad
    results = [transform(TensorDict(observation=torch.tensor(row)))["observation"] for row in rows]
    assert not results[at][0].isfinite()
    counted = np.where(np.isfinite(rows), rows, np.nan)
    np.testing.assert_allclose(results[-1], (rows[-1] - np.nanmean(counted, 0)) / np.nanstd(counted, 0), atol=1e-5)


def test_it_leaves_categories_images_info_and_counters_alone():
    def make():
        image = zoo.box(np.uint8, 0, 255, (4, 4, 3))
        env = zoo.ZooEnv(spaces.Dict(x=zoo.box(), n=spaces.Discrete(3), image=image, bits=spaces.MultiBinary(2)))
        env.info = lambda obs, done: {"cost": env.t / 2}
        return env

    options = {"device": "cpu", "seed": 0, "max_steps": 5, "info_keys": ["cost"]}
    found, raw = (
        roll(dk.make_env(make, normalize_obs=flag, transforms=[stock.RewardSum()], **options))["next"]
        for flag in (True, False)
    )
    assert not torch.equal(found["x"], raw["x"])
    assert_same(found.exclude("x"), raw.exclude("x"))


def test_a_mistyped_key_is_refused():
    with pytest.raises(dk.DeviceKitError, match="'typo' in in_keys"):
        dk.make_env("Pendulum-v1", device="cpu", transforms=[dk.NormalizeObservation(["typo"])]).reset()


@pytest.mark.parametrize("shared", [0, 7])
def test_merged_branches_have_the_statistics_of_all_their_data(shared):
    rows = 1.7e9 + np.random.default_rng(0).normal(0, 0.001, (shared + 30, 2))
    common = Moments((2,))
    common.add(rows[:shared], "x")
    branches = [Moments.from_fields(common.fields()) for _ in range(3)]
    for branch, part in zip(branches, np.split(rows[shared:], [0, 10]), strict=True):
        branch.add(part, "x")
    np.testing.assert_allclose(common.merged(branches).standardize(rows, "x"), standard(rows, rows), atol=1e-5)
