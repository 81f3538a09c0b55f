"""A stock call ports unchanged."""

import warnings

import pytest
import torch
from torchrl import envs
from torchrl.collectors import Collector

import torchrl_devicekit as dk
from tests.collect import parts
from tests.collect.stateful import linear, pendulum

HARMLESS = [
    {"compile_policy": False},
    {"cudagraph_policy": False},
    {"track_policy_version": True},
    {"no_cuda_sync": True},
    {"use_buffers": False},
    {"extend_buffer": False},
    {"return_same_td": True},
    {"worker_idx": 0},
]
STOCK = [
    lambda: envs.SignTransform(["reward"]),
    lambda: envs.VecNormV2(["observation"]),
    lambda: envs.VecNorm(["observation"]),
    lambda: envs.RenameTransform(["observation"], ["copy"], create_copy=True),
]


def waits_for_a_batch(mps, env, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Only the stock")
        batches = iter(dk.make_collector(env, linear("mps"), frames_per_batch=100, **options))
    next(batches), mps.reset_counts(), next(batches)
    return mps.counts.waits


@pytest.mark.parametrize("options", HARMLESS, ids=lambda options: next(iter(options)))
def test_these_options_still_cross_once_a_batch(mps, options):
    assert waits_for_a_batch(mps, pendulum(), **options) == 1


@pytest.mark.filterwarnings("ignore:This class is to be deprecated")
@pytest.mark.parametrize("side", ["host", "device"])
@pytest.mark.parametrize("make", STOCK)
def test_so_do_these_transforms(mps, make, side):
    assert (
        waits_for_a_batch(mps, pendulum(transforms=make()) if side == "host" else pendulum().append_transform(make()))
        == 1
    )


@pytest.mark.parametrize("wrap", [lambda make: make, lambda make: [make], lambda make: make()])
def test_the_env_may_be_passed_by_the_stock_name(wrap):
    collector = dk.make_collector(create_env_fn=wrap(lambda: pendulum("cpu")), policy=linear(), frames_per_batch=10)
    assert collector.next().shape == (10,)


def test_one_env_is_needed():
    with pytest.raises(dk.DeviceKitError, match="pass env, or create_env_fn"):
        dk.make_collector(policy=linear(), frames_per_batch=10)


def test_the_stock_collector_never_comes_without_a_warning():
    with pytest.warns(UserWarning, match="Only the stock Collector has compile_policy"):
        collector = dk.make_collector(pendulum("cpu"), linear(), frames_per_batch=10, compile_policy={"warmup": 99})
    assert type(collector) is Collector


def test_return_same_td_refills_one_tensordict():
    batches = iter(dk.make_collector(pendulum("cpu"), linear(), frames_per_batch=5, return_same_td=True))
    first = next(batches)
    last = first["next", "observation"][-1].clone()
    assert next(batches) is first and torch.equal(first["observation"][0], last)


def test_compact_obs_keeps_the_recurrent_state():
    def batch(kind, **options):
        torch.manual_seed(0)
        return kind(env := parts.short_env("cpu"), parts.gru(env), frames_per_batch=12, **options).next()

    found, key = batch(dk.make_collector, compact_obs=True), ("next", "recurrent_state")
    assert set(found.keys(True, True)) == set(batch(Collector, compact_obs=True).keys(True, True))
    torch.testing.assert_close(found[key], batch(Collector)[key])


def test_the_env_of_max_frames_per_traj_has_the_statistics_and_freezes_them():
    collector = dk.make_collector(
        pendulum("cpu", normalize_obs=True), None, frames_per_batch=20, max_frames_per_traj=10
    )
    collector.next()
    state = collector.env.state_dict()
    assert state["NormalizeObservation.0.observation.count"].min() >= 20
    collector.env.eval()
    collector.next()
    torch.testing.assert_close(collector.env.state_dict(), state)


def test_a_batch_that_cannot_fit_is_refused_at_once():
    with pytest.raises(dk.DeviceKitError, match=r"frames_per_batch is 1,000,000,000, which takes .* GB"):
        dk.make_collector(parts.short_env("cpu", "int8_action_3200"), None, frames_per_batch=10**9)


@pytest.mark.parametrize(
    "name", ["total_frames", "policy", "postproc", "replay_buffer", "reset_at_each_iter", "exploration_type"]
)
def test_a_bad_option_is_refused_at_once(name):
    with pytest.raises(dk.DeviceKitError, match=f"{name} is 'no', expected"):
        dk.make_collector(pendulum("cpu"), frames_per_batch=10, **{name: "no"})


def test_a_collector_without_a_policy_loads_its_state():
    first, second = (dk.make_collector(pendulum("cpu", normalize_obs=True), None, frames_per_batch=8) for _ in range(2))
    first.next()
    second.load_state_dict(first.state_dict())
    torch.testing.assert_close(second.env.state_dict(), first.env.state_dict())
