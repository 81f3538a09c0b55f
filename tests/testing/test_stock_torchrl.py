"""Stock TorchRL fails on the simulated device where it fails on hardware, and otherwise gives the CPU's numbers."""

from functools import partial

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl.collectors import Collector
from torchrl.data import (
    HERReplayBuffer,
    LazyTensorStorage,
    ReplayBuffer,
    SamplerWithoutReplacement,
    TensorDictReplayBuffer,
)
from torchrl.envs import (
    Compose,
    DeviceCastTransform,
    DoubleToFloat,
    GymEnv,
    InitTracker,
    ObservationNorm,
    ParallelEnv,
    SerialEnv,
    StepCounter,
    TransformedEnv,
    check_env_specs,
)
from torchrl.modules import GRUModule, LSTMModule, ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.processes.fork_server import register_start_method
from torchrl_devicekit.testing import active

pytestmark = pytest.mark.filterwarnings("ignore:.*is out of date")

ENV = "InvertedDoublePendulum-v4"
only_mps = pytest.mark.parametrize("accelerator", ["mps"], indirect=True)


def workaround(device, base=None, max_steps=None):
    """What users who meet the float64 error are advised to build."""
    return TransformedEnv(
        GymEnv(ENV, device="cpu") if base is None else base,
        Compose(
            ObservationNorm(loc=0.0, scale=1.0, in_keys=["observation"]),
            DoubleToFloat(),
            StepCounter(max_steps),
            DeviceCastTransform(device, orig_device="cpu"),
        ),
    )


@pytest.fixture
def copies_keep_their_memory(accelerator):
    """Before torch 2.13 the workaround fails sooner, which has a test of its own."""
    if (sim := active()) is not None:
        sim.release = max(sim.release, (2, 13))


@only_mps
def test_the_workaround_downloads_into_freed_memory_before_torch_2_13(accelerator):
    if active() is None:
        pytest.skip("Hardware does not report this.")
    active().release = (2, 12)
    with pytest.raises(DeviceKitError, match=r"non_blocking download .* was freed"):
        workaround(accelerator).reset()


@only_mps
def test_a_mujoco_env_cannot_be_built_on_mps(accelerator):
    with pytest.raises(TypeError, match="Cannot convert a MPS Tensor to float64"):
        GymEnv(ENV, device="mps")


def test_the_workaround_passes_check_env_specs_and_rolls_out(accelerator, copies_keep_their_memory):
    env = workaround(accelerator)
    check_env_specs(env)
    assert env.rollout(3)["observation"].device == accelerator


@only_mps
def test_the_workaround_breaks_under_a_collector_with_a_device(accelerator, copies_keep_their_memory):
    env = workaround(accelerator)
    with pytest.raises(TypeError, match="float64"):
        next(iter(Collector(env, env.rand_action, frames_per_batch=4, device="mps")))


def test_the_workaround_breaks_at_the_first_auto_reset_with_max_steps(accelerator, copies_keep_their_memory):
    env = workaround(accelerator, max_steps=5)
    check_env_specs(env)
    with pytest.raises(RuntimeError, match="same device"):
        env.rollout(12, break_when_any_done=False)


def test_the_workaround_breaks_on_a_partial_reset_of_a_batch(accelerator, copies_keep_their_memory):
    env = workaround(accelerator, SerialEnv(2, lambda: GymEnv(ENV, device="cpu")))
    env.set_seed(0)
    check_env_specs(env)
    with pytest.raises((TypeError, RuntimeError), match=r"float64|same device"):
        env.rollout(50, break_when_any_done=False)


def train_ppo(device):
    torch.manual_seed(0)
    env = TransformedEnv(
        GymEnv("Pendulum-v1", device=device), Compose(ObservationNorm(in_keys=["observation"]), StepCounter(20))
    )
    env.set_seed(0)
    env.transform[0].init_stats(20)
    body = nn.Sequential(nn.LazyLinear(16), nn.Tanh(), nn.LazyLinear(2), NormalParamExtractor())
    policy = ProbabilisticActor(
        TensorDictModule(body, ["observation"], ["loc", "scale"]),
        in_keys=["loc", "scale"],
        spec=env.action_spec,
        distribution_class=TanhNormal,
        distribution_kwargs={"low": env.action_spec.low, "high": env.action_spec.high},
        return_log_prob=True,
    ).to(device)
    critic = ValueOperator(nn.Sequential(nn.LazyLinear(16, device=device), nn.Tanh(), nn.LazyLinear(1, device=device)))
    critic(policy(env.reset()))
    advantage = GAE(gamma=0.99, lmbda=0.95, value_network=critic, average_gae=True, device=device)
    loss = ClipPPOLoss(policy, critic)
    optimiser = torch.optim.Adam(loss.parameters(), 3e-3)
    buffer = ReplayBuffer(storage=LazyTensorStorage(32, device=device), sampler=SamplerWithoutReplacement())
    before = [parameter.detach().cpu().clone() for parameter in loss.parameters()]
    for batch in Collector(env, policy, frames_per_batch=32, total_frames=64, device=device):
        buffer.extend(advantage(batch))
        for _ in range(2):
            losses = loss(buffer.sample(16))
            (losses["loss_objective"] + losses["loss_critic"] + losses["loss_entropy"]).backward()
            nn.utils.clip_grad_norm_(loss.parameters(), 1.0)
            optimiser.step()
            optimiser.zero_grad()
    assert {parameter.device for parameter in loss.parameters()} == {torch.device(device)}
    after = [parameter.detach().cpu() for parameter in loss.parameters()]
    assert not any(map(torch.equal, before, after))
    return after


