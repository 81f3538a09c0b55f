"""make_collector against the stock Collector over the same env, policy and seeds.

These use `simulation`: on hardware the device and the host draw different random numbers.
"""

import contextlib

import pytest
import torch
from tensordict.nn import TensorDictModule
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, ReplayBuffer, Unbounded
from torchrl.envs import (
    ActionMask,
    CatFrames,
    ExplorationType,
    GymEnv,
    ObservationNorm,
    RewardScaling,
    RewardSum,
    StepCounter,
    TrajCounter,
    Transform,
    TransformedEnv,
)

import torchrl_devicekit as dk
from tests import zoo
from tests.collect import parts
from tests.collect.parts import assert_on, assert_same, short_env

SIDES = pytest.mark.parametrize("act_on", ["cpu", "device"])
BATCHES = pytest.mark.parametrize("num_envs", [None, 3])


class Tally(Transform):
    """A user's transform whose state is in a buffer and in a dict of counters."""

    def __init__(self, device):
        super().__init__()
        self.counts = {"calls": 0}
        self.register_buffer("total", torch.zeros((), device=device))

    def _call(self, tensordict):
        self.counts["calls"] += 1
        self.total = self.total + tensordict["observation"].float().sum()
        return tensordict.set("tally", (self.total + self.counts["calls"]).expand(*tensordict.shape, 1).clone())

    def _reset(self, tensordict, tensordict_reset):
        return self._call(tensordict_reset)

    def transform_observation_spec(self, spec):
        return spec.set("tally", Unbounded((*spec.shape, 1), device=spec.device))


def collect(kind, make_env, make_policy, between=None, **kwargs):
    torch.manual_seed(0)
    env = make_env()
    policy = make_policy(env)
    collector = kind(env, policy, **{"frames_per_batch": 24, "total_frames": 72, **kwargs})
    batches = []
    for batch in collector:
        batches.append(batch)
        if between is not None:
            between(collector, policy)
    if "act_on" in kwargs:
        assert collector.act_on == kwargs["act_on"].replace("auto", "cpu"), collector.act_on_reason
    return batches


def compare(make_env, make_policy, act_on, between=None, **kwargs):
    ours = collect(dk.make_collector, make_env, make_policy, between, act_on=act_on, **kwargs)
    theirs = collect(Collector, make_env, make_policy, between, **kwargs)
    assert ours
    for our_batch, their_batch in zip(ours, theirs, strict=True):
        assert_same(our_batch, their_batch)
    return ours


@pytest.mark.pairwise
@SIDES
@BATCHES
@pytest.mark.parametrize(
    "policy",
    [parts.deterministic, parts.stochastic, parts.gaussian_noise, parts.correlated_noise, parts.gru, parts.lstm],
)
def test_policies(simulation, act_on, num_envs, policy):
    for batch in compare(lambda: short_env(num_envs=num_envs, normalize_obs=True, max_steps=6), policy, act_on):
        assert_on(batch, simulation.device)
        assert batch.names[-1] == "time"


@BATCHES
@pytest.mark.parametrize("policy", [parts.stochastic, parts.gru, lambda env: None])
def test_on_the_cpu(num_envs, policy):
    compare(lambda: short_env("cpu", num_envs=num_envs), policy, "auto")


@pytest.mark.one_device
@pytest.mark.parametrize("name", sorted(zoo.ZOO.keys() - zoo.REFUSED.keys() - {"nan_obs", "text_obs"}))
def test_the_zoo(simulation, name):
    compare(
        lambda: short_env(name=name, info_keys=zoo.INFO_KEYS.get(name, ())), lambda env: None, "cpu", total_frames=24
    )


@SIDES
@BATCHES
def test_text_arrives(accelerator, act_on, num_envs):
    def run(kind, **kwargs):
        (batch,) = collect(kind, lambda: short_env(name="text_obs", num_envs=num_envs), lambda env: None, **kwargs)
        return batch["next", "mission"]

    assert run(dk.make_collector, act_on=act_on, total_frames=24) == run(Collector, total_frames=24)


@pytest.mark.pairwise
@pytest.mark.parametrize("simulation", ["mps"], indirect=True)
@SIDES
@BATCHES
@pytest.mark.parametrize(
    "options",
    [
        {"init_random_frames": 24},
        {"exploration_type": ExplorationType.DETERMINISTIC},
        {"max_frames_per_traj": 3},
        {"reset_at_each_iter": True},
        {"set_truncated": True},
        {"split_trajs": True},
        {"compact_obs": True},
        {"track_traj_ids": False},
        {"trajs_per_batch": 2},
        {"postproc": lambda batch: batch.set("double", 2 * batch["action"])},
        {"storing_device": "cpu"},
        {"device": "mps:0"},
        {"return_same_td": True, "total_frames": 24},
    ],
    ids=lambda options: next(iter(options)),
)
@pytest.mark.filterwarnings("ignore:Only the stock Collector", "ignore:split_trajs")
def test_options(simulation, act_on, num_envs, options):
    batches = compare(lambda: short_env(num_envs=num_envs), parts.stochastic, act_on, **options)
    assert batches[0]["action"].device.type == options.get("storing_device", "mps")


