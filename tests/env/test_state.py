"""An env's saved state."""

from pathlib import Path

import numpy as np
import pytest
import torch
import torchrl.envs as stock
from gymnasium import spaces
from tensordict import TensorDict

import torchrl_devicekit as dk
from tests import zoo
from tests.runs import assert_same, counting_policy, roll


def make(device, name="nested_dict_obs", **options):
    return dk.make_env(zoo.ZOO[name], device=device, seed=0, normalize_obs=True, **options)


def replay(env):
    env.set_seed(9)
    return roll(env, counting_policy(env))


def test_state_loads_into_a_fresh_env_on_another_device(accelerator, tmp_path):
    for source, target in ((accelerator, "cpu"), ("cpu", accelerator)):
        saved, fresh = make(source), make(target)
        roll(saved)
        torch.save(saved.state_dict(), tmp_path / "env.pt")
        fresh.load_state_dict(torch.load(tmp_path / "env.pt", weights_only=True))
        assert_same(replay(fresh), replay(saved))


def test_statistics_of_a_batch_load_into_an_evaluation_env_with_other_options():
    training, evaluation = make("cpu", num_envs=3, max_steps=5, transforms=[stock.RewardSum()]), make("cpu")
    roll(training)
    evaluation.load_state_dict(training.state_dict())
    training.set_seed(0)
    assert torch.equal(evaluation.eval().reset()["goal"], training.eval().reset()["goal"][0])


def test_state_shares_no_memory_with_its_source_or_its_destination():
    source, destination = make("cpu"), make("cpu")
    roll(source)
    state = source.state_dict()
    kept = TensorDict(state).clone()
    destination.load_state_dict(state)
    roll(source)
    roll(destination)
    assert_same(TensorDict(state), kept)


def test_observation_norm_s_state_loads_before_init_stats(accelerator):
    def build():
        norm = stock.ObservationNorm(in_keys=["observation"])
        return dk.make_env(zoo.ZOO["f64_obs"], device=accelerator, transforms=[norm]), norm

    (saved, norm), (fresh, _) = build(), build()
    norm.init_stats(10)
    fresh.load_state_dict(saved.state_dict())
    assert_same(replay(fresh), replay(saved))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda state: {**state, "format_version": torch.tensor(99)}, "format version 99"),
        (lambda state: make("cpu", "timestamp_obs").state_dict(), r"shape \(1,\), expected \(3,\)"),
        (lambda state: dk.make_env("Pendulum-v1", device="cpu").state_dict(), "lacks"),
        (lambda state: {**state, "weight": torch.ones(1)}, "weight.*in excess"),
        (lambda state: [state], "Got a list"),
    ],
)
def test_a_state_that_does_not_fit_is_refused_and_changes_nothing(spoil, message):
    env = make("cpu", "f64_obs")
    foreign = spoil(env.state_dict())
    roll(env)
    before = env.state_dict()
    with pytest.raises(dk.DeviceKitError, match=message):
        env.load_state_dict(foreign)
    assert_same(TensorDict(env.state_dict()), TensorDict(before))


def test_torchrl_s_own_checkpoint_carries_the_state(accelerator, tmp_path):
    stock_checkpoint = pytest.importorskip("torchrl.checkpoint", reason="TorchRL 0.13 has none").Checkpoint
    saved, fresh = make(accelerator), make("cpu")
    roll(saved)
    stock_checkpoint(env=saved).save(tmp_path / "run")
    stock_checkpoint(env=fresh).load(tmp_path / "run")
    assert_same(replay(fresh), replay(saved))


def ramp(device):
    """Observations that depend on the step's number alone, and so on no release's random numbers."""
    space = spaces.Dict(clock=zoo.box(np.float64, shape=(1,)), arm=spaces.Dict(angle=zoo.box(shape=(2,))))
    env = zoo.Obs(lambda env, _: {"clock": [1.7e9 + env.t / 1024], "arm": {"angle": [env.t**2, 5]}}, space)
    return dk.make_env(env, device=device, seed=0, normalize_obs=True)


def test_a_saved_state_of_format_1_still_loads(accelerator):
    # The file holds the state_dict() of ramp("cpu") after rollout(3). It is never to be saved anew.
    state = torch.load(Path(__file__).parents[1] / "data" / "env_state_v1.pt", weights_only=True)
    assert state["format_version"] == 1
    steps = np.arange(4.0)
    for device in ("cpu", accelerator):
        env = ramp(device)
        env.load_state_dict(state)
        found = env.eval().rollout(3)["next"].cpu()
        for column, seen in ((found["clock"][:, 0], steps), (found["arm", "angle"][:, 0], steps**2)):
            np.testing.assert_allclose(column, (seen[1:] - seen.mean()) / seen.std(), rtol=1e-6)
        assert found["arm", "angle"][:, 1].tolist() == [0, 0, 0]
