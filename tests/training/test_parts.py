"""A checkpoint takes objects, and ``into=`` restores them."""

import random
import threading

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


def test_tensors_are_restored_in_place(accelerator, path):
    def build(value):
        alpha = torch.full((1,), value, device=accelerator, requires_grad=True)
        return {"alpha": alpha, "table": TensorDict({("a", "b"): torch.tensor(value)})}

    dk.checkpoint.save(path, build(1.0), **FORMAT)
    dk.checkpoint.load(path, into=(fresh := build(2.0)), **FORMAT)
    assert fresh["alpha"].item() == fresh["table"]["a", "b"].item() == 1


def build_filling_run():
    env = dk.make_env("Pendulum-v1", device="cpu", normalize_obs=True, seed=0, max_steps=3)
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(50))
    options = {"frames_per_batch": 4, "total_frames": 12, "replay_buffer": buffer, "resumable": True}
    return {"buffer": buffer, "collector": dk.make_collector(env, None, **options), "generators": GlobalRNGState()}


@pytest.mark.parametrize("moment", ["hook", "pause"])
def test_a_collector_and_its_buffer_resume_from_a_hook_or_a_pause(moment, path):
    first, second, collected = build_filling_run(), build_filling_run(), threading.Event()

    def hook(batch):
        if moment == "hook" and not collected.is_set():
            dk.checkpoint.save(path, first, **FORMAT)
        collected.set()

    first["collector"].post_collect_hook = hook
    first["collector"].start()
    collected.wait()
    if moment == "pause":
        with first["collector"].pause():
            dk.checkpoint.save(path, first, **FORMAT)
    first["collector"]._thread.join()
    dk.checkpoint.load(path, into=second, **FORMAT)
    list(second["collector"])
    assert len(second["buffer"]) == 12 and (second["buffer"][:] == first["buffer"][:]).all()


def test_a_save_that_interrupts_a_write_to_the_buffer_keeps_the_last_file(path):
    def save_and_write(*arguments, **options):  # As a signal handler may, once the new rows have been counted.
        with pytest.raises(dk.DeviceKitError, match=r"\['buffer'\].*StopOnSignal"):
            dk.checkpoint.save(path, {"buffer": buffer}, **FORMAT)
        write(*arguments, **options)

    (buffer := TensorDictReplayBuffer(storage=LazyTensorStorage(9))).extend(
        rows := TensorDict(a=torch.ones(1), batch_size=1)
    )
    dk.checkpoint.save(path, {"buffer": buffer}, **FORMAT)
    write, buffer.storage.set = buffer.storage.set, save_and_write
    buffer.extend(rows)
    dk.checkpoint.load(path, into={"buffer": (fresh := TensorDictReplayBuffer(storage=LazyTensorStorage(9)))}, **FORMAT)
    assert (len(buffer), len(fresh)) == (2, 1)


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
        ({"nets": [nn.Linear(2, 1)]}, r"\['nets'\]\[0\] of the checkpoint .* does not fit"),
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


def test_a_lazy_module_keeps_no_other_from_being_put_back(path):
    dk.checkpoint.save(path, {"nets": [nn.Linear(3, 1) for _ in range(3)]}, **FORMAT)
    nets = [nn.LazyLinear(1), nn.Linear(3, 1), nn.Linear(2, 1)]
    before = nets[1].weight.clone()
    with pytest.raises(dk.DeviceKitError, match=r"\['nets'\]\[2\]"):
        dk.checkpoint.load(path, into={"nets": nets}, **FORMAT)
    assert torch.equal(nets[1].weight, before)


def test_into_must_be_a_dict(path):
    dk.checkpoint.save(path, {}, **FORMAT)
    with pytest.raises(dk.DeviceKitError, match="into is a TensorDictModule"):
        dk.checkpoint.load(path, into=TensorDictModule(nn.Identity(), ["a"], ["b"]), **FORMAT)
