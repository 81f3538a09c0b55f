"""The statistics of Gymnasium's wrappers are in an env's state, or a warning says that they are not."""

import io
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import wrappers
from torchrl.envs import GymWrapper, ParallelEnv

import torchrl_devicekit as dk
from tests.runs import roll

make_env = partial(dk.make_env, device="cpu")


def normalised(name="Pendulum-v1"):
    return wrappers.NormalizeReward(wrappers.NormalizeObservation(gymnasium.make(name)))


def saved(env):
    torch.save(env.state_dict(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def moments(env):
    return [vars(each) for name in ("obs_rms", "return_rms") for each in env.get_attr(name)]


@pytest.mark.filterwarnings("error:The statistics")
@pytest.mark.parametrize(
    ("source", "options"),
    [
        (normalised, {}),
        (normalised, {"num_envs": 2, "parallel": 1}),
        (lambda: GymWrapper(normalised()), {}),
        (lambda: GymWrapper(normalised()), {"num_envs": 2}),
        (lambda: make_env(normalised), {"num_envs": 2}),
        (lambda: gymnasium.vector.SyncVectorEnv([normalised] * 2), {}),
    ],
)
def test_a_fresh_env_takes_the_statistics_whatever_its_size(source, options):
    trained, fresh, single = make_env(source, seed=0, **options), make_env(source, **options), make_env(normalised)
    roll(trained)
    for env in (fresh, single):
        env.load_state_dict(saved(trained))
    assert moments(trained)[0]["count"] > 18
    np.testing.assert_equal(moments(fresh), moments(trained))
    np.testing.assert_equal(moments(single)[0], moments(trained)[0])
    trained.close(), fresh.close()


def test_a_vector_wrapper_s_statistics_are_saved():
    trained, fresh = (wrappers.vector.NormalizeReward(gymnasium.make_vec("Pendulum-v1", 2, "sync")) for _ in range(2))
    roll(env := make_env(trained))
    make_env(fresh).load_state_dict(saved(env))
    assert vars(fresh.return_rms) == vars(trained.return_rms) and fresh.return_rms.count > 18


def test_an_env_without_the_wrappers_saves_and_takes_nothing():
    plain = make_env("Pendulum-v1")
    plain.load_state_dict(saved(make_env(normalised)))
    assert list(plain.state_dict()) == ["format_version"]


def test_statistics_of_another_shape_are_refused():
    with pytest.raises(dk.DeviceKitError, match=r"shape \(4,\), expected \(3,\)"):
        make_env(normalised).load_state_dict(saved(make_env(partial(normalised, "CartPole-v1"))))


def test_statistics_that_are_out_of_reach_get_a_warning():
    closed = make_env(normalised, num_envs=1, parallel=True)
    closed.close()
    asynchronous = make_env(gymnasium.vector.AsyncVectorEnv([normalised], context="fork"))
    collector = dk.make_collector(partial(make_env, normalised), None, frames_per_batch=2, workers=1)
    for holder in (closed, asynchronous, collector):
        with pytest.warns(UserWarning, match="NormalizeObservation or NormalizeReward, are not saved"):
            holder.state_dict()
    asynchronous.close(), collector.shutdown()


@pytest.mark.filterwarnings("error:The statistics")
def test_a_parallel_env_that_the_user_built_gets_a_warning(monkeypatch):
    monkeypatch.setattr(ParallelEnv, "state_dict", lambda env: {})  # So that no process starts.
    make_env(ParallelEnv(2, lambda: GymWrapper(gymnasium.make("Pendulum-v1")))).state_dict()
    with pytest.warns(UserWarning, match="are not saved"):
        make_env(ParallelEnv(2, lambda: GymWrapper(normalised()))).state_dict()
