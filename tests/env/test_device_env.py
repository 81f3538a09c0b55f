"""The env that ``make_env`` returns: its two sides, and where it can be used."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torchrl.envs as stock
from torchrl.envs import Compose, SerialEnv, Transform, TransformedEnv, check_env_specs

import torchrl_devicekit as dk
from tests import plain, zoo
from tests.runs import assert_on, assert_same, collect, counting_policy, general, roll, stock_downloads_unsafely
from tests.torchrl_envs import Walk

CPU = torch.device("cpu")
PATHS = pytest.mark.parametrize("path", [lambda env: env, general], ids=["lean", "general"])


def make(device, **options):
    return dk.make_env(zoo.ZOO["f64_obs_action"], device=device, seed=0, **options)


def shift(value):
    return stock.ObservationNorm(torch.full((3,), value, dtype=torch.float64), torch.ones(3), ["observation"])


def test_to_moves_data_and_specs_but_not_the_simulator(accelerator):
    env = make("cpu")
    for device in (accelerator, accelerator, CPU):
        assert env.to(device.type) is env
        assert (env.device, env.action_spec.device, env.base_env.device) == (device, device, CPU)
        env.set_seed(0)
        data = roll(env)
        assert_on(data, device)
        plain.assert_replays([zoo.ZOO["f64_obs_action"]()], data, 0)


def test_to_refuses_an_absent_device_and_another_dtype():
    env = make("cpu")
    with pytest.raises(dk.DeviceKitError, match="not available"):
        env.to("xpu:7")
    with pytest.raises(dk.DeviceKitError, match="float32"):
        env.to(torch.float64)
    assert env.device == CPU


def test_a_transform_s_state_lives_on_its_own_side(accelerator):
    given, inserted, appended = shift(1.0), shift(2.0), shift(4.0)
    env = make(accelerator, transforms=[given])
    env.rollout(2)
    env.insert_transform(0, inserted).append_transform(appended)
    assert [(t.loc.device, t.loc.dtype) for t in (given, inserted, appended)] == [
        *[(CPU, torch.float64)] * 2,
        (accelerator, torch.float32),
    ]
    env.set_seed(0)
    torch.testing.assert_close(env.reset()["observation"].cpu(), make("cpu").reset()["observation"] + 7)
    check_env_specs(env)


def test_a_function_and_a_compose_can_be_appended(accelerator):
    seen = []
    env = make(accelerator).append_transform(lambda data: seen.append(data.device) or data)
    env.append_transform(Compose(stock.StepCounter(2), stock.RewardSum()))
    assert env.rollout(5).shape == (2,)
    assert set(seen) == {accelerator}


def test_a_change_through_the_compose_is_seen(accelerator):
    env = make(accelerator)
    env.rollout(2)
    env.transform.append(stock.StepCounter(2))
    env.empty_cache()
    assert env.rollout(5).shape == (2,)


def test_repr_shows_what_runs_on_which_side(accelerator):
    text = repr(make(accelerator, max_steps=5).append_transform(stock.RewardSum()))
    order = ["host side (cpu)", "ZooEnv", "StepCounter", "DeviceCast", f"device side ({accelerator})", "RewardSum"]
    places = [text.index(word) for word in order]
    assert places == sorted(places)


@pytest.mark.parametrize("run", [roll, collect])
def test_it_can_be_wrapped_in_a_stock_transformed_env(accelerator, run):
    def data(device):
        env = TransformedEnv(make(device, num_envs=2, max_steps=6), Compose(stock.RewardSum(), stock.InitTracker()))
        return run(env, counting_policy(env))

    assert_same(data(accelerator), data("cpu"), tolerance=1e-6)


def test_it_can_be_batched_by_a_stock_serial_env(accelerator):
    def data(device):
        env = SerialEnv(2, lambda: make(device, max_steps=6))
        env.set_seed(0)
        return roll(env, counting_policy(env))

    assert_same(data(accelerator), data("cpu"))


@PATHS
def test_a_partial_reset_leaves_the_other_rows_alone(accelerator, path):
    env = path(make(accelerator, num_envs=2, max_steps=9))
    before = env.step_mdp(env.rollout(2)[:, -1])
    after = env.reset(before.clone().set("_reset", torch.tensor([[True], [False]], device=accelerator)))
    assert after["step_count"].flatten().tolist() == [0, 2]
    assert torch.equal(after["observation"][1], before["observation"][1])
    assert [inner.t for inner in env.gym_env] == [0, 2]


@PATHS
def test_a_counter_that_the_caller_changes_is_believed(accelerator, path):
    env = path(make(accelerator, max_steps=9))
    start = env.reset()
    start["step_count"] += 8
    assert env.rand_step(start)["next", "truncated"].item()


@PATHS
def test_reset_takes_a_seed_and_options(path):
    env = path(dk.make_env("CartPole-v1", device="cpu"))
    assert env.reset(options={"low": 0.25, "high": 0.25})["observation"].tolist() == [0.25] * 4
    assert_same(env.reset(seed=4), dk.make_env("CartPole-v1", device="cpu", seed=4).reset())


@PATHS
def test_it_steps_in_inference_mode_and_with_gradients(accelerator, path):
    network = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Tanh()).to(accelerator)
    for mode in (torch.inference_mode, torch.enable_grad):
        with mode():
            data = roll(path(make(accelerator, max_steps=9)), lambda td: td.set("action", network(td["observation"])))
        assert data["action"].requires_grad == (mode is torch.enable_grad)
        plain.assert_replays([zoo.ZOO["f64_obs_action"]()], data.detach(), 0)


def busy(source, device):
    """An env with work on both sides."""
    options = {"transforms": [stock.TrajCounter(), stock.InitTracker()]} if source == "host_transforms" else {}
    if source == "torchrl":
        return dk.make_env(Walk, device=device, num_envs=2, seed=0, max_steps=5)
    name = source if source in zoo.ZOO else "nested_dict_obs"
    num_envs = None if name.startswith("vec") else 2
    options["info_keys"] = zoo.INFO_KEYS.get(name, ())
    env = dk.make_env(
        zoo.ZOO[name], device=device, num_envs=num_envs, seed=0, max_steps=5, normalize_obs=True, **options
    )
    if "transforms" in source:
        env.append_transform(stock.RewardSum())
    if source == "device_transforms":
        env.append_transform(stock.CatFrames(2, dim=-1, in_keys=["goal"]))
    return env


SOURCES = [
    "torch_outputs",
    "text_obs",
    "vec_same_step",
    "dict_action",
    "host_transforms",
    "device_transforms",
    "torchrl",
]


@pytest.mark.parametrize(
    "source",
    [name if name == "torch_outputs" else pytest.param(name, marks=pytest.mark.one_device) for name in SOURCES],
)
@stock_downloads_unsafely
def test_neither_the_thread_nor_the_default_device_matters(accelerator, source):
    def work(run, device):
        env = busy(source, device)
        return run(env, counting_policy(env), steps=12)

    for run in (roll, collect):
        expected = work(run, "cpu")
        with ThreadPoolExecutor(1) as pool:
            assert_same(pool.submit(work, run, accelerator).result(), expected, tolerance=1e-5)
        for device in (accelerator, CPU):
            torch.set_default_device(accelerator)
            try:
                data = work(run, device)
            finally:
                torch.set_default_device(None)
            assert_on(data, device)
            assert_same(data, expected, tolerance=1e-5)


@pytest.mark.pairwise
@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))], ids=["copy", "pickle"]
)
@pytest.mark.parametrize("source", [source for source in SOURCES if source != "host_transforms"])
def test_a_copy_goes_on_as_the_original_does_and_apart_from_it(accelerator, source, duplicate):
    env = busy(source, accelerator)
    roll(env, steps=3)
    twin = duplicate(env)
    assert twin.device == accelerator
    assert_same(roll(twin, counting_policy(twin)), roll(env, counting_policy(env)))


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))], ids=["copy", "pickle"]
)
def test_each_transform_survives_a_copy_alone_or_in_its_env(accelerator, duplicate):
    def parts():
        return [dk.NormalizeObservation(), dk.FloatAction(), dk.DoubleToFloat(), dk.DeviceCast(accelerator)]

    def build(transforms):
        return TransformedEnv(
            dk.GymnasiumEnv(zoo.ZooEnv(zoo.box("float64"), zoo.box("int8")), seed=0), Compose(*transforms)
        )

    env = build(parts())
    envs = [
        duplicate(env),
        build(duplicate(part) for part in parts()),
        build(duplicate(t.clone()) for t in env.transform),
    ]
    expected = roll(env, counting_policy(env))
    for twin in envs:
        assert_same(roll(twin, counting_policy(twin)), expected)


def test_close_closes_the_simulator_once():
    closed = []
    inner = zoo.ZooEnv()
    inner.close = lambda: closed.append(True)
    env = dk.make_env(inner, device="cpu")
    env.close()
    env.close()
    assert closed == [True]


def test_a_step_without_an_action_or_a_reset_says_so():
    env = make("cpu")
    with pytest.raises(dk.DeviceKitError, match=r"env.reset\(\) first"):
        env.step(env.full_action_spec.zero())
    with pytest.raises(dk.DeviceKitError, match="needs 'action'"):
        env.step(env.reset())


@pytest.mark.parametrize("use", [lambda env: env.rollout(2), lambda env: env.observation_spec, lambda env: env.lean])
def test_a_slip_in_a_transform_is_not_blamed_on_the_base_env(use):
    class Slip(Transform):
        def transform_observation_spec(self, spec):
            return spec.misspelt

    with pytest.raises(AttributeError, match="misspelt"):
        use(dk.make_env("Pendulum-v1", device="cpu", transforms=[Slip()]))
