"""A checkpoint takes objects, and ``into=`` restores them."""

import random

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.checkpoint import GlobalRNGState
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl.modules import QValueActor
from torchrl.objectives import DQNLoss, HardUpdate

import torchrl_devicekit as dk
from tests.tutorials.running import assert_equal, on_device

FORMAT = {"kind": "mine", "version": 1}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.pt"


def build_run(device, seed=0):
    """DQN's objects, in nested containers, and a function that takes a step and returns the loss."""
    torch.manual_seed(seed)
    env = dk.make_env("CartPole-v1", device=device, normalize_obs=True, seed=seed)
    policy = QValueActor(nn.Linear(4, 2), spec=env.action_spec).to(env.device)
    loss = DQNLoss(policy, action_space=env.action_spec).to(env.device)
    optimizer, targets = torch.optim.Adam(loss.parameters(), 0.1), HardUpdate(loss, value_network_update_interval=3)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(300_000, device=env.device))
    collector = dk.make_collector(env, policy, frames_per_batch=15, resumable=True)

    def step():
        buffer.extend(collector.next())
        (value := loss(buffer.sample(16))["loss"]).backward()
        optimizer.step(), optimizer.zero_grad(), schedule.step(), targets.step()
        return value.item(), np.random.rand(), random.random()

    learner = {"loss": loss, "targets": targets, "optimizers": [optimizer, schedule], "unused": None}
    return {"generators": GlobalRNGState(), "learner": learner, "buffer": buffer, "collector": collector}, step


@pytest.mark.one_device
def test_a_run_resumes_bit_for_bit_from_a_small_file(accelerator, path):
    parts, step = build_run(accelerator)
    step(), step()
    dk.checkpoint.save(path, parts, **FORMAT)
    unbroken = [step() for _ in range(3)]
    parts, step = build_run(accelerator, seed=1)
    dk.checkpoint.load(path, into=parts, **FORMAT)
    assert [step() for _ in range(3)] == unbroken
    assert path.stat().st_size < 100_000 and torch.load(path, weights_only=True)["kind"] == "mine"


@pytest.mark.parametrize("first, second", [("cpu", "mps"), ("cuda", "cpu"), ("mps", "cuda")])
def test_a_run_goes_on_on_another_device(first, second, path):
    with on_device(first):
        parts, step = build_run(first)
        step()
        dk.checkpoint.save(path, parts, **FORMAT)
    assert f"torch_{first}" in torch.load(path, weights_only=True)["generators"]
    with on_device(second):
        parts, step = build_run(second)
        dk.checkpoint.load(path, into=parts, **FORMAT)
        assert parts["buffer"].sample(4)["observation"].device.type == second
        step()
        assert len(parts["buffer"]) == 30


def test_the_generators_of_further_gpus_are_left_out(path):
    with on_device("cuda"):
        torch.ones(1, device="cuda")
        state = GlobalRNGState().state_dict()
        dk.checkpoint.save(path, {"generators": state | {"torch_cuda": state["torch_cuda"] * 9}}, **FORMAT)
        expected = torch.rand(2, device="cuda")
        dk.checkpoint.load(path, into={"generators": GlobalRNGState()}, **FORMAT)
        assert torch.equal(torch.rand(2, device="cuda"), expected)


def test_generators_are_restored_last(path):
    class Drawing(nn.Module):
        def load_state_dict(self, state):
            torch.rand(1)

    dk.checkpoint.save(path, parts := {"generators": GlobalRNGState(), "later": [Drawing()]}, **FORMAT)
    expected = torch.rand(1)
    dk.checkpoint.load(path, into=parts, **FORMAT)
    assert torch.rand(1) == expected


def test_single_generators_and_tensors_are_restored_in_place(accelerator, path):
    def build(seed):
        generators = [torch.Generator().manual_seed(seed), np.random.default_rng(seed), random.Random(seed)]
        alpha = torch.full((1,), float(seed), device=accelerator, requires_grad=True)
        return {"generators": generators, "alpha": alpha, "table": TensorDict({("a", "b"): torch.tensor(seed)})}

    def read(parts):
        first, *others = parts["generators"]
        drawn = [torch.rand(1, generator=first).item(), *(each.random() for each in others)]
        return drawn, parts["alpha"].item(), parts["table"]["a", "b"].item()

    dk.checkpoint.save(path, saved := build(1), **FORMAT)
    dk.checkpoint.load(path, into=(fresh := build(2)), **FORMAT)
    assert read(fresh) == read(saved)


