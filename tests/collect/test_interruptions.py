"""A batch never holds a false transition."""

import pytest
import torch
from torchrl import envs
from torchrl.data import LazyTensorStorage, ReplayBuffer

import torchrl_devicekit as dk
from tests.collect import parts
from tests.collect.stateful import (
    false_rows,
    linear,
    pendulum,
)


@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
@pytest.mark.parametrize("place", ["policy", "host side", "device side"])
def test_after_an_error_the_weights_are_home_and_the_data_is_true(mps, place, error):
    calls = []

    def interrupt(*arguments):
        calls.append(1)
        if len(calls) == 35:
            raise error
        return None if place == "policy" else arguments[0]

    env, policy = pendulum(transforms=[interrupt] if place == "host side" else []), linear("mps")
    if place == "policy":
        policy.module.register_forward_pre_hook(interrupt)
    collector = dk.make_collector(
        env.append_transform(interrupt) if place == "device side" else env, policy, frames_per_batch=20
    )
    first = collector.next()
    with pytest.raises(error):
        collector.next()
    assert {parameter.device for parameter in policy.parameters()} == {env.device} == {mps.device}
    batch = collector.next()
    assert false_rows(batch) == []
    assert batch[parts.IDS].min() > first[parts.IDS].max()


@pytest.mark.parametrize("place", ["postproc", "post_collect_hook", "replay_buffer"])
def test_a_batch_that_is_lost_after_its_steps_leaves_no_hole_in_a_trajectory(place):
    batches = []

    def keep(batch):
        batches.append(batch)
        if len(batches) == 2:
            raise KeyboardInterrupt
        return batch

    buffer = ReplayBuffer(storage=LazyTensorStorage(100))
    buffer.extend = keep
    options = {place: buffer if place == "replay_buffer" else keep}
    collector = dk.make_collector(pendulum("cpu"), None, frames_per_batch=10, **options)
    collector.next()
    with pytest.raises(KeyboardInterrupt):
        collector.next()
    collector.next(), collector.next()
    assert [batch[parts.IDS].unique().tolist() for batch in batches] == [[0], [0], [1], [1]]


@pytest.mark.parametrize("mover", [lambda env: env, lambda env: env.base_env, lambda env: env.cast.parent])
def test_no_false_transition_after_another_has_stepped_the_env(mover):
    env, policy = pendulum("cpu"), linear()
    batches = iter(dk.make_collector(env, policy, frames_per_batch=10))
    first = next(batches)
    mover(env).rollout(5, policy)
    batch = next(batches)
    assert false_rows(batch) == []
    assert batch[parts.IDS].min() > first[parts.IDS].max()


@pytest.mark.parametrize("stacks", [False, True])
def test_a_stateless_env_goes_on_after_an_evaluation_unless_a_transform_remembers(stacks):
    chain = [envs.UnsqueezeTransform(-1, in_keys=["th"], out_keys=["o"]), envs.CatFrames(2, -1, ["o"])] * stacks
    env = dk.make_env(envs.PendulumEnv(), device="cpu", seed=0, transforms=chain)
    first = next(batches := iter(dk.make_collector(env, None, frames_per_batch=5)))
    env.rollout(7)
    assert torch.equal(next(batches)["th"][0], first["next", "th"][-1]) != stacks
