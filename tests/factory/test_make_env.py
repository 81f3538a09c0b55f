"""``make_env``: what it takes for an env, and what each argument does."""

import copy
import pickle

import gymnasium
import numpy as np
import pytest
import torch
import torchrl.envs as stock
from torchrl.envs import Compose, GymEnv, SerialEnv, TransformedEnv, check_env_specs

import torchrl_devicekit as dk
from tests import plain, zoo
from tests.runs import assert_on, assert_same, collect, counting_policy, roll
from tests.torchrl_envs import Walk
from torchrl_devicekit import testing


def test_it_picks_the_accelerator_and_returns_a_transformed_env(accelerator):
    env = dk.make_env("Pendulum-v1")
    assert isinstance(env, TransformedEnv)
    assert env.device == accelerator
    assert "step_count" not in env.reset()


@pytest.mark.parametrize(
    "source",
    [
        lambda: "Pendulum-v1",
        lambda: gymnasium.spec("Pendulum-v1"),
        lambda: gymnasium.make("Pendulum-v1"),
        lambda: lambda: gymnasium.make("Pendulum-v1"),
        lambda: dk.GymnasiumEnv("Pendulum-v1"),
        lambda: GymEnv("Pendulum-v1"),
        lambda: lambda: GymEnv("Pendulum-v1", device="cpu"),
        lambda: dk.make_env("Pendulum-v1"),
    ],
    ids=["id", "spec", "env", "function", "GymnasiumEnv", "GymEnv", "GymEnv-function", "its_own_result"],
)
def test_every_form_of_one_env_gives_its_data(accelerator, source):
    data = roll(dk.make_env(source(), device=accelerator, max_steps=99), steps=4).cpu()
    reference = gymnasium.make("Pendulum-v1").unwrapped
    reference.reset()
    cos, sin, speed = data["observation"][0].tolist()
    reference.state = np.array([np.arctan2(sin, cos), speed])
    expected = [reference.step(action.numpy())[0] for action in data["action"]]
    np.testing.assert_allclose(data["next", "observation"], expected, atol=1e-5)


def test_other_keywords_go_to_gymnasium():
    env = dk.make_env("Pendulum-v1", device="cpu", seed=0, g=1.0, max_episode_steps=3)
    plain.assert_replays([gymnasium.make("Pendulum-v1", g=1.0, max_episode_steps=3)], roll(env), 0)


@pytest.mark.parametrize("num_envs", [None, 1, 3])
def test_max_steps_truncates_as_a_time_limit_does(accelerator, num_envs):
    data = roll(dk.make_env(zoo.ZooEnv, device=accelerator, seed=0, num_envs=num_envs, max_steps=5))
    plain.assert_replays([gymnasium.wrappers.TimeLimit(zoo.ZooEnv(), 5) for _ in range(num_envs or 1)], data, 0)


@pytest.mark.parametrize("num_envs", [None, 2])
def test_frame_skip_sums_rewards_and_stops_at_the_end(accelerator, num_envs):
    data = roll(dk.make_env(zoo.ZooEnv, device=accelerator, seed=0, num_envs=num_envs, frame_skip=3))
    plain.assert_replays([zoo.ZooEnv() for _ in range(num_envs or 1)], data, 0, frame_skip=3)


@pytest.mark.parametrize("run", [roll, collect])
def test_frame_skip_advances_a_torchrl_env_s_state_and_its_own_transforms(accelerator, run):
    inner = TransformedEnv(Walk(), stock.StepCounter())
    data = run(dk.make_env(inner, device=accelerator, frame_skip=3), steps=4).cpu()
    assert data["next", "step_count"].flatten().tolist() == [3, 4, 3, 4]
    moves = torch.tensor([[3.0], [1], [3], [1]]) * data["action"]
    torch.testing.assert_close(data["next", "position"], data["position"] + moves)
    torch.testing.assert_close(data["next", "reward"][0], 2 * (1.5 + 6 * data["action"][0, :1]))


def test_host_transforms_see_full_precision(accelerator):
    shift = stock.ObservationNorm(
        torch.tensor(1.7e9, dtype=torch.float64), 0.001, ["observation"], standard_normal=True
    )
    env = dk.make_env(zoo.ZOO["timestamp_obs"], device=accelerator, transforms=[shift])
    np.testing.assert_allclose(env.rollout(3)["next", "observation"].cpu().flatten(), [1, 2, 3], atol=1e-3)


TORCHRL_ENVS = {
    "no_device": Walk,
    "cpu": lambda: Walk("cpu"),
    "transformed": lambda: TransformedEnv(Walk(), Compose(stock.StepCounter(3), stock.RewardSum())),
    "nested": lambda: TransformedEnv(
        TransformedEnv(Walk(), stock.StepCounter(3)), Compose(stock.InitTracker(), stock.RewardSum()), auto_unwrap=False
    ),
    "serial": lambda: SerialEnv(3, Walk),
    "serial_of_transformed": lambda: SerialEnv(3, lambda: TransformedEnv(Walk(), stock.StepCounter(5))),
    "gym": lambda: GymEnv("CartPole-v1", max_episode_steps=5),
    "gym_serial": lambda: SerialEnv(2, lambda: GymEnv("CartPole-v1")),
    "pendulum": stock.PendulumEnv,
}


