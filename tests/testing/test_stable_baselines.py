"""Code that knows nothing of TorchRL runs under the simulated device too."""

import pytest
import torch
from stable_baselines3 import PPO, SAC

pytestmark = pytest.mark.filterwarnings("ignore:You are trying to run PPO on the GPU")


def train(algorithm, env, device, steps, **options):
    model = algorithm("MlpPolicy", env, device=device, seed=0, batch_size=16, **options).learn(steps)
    assert model.device.type == device
    return [parameter.detach().cpu() for parameter in model.policy.parameters()]


def test_ppo_gives_the_weights_of_the_cpu(simulation):
    weights = [train(PPO, "Pendulum-v1", device, 32, n_steps=32, n_epochs=2) for device in (simulation.kind, "cpu")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def train_sac(device):
    return train(SAC, "HalfCheetah-v5", device, 20, learning_starts=16, buffer_size=20)


@pytest.mark.parametrize("simulation", ["cuda"], indirect=True)
def test_sac_gives_the_weights_of_the_cpu_on_cuda(simulation):
    torch.testing.assert_close(train_sac("cuda"), train_sac("cpu"), rtol=0, atol=0)


@pytest.mark.parametrize("simulation", ["mps"], indirect=True)
def test_sac_stops_where_it_sends_float64_observations_to_mps(simulation):
    with pytest.raises(TypeError, match="Cannot convert a MPS Tensor to float64") as caught:
        train_sac("mps")
    assert "obs_as_tensor" in [entry.name for entry in caught.traceback]
