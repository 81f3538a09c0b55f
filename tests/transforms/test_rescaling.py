"""Normalisers pass gradients, and frozen ones compute on the device without a wait."""

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl.envs import Compose

import torchrl_devicekit as dk
from tests.transforms.test_exact_state import Clock


@pytest.mark.parametrize("training", [True, False])
def test_a_gradient_passes_through_a_network_with_the_statistics_as_constants(accelerator, training):
    normalizer, seen = dk.NormalizeObservation(["features"], clip=1), torch.randn(50, 3)
    normalizer(TensorDict(features=seen, batch_size=[50])).clear()
    network = TensorDictSequential(TensorDictModule(lambda x: 2 * x, ["observation"], ["features"]), normalizer)
    raw = seen[:9].to(accelerator).requires_grad_()
    found = network.train(training)(TensorDict(observation=raw, batch_size=[9]))["features"]
    found.sum().backward()
    expected = (2 * seen[:9] - normalizer.mean()) / normalizer.std()
    torch.testing.assert_close(found.detach().cpu(), expected.clamp(-1, 1).float())
    torch.testing.assert_close(raw.grad.cpu(), (2 / normalizer.std() * (expected.abs() < 1)).float())


def test_gradients_pass_through_both_normalizers_in_a_differentiable_env():
    class Steered(Clock):
        def _step(self, tensordict):
            outputs = super()._step(tensordict)
            return outputs.update({"reward": 3 * tensordict["action"], "time": outputs["time"] + tensordict["action"]})

    seen, paid = dk.NormalizeObservation(["time"], ["scaled"]), dk.NormalizeReward(clip=None)
    env = dk.make_env(Steered(), device="cpu", transforms=[seen, paid])
    action = torch.full((1,), 0.5, requires_grad=True)
    data = env.step(env.reset().set("action", action))["next"]
    for output, slope in ((data["scaled"][0], 1 / seen.std()[:1]), (data["reward"], 3 / paid.std())):
        (gradient,) = torch.autograd.grad(output, action, retain_graph=True)
        torch.testing.assert_close(gradient, slope.float(), rtol=1e-4, atol=0)


def test_a_frozen_normalizer_runs_under_vmap():
    normalizer, raw = dk.NormalizeObservation(), torch.randn(5, 3)
    expected = normalizer(TensorDict(observation=raw, batch_size=[5]))["observation"]
    found = torch.vmap(lambda row: normalizer.eval()(TensorDict(observation=row))["observation"])(raw)
    torch.testing.assert_close(found, expected)


def test_frozen_clones_follow_the_env_and_take_a_buffer_s_samples_without_a_wait(mps):
    seen, paid = (
        dk.NormalizeObservation(["observation"], ["scaled"]),
        dk.NormalizeReward(in_keys=["reward"], out_keys=["paid"]),
    )
    env = dk.make_env("Pendulum-v1", transforms=[seen, paid], seed=0)
    followers = Compose(seen.clone().eval(), paid.clone())
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(40, device="mps"), transform=followers)
    for _ in range(2):
        buffer.extend(env.rollout(20))
        raw = buffer.storage[:8].clone()
        for uploads in (2, 0):  # Only statistics that have changed are uploaded.
            sample = raw.clone()
            mps.reset_counts()
            followers(sample)
            assert (mps.counts.waits, mps.counts.uploads) == (0, uploads)
        sample = buffer.sample(8).cpu()
        for part in (sample, sample["next"]):
            torch.testing.assert_close(part["scaled"], ((part["observation"] - seen.mean()) / seen.std()).float())
        torch.testing.assert_close(sample["next", "paid"], (sample["next", "reward"] / paid.std()).float())


@pytest.mark.parametrize(
    "values",
    [
        1e6 + torch.arange(9.0) ** 2 / 16,  # The mean is no float32.
        2**40 + torch.arange(9) ** 2,
        torch.arange(9, dtype=torch.uint8),
        3e38 * torch.linspace(-1, 0.5, 9),
    ],
    ids=["far from zero", "wide integers", "bytes", "huge"],
)
def test_the_device_s_result_is_the_host_s_for_hard_values(accelerator, values):
    normalizer, wide = dk.NormalizeObservation(), values.double().numpy() - values[0].item()
    normalizer(TensorDict(observation=values, batch_size=[9]))
    found = normalizer.eval()(TensorDict(observation=values.to(accelerator), batch_size=[9]))["observation"]
    assert found.device == accelerator and found.dtype == torch.float32
    np.testing.assert_allclose(found.cpu(), (wide - wide.mean()) / wide.std(), atol=1e-6)
