"""An env's saved state."""

from pathlib import Path

import numpy as np
import pytest
import torch
import torchrl.envs as stock
from gymnasium import spaces
from tensordict import TensorDict
from torchrl.checkpoint import Checkpoint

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
    saved, fresh = make(accelerator), make("cpu")
    roll(saved)
    Checkpoint(env=saved).save(tmp_path / "run")
    Checkpoint(env=fresh).load(tmp_path / "run")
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


def stack_frames(count=2):
    return stock.CatFrames(count, -1, in_keys=["observation"])


def pendulum(num_envs, *transforms):
    return dk.make_env("Pendulum-v1", num_envs=num_envs, transforms=transforms, seed=0)


@pytest.mark.parametrize(("saved_envs", "loading_envs"), [(3, None), (None, 3), (3, 2), (1, None)])
def test_a_state_with_frames_loads_into_an_env_with_another_num_envs(mps, saved_envs, loading_envs):
    def build(num_envs):
        env = pendulum(num_envs, stock.TimeMaxPool(T=2), dk.NormalizeObservation())
        return env.append_transform(stack_frames())

    training, evaluation, expected = build(saved_envs), build(loading_envs), build(loading_envs)
    training.rollout(5)
    expected.transform[1].load_state_dict(training.transform[1].state_dict())
    for _ in ("before its first reset", "after it"):
        evaluation.load_state_dict(training.state_dict())
        assert_same(replay(evaluation.eval()), replay(expected.eval()))


def test_an_env_in_an_episode_keeps_its_own_frames():
    env, other = pendulum(None, stack_frames()), pendulum(None, stack_frames())
    other.rollout(5)
    data = env.reset()
    env.load_state_dict(other.state_dict())
    assert torch.equal(env.rand_step(data)["next", "observation"][:3], data["observation"][3:])


def test_frames_of_another_length_are_refused():
    saved = pendulum(3, stack_frames(4))
    saved.reset()
    with pytest.raises(dk.DeviceKitError, match=r"CatFrames has shape \(3, 12\).*expected \(6,\)"):
        pendulum(None, stack_frames(2)).load_state_dict(saved.state_dict())


@pytest.mark.filterwarnings("ignore:.*VecNorm")
def test_vecnorm_s_statistics_for_each_env_are_pooled():
    def build(num_envs):
        return pendulum(num_envs, stock.VecNormV2(["observation"], ["scaled"], decay=1.0))

    training, evaluation = build(3), build(None)
    data = training.rollout(20)
    seen = torch.cat([data["observation"][:, :1], data["next", "observation"]], 1).flatten(0, 1).cpu()
    evaluation.load_state_dict(training.state_dict())
    evaluation.transform[0].freeze()
    found = evaluation.reset().cpu()
    expected = (found["observation"] - seen.mean(0)) / seen.std(0, correction=0)
    torch.testing.assert_close(found["scaled"], expected, rtol=1e-3, atol=1e-3)


@pytest.mark.filterwarnings("ignore:.*VecNorm")
@pytest.mark.parametrize("kind", [stock.VecNorm, stock.VecNormV2])
@pytest.mark.parametrize("side", ["host", "device"])
def test_reward_statistics_load_into_an_env_that_has_only_been_reset_and_back(mps, kind, side):
    def build():
        transform = kind(["observation", "reward"])
        env = pendulum(None, transform) if side == "host" else pendulum(None).append_transform(transform)
        env.reset()
        return env

    trained, fresh, untrained = build(), build(), build()
    trained.rollout(20)
    for source in (trained, untrained):
        fresh.load_state_dict(source.state_dict())
        assert_same(replay(fresh), replay(source))


class Tally(stock.Transform):
    def __init__(self, *batch_size):
        super().__init__()
        self.register_buffer("each", torch.zeros(*batch_size, 1))
        self.register_buffer("shared", torch.zeros(3))  # As many as the envs that save it.


@pytest.mark.parametrize("num_envs", [None, 2])
def test_a_user_s_buffer_with_a_row_for_each_env_is_left_out_with_a_warning(num_envs):
    saved, loading = Tally(3), Tally(*[num_envs] * bool(num_envs))
    saved.each += 1
    saved.shared += 1
    with pytest.warns(UserWarning, match="Tally.each has a row for each env"):
        pendulum(num_envs, loading).load_state_dict(pendulum(3, saved).state_dict())
    assert not loading.each.any() and loading.shared.all()


@pytest.mark.parametrize(("saved_envs", "loading_envs"), [(2, None), (None, 2), (2, 3)])
def test_the_transforms_of_an_env_function_load_with_another_num_envs(saved_envs, loading_envs):
    def build(num_envs, loc):
        def make_one():
            chain = stock.Compose(stock.ObservationNorm(loc, 1.0, in_keys=["observation"]), stack_frames())
            return stock.TransformedEnv(dk.GymnasiumEnv("Pendulum-v1"), chain)

        return dk.make_env(make_one, num_envs=num_envs, device="cpu", seed=0)

    training, evaluation = build(saved_envs, 5.0), build(loading_envs, 0.0)
    training.rollout(3)
    evaluation.load_state_dict(training.state_dict())
    assert_same(replay(evaluation), replay(build(loading_envs, 5.0)))


@pytest.mark.filterwarnings("ignore:.*VecNorm")
def test_a_refused_state_leaves_transforms_that_had_no_statistics_without_any():
    def build():
        return pendulum(None, stock.VecNorm(["observation"]), stock.ObservationNorm(in_keys=["observation"]))

    saved, env = build(), build()
    saved.transform[1].init_stats(5)
    with pytest.raises(dk.DeviceKitError, match="in excess"):
        env.load_state_dict({**saved.state_dict(), "weight": torch.ones(1)})
    assert env.transform[0].get_extra_state() is None and not env.transform[1].initialized
    env.transform[1].init_stats(5)


def test_a_stock_wrapper_with_frames_loads_with_another_num_envs():
    def build(num_envs):
        return stock.TransformedEnv(pendulum(num_envs, dk.NormalizeObservation()), stack_frames())

    training, evaluation = build(3), build(None)
    training.rollout(5)
    evaluation.load_state_dict(training.state_dict())
    assert torch.equal(evaluation.base_env.transform[0].mean(), training.base_env.transform[0].mean())
    assert evaluation.rollout(2)["observation"].shape == (2, 6)