@pytest.mark.pairwise
@SIDES
@BATCHES
@pytest.mark.parametrize(
    "transform",
    [
        lambda device: ObservationNorm(loc=torch.ones(3), scale=2 * torch.ones(3), in_keys=["observation"]),
        lambda device: CatFrames(2, dim=-1, in_keys=["observation"], out_keys=["frames"]),
        lambda device: RewardScaling(1.0, 3.0),
        lambda device: RewardSum(),
        lambda device: StepCounter(3),
        lambda device: TrajCounter(),
        Tally,
    ],
    ids=["ObservationNorm", "CatFrames", "RewardScaling", "RewardSum", "StepCounter", "TrajCounter", "own"],
)
@pytest.mark.one_device
def test_device_side_transforms(simulation, act_on, num_envs, transform):
    def make():
        return short_env(num_envs=num_envs).append_transform(transform(simulation.device))

    compare(make, parts.deterministic, act_on)


@SIDES
def test_a_host_transform_keeps_its_own_state(simulation, act_on):
    made = []

    def make():
        made.append(Tally("cpu"))
        return short_env(transforms=[made[-1]])

    compare(make, parts.deterministic, act_on)
    assert made[0].counts["calls"] == made[1].counts["calls"] > 72


@pytest.mark.pairwise
@SIDES
@BATCHES
@pytest.mark.parametrize("side", ["host", "device"])
@pytest.mark.one_device
def test_action_masks(simulation, act_on, num_envs, side):
    def make():
        env = short_env(name="info_action_mask", info_keys=["action_mask"], num_envs=num_envs)
        return env.append_transform(ActionMask()) if side == "device" else env.insert_transform(0, ActionMask())

    with_policy = compare(make, parts.epsilon_greedy, act_on, init_random_frames=24)
    for batch in with_policy + collect(dk.make_collector, make, lambda env: None, act_on=act_on):
        assert batch["action_mask"][batch["action"].bool()].all()


@SIDES
def test_a_stock_env_inside_and_a_stock_wrapper_outside(simulation, act_on):
    def make():
        return TransformedEnv(dk.make_env(GymEnv("Pendulum-v1"), seed=0), StepCounter(5))

    compare(make, lambda env: TensorDictModule(parts.mlp(3, 1), ["observation"], ["action"]).to(env.device), act_on)


@SIDES
def test_changes_between_batches_take_effect(simulation, act_on):
    def change(collector, policy):
        with torch.no_grad():
            for parameter in policy.parameters():
                parameter.data.mul_(-1.5)
        policy[1].step(400)
        collector.env.eval()

    compare(lambda: short_env(normalize_obs=True), parts.gaussian_noise, act_on, change)


@SIDES
@BATCHES
def test_reset(simulation, act_on, num_envs):
    def reset(collector, policy):
        collector.reset(index=None if num_envs is None else 1)

    # Without a device the stock class keeps its ids on the CPU, and fails on them.
    device = simulation.device
    compare(lambda: short_env(num_envs=num_envs, max_steps=6), parts.deterministic, act_on, reset, device=device)


@SIDES
def test_a_replay_buffer_is_filled(simulation, act_on):
    buffers = [ReplayBuffer(storage=LazyTensorStorage(72, device=simulation.device)) for _ in range(2)]
    collect(dk.make_collector, short_env, parts.deterministic, replay_buffer=buffers[0], act_on=act_on)
    collect(Collector, short_env, parts.deterministic, replay_buffer=buffers[1])
    assert len(buffers[0]) == 72
    assert_same(buffers[0][:], buffers[1][:])


@SIDES
def test_fake_tensordict(simulation, act_on):
    envs = [short_env(num_envs=2) for _ in range(2)]
    ours = dk.make_collector(envs[0], parts.stochastic(envs[0]), frames_per_batch=8, act_on=act_on)
    assert_same(
        ours.fake_tensordict(), Collector(envs[1], parts.stochastic(envs[1]), frames_per_batch=8).fake_tensordict()
    )


@SIDES
def test_a_default_device_changes_nothing(simulation, act_on):
    def run(context):
        torch.manual_seed(0)
        env = short_env(num_envs=2, normalize_obs=True)
        policy = parts.gru(env)
        with context:
            return list(dk.make_collector(env, policy, frames_per_batch=24, total_frames=48, act_on=act_on))

    for ours, plain in zip(run(simulation.device), run(contextlib.nullcontext()), strict=True):
        assert_same(ours, plain)
