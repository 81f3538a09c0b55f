"""A normalizer after training and outside its env: evaluation, export and stored data."""

import copy

import numpy as np
import pytest
import torch
from tensordict import TensorDict, lazy_stack
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torchrl.data import LazyTensorStorage, OneHot, TensorDictReplayBuffer
from torchrl.envs import Compose, check_env_specs
from torchrl.modules import QValueActor
from torchrl.objectives import DQNLoss

import torchrl_devicekit as dk
from tests.marks import needs_torchscript
from tests.runs import assert_same, roll
from tests.transforms.parts import Masked, Pays
from tests.transforms.test_normalize_observation import KINDS, Noisy, standard

STATES = torch.linspace(0, 100, 11, dtype=torch.float64)[:, None]


def offline():
    return TensorDict({"observation": STATES[:-1], ("next", "observation"): STATES[1:]}, [10])


def fitted(**options):
    normalizer = dk.NormalizeObservation(**options)
    normalizer(offline())
    return normalizer.eval()


def test_clipping_comes_after_normalising_and_spares_the_statistics(accelerator):
    envs = [dk.make_env(Pays(), transforms=[dk.NormalizeObservation(clip=clip)]) for clip in (None, 0.7)]
    for mode in (True, False):
        free, clipped = (roll(env.train(mode))["observation"] for env in envs)
        assert free.abs().max() > 1
        assert torch.equal(clipped, free.clamp(-0.7, 0.7))
    check_env_specs(envs[1])


def test_a_clip_catches_what_would_overflow():
    far = TensorDict(observation=torch.tensor([1e300], dtype=torch.float64))
    assert fitted(clip=5)(far)["observation"].item() == 5


@pytest.mark.parametrize("clip", [0, -1, float("nan"), "5", True])
def test_a_bad_clip_is_refused(clip):
    with pytest.raises(dk.DeviceKitError, match="clip is"):
        dk.NormalizeObservation(clip=clip)


def test_the_true_mean_and_deviation_can_be_read():
    log, normalizer = [], dk.NormalizeObservation()
    with pytest.raises(dk.DeviceKitError, match="no statistics yet"):
        normalizer.mean()
    roll(dk.make_env(Noisy("mean_100", log), device="cpu", seed=0, transforms=[normalizer]))
    np.testing.assert_allclose(normalizer.mean(), np.mean(log, 0))
    np.testing.assert_allclose(normalizer.std("observation"), np.std(log, 0))
    with pytest.raises(dk.DeviceKitError, match=r"'typo', expected one of \['observation'\]"):
        normalizer.std("typo")


def test_a_frozen_clone_follows_the_statistics_and_changes_nothing(accelerator):
    log, normalizer = [], dk.NormalizeObservation()
    training = dk.make_env(Noisy("mean_100", log), seed=0, transforms=[normalizer])
    evaluation = dk.make_env(Noisy("mean_100", seen := []), seed=1, transforms=[normalizer.clone().eval()])
    for _ in range(2):
        roll(training)
        found = roll(evaluation)["next", "observation"][-1].cpu()
        np.testing.assert_allclose(found, standard(seen[-1], log), atol=1e-5)


@pytest.mark.parametrize("kind", [dk.NormalizeObservation, dk.NormalizeReward])
def test_frozen_statistics_that_saw_nothing_give_a_warning(kind, recwarn):
    env = dk.make_env(Pays(), device="cpu", transforms=[kind()])
    with pytest.warns(UserWarning, match="statistics .* have seen nothing"):
        env.eval().rollout(2)
    env.train().rollout(2)
    env.eval().rollout(2)
    assert not [warning for warning in recwarn if "statistics" in str(warning.message)]


@pytest.mark.parametrize("kind", KINDS)
def test_a_policy_exports_with_its_normalizer(kind):
    log, normalizer = [], dk.NormalizeObservation(clip=1.2)
    roll(dk.make_env(Noisy(kind, log), device="cpu", seed=0, transforms=[normalizer]))
    policy, raw = TensorDictModule(nn.Linear(3, 2), ["observation"], ["action"]), torch.tensor(np.array(log))
    whole = TensorDictSequential(normalizer.to_observation_norm(), policy).select_out_keys("action")
    assert not any(type(module).__module__.startswith("torchrl_devicekit") for module in whole.modules())
    exported = torch.export.export(whole, (), kwargs={"observation": torch.ones_like(raw)}).module()
    expected = policy.module(torch.tensor(standard(np.array(log, float), log)).clamp(-1.2, 1.2).float())
    torch.testing.assert_close(exported(observation=raw), expected, atol=5e-4 if kind == "timestamps" else 1e-4, rtol=0)