@pytest.mark.pairwise
@pytest.mark.parametrize("run", [roll, collect])
@pytest.mark.parametrize("name", TORCHRL_ENVS)
def test_a_torchrl_env_gives_what_it_gives_with_stock_narrowing(accelerator, name, run):
    env = dk.make_env(TORCHRL_ENVS[name](), device=accelerator, seed=1)
    expected = TransformedEnv(TORCHRL_ENVS[name](), stock.DoubleToFloat(), auto_unwrap=False)
    expected.set_seed(1)
    data = run(env, counting_policy(env))
    assert_on(data, accelerator)
    assert_same(data, run(expected, counting_policy(expected)), tolerance=1e-5)
    check_env_specs(env)


def test_a_torchrl_env_with_its_own_sampler_keeps_it(accelerator):
    data = dk.make_env(stock.TicTacToeEnv(), device=accelerator).rollout(9).cpu()
    moves = data["action"].flatten().tolist()
    assert len(set(moves)) == len(moves) >= 5


@pytest.mark.parametrize("asked", [True, False])
def test_an_env_on_the_device_stays_there(simulation, asked):
    env = dk.make_env(
        Walk(simulation.device, torch.float32), max_steps=3, **{"device": simulation.device} if asked else {}
    )
    check_env_specs(env)
    simulation.reset_counts()
    assert_on(roll(env), simulation.device)
    assert env.base_env.device == simulation.device
    assert simulation.counts.downloads == 0


def test_the_transforms_after_a_stock_cast_stay_on_the_device(accelerator):
    chain = Compose(stock.DoubleToFloat(), stock.DeviceCastTransform(accelerator, "cpu"), stock.RewardSum())
    env = dk.make_env(TransformedEnv(Walk("cpu"), chain), max_steps=3)
    assert [type(transform) for transform in env.sides()[1]] == [stock.RewardSum]
    assert_on(roll(env), accelerator)


def test_num_envs_batches_a_function_that_returns_a_torchrl_env(accelerator):
    env = dk.make_env(Walk, device=accelerator, num_envs=3, seed=1, max_steps=4, normalize_obs=False)
    data = roll(env)
    assert data.shape[0] == 3
    torch.testing.assert_close(data["next", "position"], data["position"] + data["action"])


def test_num_envs_batches_a_function_that_calls_make_env(accelerator):
    env = dk.make_env(lambda: dk.make_env(zoo.ZOO["f64_obs"], max_steps=3), device=accelerator, num_envs=2)
    data = roll(env)
    assert_on(data, accelerator)
    assert data["next", "step_count"].max() == 3


@pytest.mark.one_device
def test_workers_give_the_serial_env_s_data_and_never_use_the_device(accelerator):
    def run(parallel):
        env = dk.make_env(
            lambda: zoo.WithInfo(
                lambda env: {"t": env.t, "used": parallel and bool(getattr(testing.active(), "used", False))},
                zoo.box(np.int8),
            ),
            device=accelerator,
            num_envs=2,
            parallel=parallel,
            seed=0,
            info_keys=["t", "used"],
            normalize_obs=True,
        )
        data = roll(env, counting_policy(env))
        env.close()
        env.close()
        return data

    assert_same(run(parallel=True), run(parallel=False))


@pytest.mark.one_device
def test_workers_build_the_host_side_of_a_torchrl_env(accelerator):
    def member():
        return dk.make_env(Walk(), device=accelerator, max_steps=5)

    runs = []
    for parallel in (True, False):
        env = dk.make_env(member, device=accelerator, num_envs=2, parallel=parallel, seed=0)
        runs.append(roll(env, counting_policy(env)))
        env.close()
    assert_on(runs[0], accelerator)
    assert_same(*runs)


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        (3, {}, "expected an env id"),
        (lambda: None, {}, "expected an env id"),
        ("Pendulum-v1", {"num_envs": 0}, "num_envs is 0"),
        ("Pendulum-v1", {"max_steps": 1.5}, "max_steps is 1.5"),
        ("Pendulum-v1", {"frame_skip": True}, "frame_skip is True"),
        ("Pendulum-v1", {"seed": -1}, "seed is -1"),
        ("Pendulum-v1", {"parallel": True}, "needs num_envs"),
        ("Pendulum-v1", {"transforms": [stock.RewardSum]}, "expected a Transform instance"),
        ("Pendulum-v1", {"transforms": [dk.DeviceCast("cpu")]}, "Pass device="),
        ("Pendulum-v1", {"device": "tpu"}, "not a device"),
        (zoo.ZooEnv, {"max_step": 5}, "max_step.*spelling"),
        (zoo.ZooEnv(), {"num_envs": 2}, "a callable that returns a new env"),
        (lambda env=zoo.ZooEnv(): env, {"num_envs": 2}, "same env twice"),  # noqa: B008
        (zoo.ZOO["vec_disabled"], {"frame_skip": 2}, "frame_skip cannot"),
        (Walk(), {"num_envs": 2}, "a callable that returns a new env"),
        (Walk, {"info_keys": ["cost"]}, "info_keys applies to Gymnasium"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_argument_is_named(env, options, message):
    with pytest.raises(dk.DeviceKitError, match=message):
        dk.make_env(env, **{"device": "cpu", **options})


@pytest.mark.parametrize("base", [lambda: "Pendulum-v1", lambda: GymEnv("Pendulum-v1")], ids=["gymnasium", "torchrl"])
def test_the_env_remembers_its_last_seed(base):
    assert dk.make_env(base(), device="cpu").last_seed is None
    env = dk.make_env(base(), device="cpu", seed=0)
    assert env.last_seed == 0
    env.set_seed(7)
    assert env.last_seed == pickle.loads(pickle.dumps(env)).last_seed == copy.deepcopy(env).last_seed == 7
    assert dk.make_env(env, device="cpu").last_seed == 7