def test_ppo_gives_the_weights_of_the_cpu(simulation):
    torch.testing.assert_close(train_ppo(simulation.device), train_ppo("cpu"), rtol=0, atol=0)


@pytest.mark.parametrize("recurrent", [LSTMModule, GRUModule])
def test_a_recurrent_policy_collects_the_data_of_the_cpu(simulation, recurrent):
    def collect(device):
        torch.manual_seed(0)
        policy = recurrent(input_size=3, hidden_size=1, in_key="observation", out_key="action", device=device)
        env = TransformedEnv(GymEnv("Pendulum-v1", device=device), Compose(InitTracker(), StepCounter(4)))
        env.append_transform(policy.make_tensordict_primer())
        env.set_seed(0)
        return next(iter(Collector(env, policy, frames_per_batch=10)))["action"]

    actions = collect(simulation.device)
    assert actions.device == simulation.device
    torch.testing.assert_close(actions.cpu(), collect("cpu"))


@pytest.mark.parametrize("store_on_device", [False, True])
def test_a_replay_buffer_returns_what_it_was_given(accelerator, store_on_device):
    storage = LazyTensorStorage(8, device=accelerator if store_on_device else "cpu")
    buffer = TensorDictReplayBuffer(storage=storage, batch_size=4)
    buffer.extend(TensorDict(value=torch.arange(8.0), batch_size=[8]).to(accelerator))
    sample = buffer.sample().to("cpu")
    assert sample["value"].tolist() == sample["index"].tolist()


@pytest.mark.parametrize(
    "build",
    [
        lambda device: TensorDict(a=torch.arange(3), batch_size=[3]).to(device),
        lambda device: TensorDict(a=torch.arange(3), batch_size=[3], device=device),
        lambda device: TensorDict(a=[0, 1, 2], batch_size=[3], device=device),
        lambda device: TensorDict(batch_size=[3], device=device).set("a", torch.arange(3)),
        lambda device: TensorDict(a=torch.zeros(3).long(), batch_size=[3], device=device).update_(
            {"a": torch.arange(3)}
        ),
    ],
)
def test_tensordicts_cross_without_a_false_alarm(accelerator, build):
    data = build(accelerator)
    assert data["a"].device == accelerator
    assert data.to("cpu")["a"].tolist() == [0, 1, 2]


@pytest.mark.parametrize("simulation", ["cuda"], indirect=True)
def test_a_parallel_env_runs_on_the_device_in_its_workers(simulation):
    def observations(env):
        try:
            env.set_seed(0)
            return env.rollout(3, lambda observation: observation[..., :1].clone())["observation"]
        finally:
            env.close()

    method = register_start_method()  # Quicker than spawning.
    found = observations(ParallelEnv(1, partial(GymEnv, "Pendulum-v1", device="cuda"), mp_start_method=method))
    assert found.device == simulation.device
    assert torch.equal(found.cpu(), observations(SerialEnv(1, lambda: GymEnv("Pendulum-v1", device="cpu"))))


def test_the_her_buffer_works_only_on_the_host(accelerator):
    def sample(device):
        goals = {"desired_goal": torch.zeros(4, 2), "achieved_goal": torch.ones(4, 2)}
        outcome = {"reward": torch.zeros(4, 1), "done": torch.ones(4, 1, dtype=torch.bool)}
        buffer = HERReplayBuffer(lambda steps: steps["next", "reward"], storage=LazyTensorStorage(4, device=device))
        buffer.extend(TensorDict({**goals, "next": outcome}, [4]))
        return buffer.sample(5)

    assert sample("cpu")["desired_goal"].sum() == 8  # Four of the five get the goal that was achieved.
    with pytest.raises(RuntimeError, match="same device"):
        sample(accelerator)
