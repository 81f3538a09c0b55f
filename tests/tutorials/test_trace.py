"""``--trace`` gives the gradients of ``backward()``, on data and weights that the trace has never seen."""

import inspect
from functools import partial

import pytest
import torch
from tensordict import TensorDict
from torchrl.objectives import ClipPPOLoss

import torchrl_devicekit as dk
from tests.tutorials.running import on_device
from tutorials import ppo_mps, sac


def build_ppo(device):
    """The loss, its function for gradients, a maker of minibatches, and the norm that gradients are clipped to."""
    env = ppo_mps.build_env(device, 0)
    loss = ClipPPOLoss(*ppo_mps.build_networks(env, (8, 8)), functional=False).to(device)  # With an entropy bonus.

    def draw(size):
        data = {key: torch.randn(size, 1) for key in ("advantage", "value_target")}
        data |= {"observation": torch.randn(size, 9), "action": torch.randn(size, 1).tanh()}
        return TensorDict({**data, "action_log_prob": -torch.rand(size)}, [size]).to(device)

    return loss, partial(ppo_mps.compute_gradients, loss, list(loss.parameters()), 0.1), draw, 0.1


def build_sac(device):
    options = sac.Options(device=device, hidden=(8, 8))
    env = sac.build_env(options, dk.NormalizeObservation(["observation"], ["normalized"]), 0)
    _, loss = sac.build_loss(env, options)
    sac.SoftUpdate(loss, tau=options.tau)

    def draw(size):
        ended = torch.rand(size, 1) < 0.3
        after = {"normalized": torch.randn(size, 17), "reward": torch.randn(size, 1), "done": ended}
        data = {"normalized": torch.randn(size, 17), "action": torch.randn(size, 6).tanh()}
        return TensorDict({**data, "next": {**after, "terminated": ended.clone()}}, [size]).to(device)

    return loss, partial(sac.compute_gradients, loss, list(loss.parameters())), draw, float("inf")


@pytest.mark.parametrize("device", ["cpu", "mps"])
@pytest.mark.parametrize("build", [build_ppo, build_sac])
def test_traced_gradients_equal_those_of_backward(build, device):
    with on_device(device):
        torch.manual_seed(0)
        loss, plain, draw, max_norm = build(device)
        traced, parameters = sac.trace(plain), [*loss.parameters()]
        for seed in range(2):
            for name, tensor in loss.state_dict().items():  # The targets and the temperature too.
                if name.endswith(("weight", "bias", "log_alpha")):
                    tensor.add_(0.1 * torch.randn_like(tensor))
            minibatch = draw(16)
            torch.manual_seed(seed)
            loss.zero_grad()
            sum(term for key, term in loss(minibatch.copy()).items() if key.startswith("loss_")).backward()
            torch.nn.utils.clip_grad_norm_(parameters, max_norm)
            for function in (traced, plain):
                torch.manual_seed(seed)
                gradients = function(minibatch.copy())
                torch.testing.assert_close([g.cpu() for g in gradients], [p.grad.cpu() for p in parameters])
                assert all(gradient.is_contiguous() for gradient in gradients)


def test_each_size_is_recorded_once_and_recording_draws_no_number():
    sizes = []
    traced = sac.trace(lambda data: sizes.append(len(data)) or [data["a"] + torch.rand(len(data))])
    for size in (4, 2, 4):
        torch.manual_seed(0)
        [found] = traced(TensorDict({"a": torch.zeros(size)}, [size], device="cpu"))
        torch.manual_seed(0)
        assert torch.equal(found, torch.rand(size))
    assert sizes == [4, 2]


def test_a_minibatch_s_keys_may_come_in_any_order():
    traced = sac.trace(lambda data: [data["a"] - data["b"]])
    first = TensorDict({"a": torch.ones(1), "b": torch.zeros(1)}, [1], device="cpu")
    second = TensorDict({"b": torch.ones(1), "a": torch.zeros(1)}, [1], device="cpu")
    assert [traced(data)[0].item() for data in (first, second)] == [1, -1]


@pytest.mark.parametrize("name", ["trace", "Generators"])
def test_both_tutorials_hold_the_same_recipe(name):
    """Each is one file that users copy, so neither imports the other."""
    assert inspect.getsource(getattr(ppo_mps, name)) == inspect.getsource(getattr(sac, name))
