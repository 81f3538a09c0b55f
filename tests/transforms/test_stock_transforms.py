"""TorchRL's own transforms work on either side of the cast, and give what stock TorchRL gives on the CPU."""

import itertools

import pytest
import torch
import torchrl.envs as stock
from tensordict.nn import TensorDictModule
from torchrl.data import Unbounded
from torchrl.envs import Compose, GymEnv, TransformedEnv, check_env_specs

import torchrl_devicekit as dk
from tests import zoo
from tests.runs import assert_on, assert_same, collect, counting_policy, roll

OBSERVATION = ["observation"]
STATEFUL = {
    "StepCounter": lambda: stock.StepCounter(5),
    "InitTracker": stock.InitTracker,
    "RewardSum": stock.RewardSum,
    "TrajCounter": stock.TrajCounter,
    "TensorDictPrimer": lambda: stock.TensorDictPrimer(memory=Unbounded(2), default_value=0.5, expand_specs=True),
    "CatFrames": lambda: stock.CatFrames(3, dim=-1, in_keys=OBSERVATION),
    "TimeMaxPool": lambda: stock.TimeMaxPool(in_keys=OBSERVATION, T=3),
    "TargetReturn": lambda: stock.TargetReturn(10.0),
    "ObservationNorm": lambda: stock.ObservationNorm(torch.ones(3), torch.full((3,), 2.0), in_keys=OBSERVATION),
    "VecNormV2": lambda: stock.VecNormV2(in_keys=OBSERVATION, reduce_batch_dims=True),
}


def make(name, side, num_envs, device):
    transform = STATEFUL[name]()
    env = dk.make_env(
        zoo.ZOO["f64_obs_action"], device=device, seed=0, num_envs=num_envs, transforms=[transform] * (side == "host")
    )
    return env.append_transform(transform) if side == "device" else env


def reference(name, side, num_envs):
    """Stock transforms in a stock env on the CPU, with no cast."""
    base = dk.GymnasiumEnv(zoo.ZOO["f64_obs_action"], seed=0, num_envs=num_envs, reward_dtype=torch.float64)
    narrow = stock.DoubleToFloat()
    if side == "host":
        return TransformedEnv(base, Compose(STATEFUL[name](), narrow))
    return TransformedEnv(TransformedEnv(base, narrow), STATEFUL[name](), auto_unwrap=False)


@pytest.mark.pairwise
@pytest.mark.parametrize("num_envs", [None, 3], ids=["single", "batched"])
@pytest.mark.parametrize("side", ["host", "device"])
@pytest.mark.parametrize("name", STATEFUL)
def test_a_stateful_transform_gives_the_cpu_s_data(accelerator, name, side, num_envs):
    for run in (roll, collect):
        env, expected = make(name, side, num_envs, accelerator), reference(name, side, num_envs)
        data = run(env, counting_policy(env))
        ended = data["next", "done"].reshape(num_envs or 1, -1)
        assert ended.any() and (num_envs is None or (ended.any(0) & ~ended.all(0)).any())
        assert_on(data, accelerator)
        assert_same(data, run(expected, counting_policy(expected)), tolerance=1e-5)
    check_env_specs(make(name, side, num_envs, accelerator))


@pytest.mark.one_device
@pytest.mark.parametrize("side", ["host", "device"])
@pytest.mark.parametrize("name", STATEFUL)
def test_state_follows_the_env_to_the_device_and_back(accelerator, name, side):
    moving, staying = make(name, side, 3, "cpu"), make(name, side, 3, "cpu")
    for device in (torch.device("cpu"), accelerator, torch.device("cpu")):
        data = roll(moving.to(device), counting_policy(moving), steps=7)
        assert_on(data, device)
        assert_same(data, roll(staying, counting_policy(staying), steps=7), tolerance=1e-5)


