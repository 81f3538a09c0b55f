"""``DeviceCast`` in a stock ``TransformedEnv``, and alone."""

import pytest
import torch
import torchrl.envs as stock
from tensordict import TensorDict
from torchrl.envs import Compose, GymEnv, SerialEnv, TransformedEnv, check_env_specs

import torchrl_devicekit as dk
from tests.runs import assert_on, assert_same, collect, counting_policy, roll, stock_downloads_unsafely
from tests.torchrl_envs import Walk

CPU = torch.device("cpu")


@pytest.mark.pairwise
@pytest.mark.parametrize("run", [roll, collect])
@pytest.mark.parametrize("base", [Walk, lambda: SerialEnv(3, Walk)], ids=["single", "batched"])
@pytest.mark.parametrize("build", ["compose", "nested", "append"])
@stock_downloads_unsafely
def test_counters_on_both_sides_give_the_data_of_an_env_without_a_cast(accelerator, build, base, run):
    def data(*cast):
        parts = [stock.StepCounter(5), dk.DoubleToFloat(), *cast, stock.RewardSum(), stock.InitTracker()]
        env = TransformedEnv(base())
        if build == "append":
            for part in parts:
                env = env.append_transform(part)
        else:
            chain = Compose(*parts) if build == "compose" else Compose(parts[0], Compose(*parts[1:3]), *parts[3:])
            env = TransformedEnv(base(), chain)
        env.set_seed(1)
        return run(env, counting_policy(env))

    found = data(dk.DeviceCast(accelerator))
    assert_on(found, accelerator)
    assert_same(found, data(), tolerance=1e-6)


@pytest.mark.parametrize("nested", [False, True])
def test_state_is_put_on_its_side_however_the_transform_arrives(accelerator, nested):
    norms = [stock.ObservationNorm(torch.zeros(3), torch.ones(3), ["observation"]) for _ in range(4)]
    cast = Compose(dk.DeviceCast(accelerator)) if nested else dk.DeviceCast(accelerator)
    env = TransformedEnv(GymEnv("Pendulum-v1"), Compose(norms[0], cast, norms[1]))
    env.append_transform(norms[3]).insert_transform(0, norms[2])
    assert env.observation_spec.device == accelerator
    check_env_specs(env)
    assert [norm.loc.device for norm in norms] == [CPU, accelerator] * 2


def test_a_user_s_transforms_see_the_policy_s_keys_on_their_own_side(accelerator):
    seen = []

    class Spy(stock.Transform):
        def _step(self, tensordict, next_tensordict):
            seen.append((tensordict["note"].device, tensordict["action"].device, next_tensordict["reward"].device))
            return next_tensordict

    env = TransformedEnv(GymEnv("Pendulum-v1"), Compose(Spy(), dk.DeviceCast(accelerator), Spy()))
    env.rand_step(env.reset().set("note", torch.ones(1, device=accelerator)))
    assert seen == [(CPU,) * 3, (accelerator,) * 3]


@pytest.mark.parametrize("simulation", ["mps"], indirect=True)
def test_float64_that_reaches_mps_names_the_key_and_the_fix(simulation):
    with pytest.raises(dk.DeviceKitError, match=r"'(position|action|reward)' is float64.*DoubleToFloat\(\) before"):
        TransformedEnv(Walk(), Compose(dk.DeviceCast("mps"), dk.DoubleToFloat())).rollout(2)


@pytest.mark.parametrize("simulation", ["cuda"], indirect=True)
def test_float64_reaches_cuda_as_it_is(simulation):
    data = TransformedEnv(Walk(), dk.DeviceCast("cuda")).rollout(2)
    assert (data["position"].dtype, data["position"].device) == (torch.float64, simulation.device)


def test_what_is_in_place_is_not_copied(accelerator):
    data = TensorDict(there=torch.ones(2, device=accelerator), here=torch.ones(2))
    moved = dk.DeviceCast(accelerator)(data)
    assert moved["there"] is data["there"]
    assert (moved["here"].device, data["here"].device) == (accelerator, CPU)
    assert dk.DeviceCast(accelerator, "cpu").inv(moved)["there"].device == CPU


def test_with_keys_it_moves_those_alone(accelerator):
    cast = dk.DeviceCast(accelerator, in_keys=["observation"], in_keys_inv=["action"])
    env = TransformedEnv(GymEnv("Pendulum-v1"), cast)
    data = env.rollout(3)
    assert [data[key].device for key in ("observation", "action", ("next", "reward"))] == [accelerator] * 2 + [CPU]
    check_env_specs(env)


def test_a_mistyped_key_is_refused(accelerator):
    with pytest.raises(dk.DeviceKitError, match="'typo' in in_keys"):
        TransformedEnv(GymEnv("Pendulum-v1"), dk.DeviceCast(accelerator, in_keys=["typo"])).rollout(2)


def test_it_brings_an_env_on_the_device_to_the_host(accelerator):
    env = TransformedEnv(Walk(accelerator, torch.float32), Compose(stock.StepCounter(3), dk.DeviceCast("cpu")))
    assert_on(roll(env), CPU)
    check_env_specs(env)