@pytest.mark.parametrize("side", ["host", "device"])
def test_the_stock_form_stands_in_for_it_in_an_env(accelerator, side):
    normalizer = dk.NormalizeObservation(["observation"], ["scaled"], clip=1)
    training = dk.make_env(Pays(), transforms=[normalizer])
    roll(training)
    frozen, expected = normalizer.to_observation_norm(), roll(training.eval())
    roll(training.train(), steps=3)
    env = dk.make_env(Pays(), transforms=[frozen]) if side == "host" else dk.make_env(Pays()).append_transform(frozen)
    check_env_specs(env)
    torch.testing.assert_close(roll(env)["scaled"].cpu(), expected["scaled"].cpu(), atol=1e-5, rtol=0)


class Wrapped(nn.Module):
    def __init__(self, normalizer):
        super().__init__()
        self.normalizer = normalizer

    def forward(self, observation):
        return self.normalizer(TensorDict(observation=observation))["observation"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "trace",
    [
        torch.export.export,
        lambda *given: torch.export.export(*given, strict=True),
        pytest.param(lambda *given: torch.jit.trace(*given), marks=needs_torchscript),
        lambda module, given: make_fx(module)(*given),
    ],
)
def test_tracing_the_normalizer_itself_is_an_error_that_names_the_remedy(trace):
    with pytest.raises(Exception, match="to_observation_norm"):
        trace(Wrapped(fitted()), (torch.ones(1),))


def test_a_compiled_network_runs_it_as_it_is():
    compiled = torch.compile(Wrapped(fitted()), backend="eager")
    for state in STATES[:2]:
        np.testing.assert_allclose(compiled(state), standard(state.numpy(), STATES[:-1].numpy()), rtol=1e-6)


def test_stored_data_is_normalised_by_one_set_of_statistics(accelerator):
    expected = torch.tensor(standard(STATES.numpy(), STATES[:-1].numpy())).float()
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(10, device=accelerator), transform=fitted())
    buffer.extend(offline().float())
    for data in (
        dk.NormalizeObservation()(offline()),
        fitted()(offline()),
        *(buffer[torch.arange(10)].cpu() for _ in range(2)),
    ):
        torch.testing.assert_close(data["observation"], expected[:-1])
        torch.testing.assert_close(data["next", "observation"], expected[1:])


@pytest.mark.parametrize("given", ["at_once", "appended", "inserted"])
def test_a_replay_buffer_freezes_it_until_it_is_told_to_train(given):
    normalizer = fitted().train()
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(10), transform=normalizer if given == "at_once" else None)
    if given != "at_once":
        buffer.append_transform(normalizer) if given == "appended" else buffer.insert_transform(0, normalizer)
    buffer.extend(offline())
    expected = torch.tensor(standard(STATES.numpy(), STATES[:-1].numpy())).float()
    torch.testing.assert_close(buffer[torch.arange(3)]["next", "observation"], expected[1:4])
    normalizer.train()
    buffer[torch.arange(3)]
    torch.testing.assert_close(normalizer.mean(), torch.cat([STATES[:-1], STATES[:3]]).mean(0))


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("next_first", [False, True])
def test_next_is_normalised_once_for_a_caller_who_passes_it_too(lazy, next_first):
    normalizer, data = fitted(), lazy_stack(list(offline())) if lazy else offline()
    for part in (data["next"], data) if next_first else (data, data["next"]):
        normalizer(part)
    expected = torch.tensor(standard(STATES.numpy(), STATES[:-1].numpy())).float()
    torch.testing.assert_close([data["observation"], data["next", "observation"]], [expected[:-1], expected[1:]])


def test_a_tensor_that_is_filled_anew_is_normalised_anew():
    normalizer = fitted()
    data = normalizer(offline())
    expected = data["next", "observation"].clone()
    torch.testing.assert_close(normalizer(data.update_(offline())["next"])["observation"], expected)


@pytest.mark.parametrize("order", [1, -1])
def test_a_next_key_that_another_normalizer_of_the_chain_names_is_left_to_it(order):
    other = dk.NormalizeObservation([("next", "observation")])
    data = Compose(*[dk.NormalizeObservation(), other][::order])(offline())
    torch.testing.assert_close(data["next", "observation"], data["observation"])
    assert other.mean().item() == 55