@pytest.mark.one_device
@pytest.mark.parametrize("side", ["host", "device"])
@pytest.mark.parametrize("name", STATEFUL)
def test_saved_state_resumes_on_another_device(accelerator, name, side, tmp_path):
    for source, target in ((accelerator, "cpu"), ("cpu", accelerator)):
        saved, fresh = make(name, side, 3, source), make(name, side, 3, target)
        roll(saved, steps=7)
        torch.save(saved.state_dict(), tmp_path / "env.pt")
        fresh.load_state_dict(torch.load(tmp_path / "env.pt", weights_only=True))
        saved.set_seed(1)
        fresh.set_seed(1)
        assert_same(*(roll(env, counting_policy(env), steps=7) for env in (fresh, saved)), tolerance=1e-5)


ORDERS = [
    order
    for order in itertools.permutations(["norm", "narrow", "count", "cast"])
    if order.index("narrow") < order.index("cast")
]


def by_hand(order, device):
    parts = {
        "norm": stock.ObservationNorm(in_keys=OBSERVATION),
        "narrow": dk.DoubleToFloat(),
        "count": stock.StepCounter(max_steps=4),
        "cast": dk.DeviceCast(device),
    }
    env = TransformedEnv(GymEnv("InvertedDoublePendulum-v4"), Compose(*(parts[name] for name in order)))
    env.set_seed(0)
    torch.manual_seed(0)
    parts["norm"].init_stats(num_iter=20, reduce_dim=0, cat_dim=0)
    return env, parts["norm"]


@pytest.mark.one_device
@pytest.mark.filterwarnings("ignore:.*is out of date")
@pytest.mark.parametrize("order", ORDERS, ids="-".join)
def test_the_tutorial_s_transforms_work_by_hand_in_any_order(accelerator, order):
    pytest.importorskip("mujoco")
    (env, norm), (expected, expected_norm) = by_hand(order, accelerator), by_hand(order, "cpu")
    expected_norm.load_state_dict(norm.state_dict())  # Hardware draws other random actions for init_stats.
    check_env_specs(env)
    for run in (roll, collect):
        env.set_seed(1)
        expected.set_seed(1)
        data = run(env, counting_policy(env), steps=10)
        assert_on(data, accelerator)
        assert data["next", "step_count"].max() == 4
        assert_same(data, run(expected, counting_policy(expected), steps=10), tolerance=1e-4)


@pytest.mark.pairwise
@pytest.mark.filterwarnings("ignore:.*is out of date")
@pytest.mark.parametrize("num_envs", [None, 2])
@pytest.mark.parametrize(
    "arguments",
    [(), ("device",), ("env_device",), ("policy_device", "storing_device"), ("max_frames_per_traj",)],
    ids=lambda names: "-".join(names) or "none",
)
def test_the_stock_collector_takes_each_device_argument(accelerator, arguments, num_envs):
    pytest.importorskip("mujoco")

    def run(env, device):
        torch.manual_seed(0)
        network = torch.nn.Sequential(torch.nn.Linear(11, 1), torch.nn.Tanh()).to(device)
        options = {name: 3 if name == "max_frames_per_traj" else device.type for name in arguments}
        return collect(env, TensorDictModule(network, OBSERVATION, ["action"]), **options)

    env = dk.make_env("InvertedDoublePendulum-v4", num_envs=num_envs)
    assert env.device == accelerator
    check_env_specs(env, seed=0)
    env.set_seed(0)
    data = run(env, accelerator)
    assert data["observation"].device == accelerator
    assert data["next", "done"].any()
    expected = dk.make_env("InvertedDoublePendulum-v4", num_envs=num_envs, device="cpu", seed=0)
    assert_same(data, run(expected, torch.device("cpu")), tolerance=1e-3)


def test_the_stock_collector_stores_on_the_host_what_ran_on_the_device(accelerator):
    env, expected = (dk.make_env(zoo.ZOO["f64_obs"], device=device, seed=0) for device in (accelerator, "cpu"))
    data = collect(env, counting_policy(env), storing_device="cpu")
    assert_on(data, torch.device("cpu"))
    assert_same(data, collect(expected, counting_policy(expected)))