def test_an_env_and_an_object_of_the_user_s_are_restored(path):
    class Best:
        score = None

        def state_dict(self):
            return {"score": self.score}

        def load_state_dict(self, state):
            self.score = state["score"]

    saved, fresh = ({"env": dk.make_env("Pendulum-v1", normalize_obs=True), "best": Best()} for _ in range(2))
    saved["env"].rollout(5)
    saved["best"].score = np.float32(2)
    dk.checkpoint.save(path, saved, **FORMAT)
    dk.checkpoint.load(path, into=fresh, **FORMAT)
    assert fresh["best"].score == 2 and torch.equal(*(each["env"].transform[0].mean() for each in (fresh, saved)))


def test_numpy_s_scalars_become_numbers(path):
    state = {"best": np.mean([1.0, 2.0]), "by_seed": {np.int64(3): (np.bool_(True), [np.float32(0.5)])}}
    dk.checkpoint.save(path, state, **FORMAT)
    found = torch.load(path, weights_only=True)
    assert repr((found["best"], found["by_seed"])) == "(1.5, {3: (True, [0.5])})"


def test_an_object_that_cannot_be_saved_is_named(path):
    class Broken:
        def state_dict(self):
            raise NotImplementedError

    with pytest.raises(dk.DeviceKitError, match=r"\['agent'\]\[0\], a Broken.*NotImplementedError"):
        dk.checkpoint.save(path, {"agent": [Broken()]}, **FORMAT)
    assert not list(path.parent.iterdir())


@pytest.mark.parametrize(
    "others, message",
    [
        ({"critic": nn.Linear(3, 1), "nets": [None, nn.Linear(3, 1)]}, r"lacks \['critic'\], \['nets'\]\[1\]"),
        ({"frames": 0}, r"into\['frames'\] is 0.*read it from what load returns"),
        ({"nets": [nn.Linear(2, 1)]}, r"(?s)\['nets'\]\[0\] of the checkpoint .* does not fit.*as they were"),
        ({"alpha": torch.zeros(3)}, r"shape is \(1,\), expected \(3,\)"),
        ({"nets": [GlobalRNGState()]}, "does not fit this GlobalRNGState"),
    ],
)
def test_a_load_that_fails_changes_nothing(others, message, path):
    def read():
        dk.checkpoint.save(path.with_name("now.pt"), parts | {"others": others}, **FORMAT)
        state = torch.load(path.with_name("now.pt"), weights_only=True)
        return state | {"collector": state["collector"]["policy_state_dict"]}

    parts, step = build_run("cpu")
    step(), step()
    dk.checkpoint.save(path, parts | {"nets": [nn.Linear(3, 1)], "frames": 7, "alpha": torch.ones(1)}, **FORMAT)
    parts, step = build_run("cpu", seed=1)
    step()
    unbroken = step()
    parts, step = build_run("cpu", seed=1)
    step()
    before = read()
    with pytest.raises(dk.DeviceKitError, match=message):
        dk.checkpoint.load(path, into=parts | others, **FORMAT)
    assert_equal(read(), before)
    assert step()[0] == unbroken[0]


def test_the_error_names_what_could_not_be_put_back(path):
    dk.checkpoint.save(path, {"lazy": nn.Linear(3, 1), "other": nn.Linear(3, 1)}, **FORMAT)
    with pytest.raises(dk.DeviceKitError, match=r"All but \['lazy'\] are as they were"):
        dk.checkpoint.load(path, into={"lazy": nn.LazyLinear(1), "other": nn.Linear(2, 1)}, **FORMAT)


def test_into_must_be_a_dict(path):
    dk.checkpoint.save(path, {}, **FORMAT)
    with pytest.raises(dk.DeviceKitError, match="into is a TensorDictModule"):
        dk.checkpoint.load(path, into=TensorDictModule(nn.Identity(), ["a"], ["b"]), **FORMAT)