def test_a_next_key_that_is_named_keeps_statistics_of_its_own():
    normalizer = dk.NormalizeObservation(["observation", ("next", "observation")])
    data = normalizer(offline())
    torch.testing.assert_close(data["next", "observation"], data["observation"])
    assert normalizer.state_dict()["next.observation.count"].item() == 10


@pytest.mark.filterwarnings("ignore:No target network updater")
def test_a_normalizer_inside_a_network_is_applied_once_to_each_state():
    head = QValueActor(nn.Linear(1, 2), spec=OneHot(2))
    data = offline().update({"action": torch.eye(2)[[0, 1] * 5], ("next", "reward"): torch.ones(10, 1)})
    data["next", "done"] = data["next", "terminated"] = torch.zeros(10, 1, dtype=torch.bool)
    network = TensorDictSequential(fitted(), head)
    assert torch.equal(network(data.clone())["next", "observation"], STATES[1:])
    inside = DQNLoss(network, action_space="one-hot")(data.clone())["loss"]
    torch.testing.assert_close(inside, DQNLoss(head, action_space="one-hot")(fitted()(data))["loss"])


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.normalize = fitted()
        self.buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(10), transform=self.normalize)

    def forward(self, data):
        return self.normalize(data)

    def encode(self, data):
        return self.normalize(data)

    def encode_lazily(self, data):
        return next(self.normalize(part) for part in [data])

    def sample(self):
        return self.buffer[torch.arange(10)]


@pytest.mark.parametrize("method", ["__call__", "encode", "encode_lazily"])
def test_a_network_leaves_next_alone_whatever_its_method_is_called(method):
    data = getattr(Agent(), method)(offline())
    assert torch.equal(data["observation"], fitted()(offline())["observation"])
    assert torch.equal(data["next", "observation"], STATES[1:])


def test_a_buffer_normalises_next_for_a_module_that_holds_its_normalizer():
    agent = Agent()
    agent.buffer.extend(offline())
    assert torch.equal(agent.sample()["next", "observation"], fitted()(offline())["next", "observation"])


def test_a_group_of_entries_is_refused_with_its_fix():
    with pytest.raises(dk.DeviceKitError, match=r"'observation' is a TensorDict, expected a tensor.*in_keys"):
        dk.NormalizeObservation()(TensorDict({("observation", "goal"): torch.ones(2)}))


def test_a_frozen_clone_follows_the_keys_that_a_loaded_state_brings_back():
    source = dk.make_env(Masked(), device="cpu", transforms=[dk.NormalizeObservation(["action_mask", "observation"])])
    roll(source)
    normalizer = dk.NormalizeObservation()
    envs = [dk.make_env(Masked(), device="cpu", transforms=[part]) for part in (normalizer, normalizer.clone().eval())]
    for env in envs:
        roll(env)
    envs[0].load_state_dict(source.state_dict())
    assert_same(roll(envs[1]), roll(source.eval()))


def test_statistics_load_into_a_normalizer_that_has_no_env():
    source, alone = dk.NormalizeObservation(["action_mask"]), dk.NormalizeObservation()
    roll(dk.make_env(Masked(), device="cpu", transforms=[source]))
    alone.load_state_dict(copy.deepcopy(source.state_dict()))
    assert torch.equal(alone.mean("action_mask"), source.mean())


@pytest.mark.parametrize("num_envs", [None, 2])
def test_init_stats_gathers_a_random_rollout_even_when_frozen(mps, num_envs):
    def build():
        return dk.make_env("Pendulum-v1", normalize_obs=True, num_envs=num_envs, seed=0)

    env, expected = build().eval(), build().cpu()
    torch.manual_seed(0)
    env.transform[0].init_stats(num_iter=50, reduce_dim=0, cat_dim=0)
    torch.manual_seed(0)
    expected.rollout(50 // (num_envs or 1))
    assert env.transform[0].moments["observation"].count == 50 + (num_envs or 1)
    torch.testing.assert_close(env.transform[0].mean(), expected.transform[0].mean())
    assert not env.transform[0].training and env.rollout(2)["observation"].isfinite().all()


def test_init_stats_explains_what_it_cannot_do():
    with pytest.raises(dk.DeviceKitError, match="has no env"):
        dk.NormalizeObservation().init_stats(10)
    env = dk.make_env("Pendulum-v1", normalize_obs=True)
    with pytest.raises(dk.DeviceKitError, match="each element has statistics of its own"):
        env.transform[0].init_stats(10, reduce_dim=[-1, -2, -4], cat_dim=-4, keep_dims=[-1, -2])
