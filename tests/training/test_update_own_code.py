"""``dk.Update`` with losses of the user's own: what is recorded, and what is noticed and runs plainly."""

import copy
import ctypes
import itertools
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torch.utils.checkpoint import checkpoint
from torchrl.envs import ExplorationType, exploration_type, set_exploration_type

import torchrl_devicekit as dk
from tests.training.losses import compare, sgd, weights

pytestmark = pytest.mark.filterwarnings("error:The update")
on_cuda = pytest.mark.parametrize("accelerator", ["cuda"], indirect=True)


@dataclass(slots=True)
class Settings:
    scale: float = 1.0


class Slotted:
    __slots__ = ("scale",)


class Loss(nn.Module):
    """Counts its calls, draws noise, and lets ``function(self, errors, batch)`` make the loss."""

    def __init__(self, function):
        super().__init__()
        self.function, self.weight, self.unused = function, nn.Parameter(torch.ones(3)), nn.Parameter(torch.ones(1))
        self.calls, self.settings, self.array = nn.Buffer(torch.zeros(())), Settings(), np.ones(3)
        self.table, self.used, self.spare, self.slotted = {"a": [1], "b": 2}, [1, 2], [], Slotted()
        self.square = torch.arange(4.0).view(2, 2)

    def forward(self, batch):
        self.calls += 1
        errors = (self.weight - batch["x"] + 0.1 * torch.randn_like(self.weight)).square()
        return TensorDict(loss=self.function(self, errors, batch).mean(), details={"errors": errors})


def train(function, device="cpu", between=lambda loss: None):
    """The data change sign at the fifth call, and ``between`` runs before it."""

    def scenario(kind):
        loss = Loss(function).to(device)
        update, seen = kind(loss, torch.optim.AdamW(loss.parameters(), 0.1), record=True), []
        for step, value in enumerate((1.0, 2.0, 3.0, 4.0, -1.0, 2.0, -3.0, -2.0, -4.0)):
            if step == 4:
                between(loss)
            batch = TensorDict(x=value * torch.arange(12.0, device=device).view(4, 3) / 9, batch_size=[4])
            seen += [update(batch), batch]
            torch.rand(1)  # As sampling from a buffer does.
        return update, weights(loss), [data.cpu().to_dict() for data in seen], torch.rand(1, device=device).cpu()

    return scenario


def branch(self, errors, batch):
    return errors if batch["x"].mean() > 0 else 3 * errors


def fill_a_literal(self, errors, batch):
    total = torch.tensor([1.0, 2.0, 3.0], device=errors.device)
    total[1:] += batch["x"][0, 1:]
    return errors * total / total.clone().unsqueeze_(0).sum()


def write_entries(self, errors, batch):
    batch["x"], batch["error"] = batch["x"] + 1, errors.detach()
    return errors


def guard_an_index(self, errors, batch):
    index = batch["x"][1:, 0].sign().long()
    return errors.index_select(0, index) if (index >= 0).all() else errors


def reseed(self, errors, batch):
    torch.manual_seed(3)
    return errors


RECORDED = {
    "a branch": branch,
    "two branches": lambda self, errors, batch: branch(self, errors if errors.sum() > 0 else -errors, batch),
    "a number that is read": lambda self, errors, batch: errors * batch["x"][0, 1].sign().item(),
    "a literal that is changed": fill_a_literal,
    "entries that are written": write_entries,
    "an index": lambda self, errors, batch: errors[batch["x"][:, 0].argsort()[:2]],
    "a branch that guards an index": guard_an_index,
    "a gradient penalty": lambda self, errors, _: torch.autograd.grad(errors.sum(), self.weight, create_graph=True)[0],
}
PLAIN = {
    "aten.index": lambda self, errors, batch: errors[batch["x"] < 1],
    "aten.nonzero": lambda self, errors, batch: errors * len((batch["x"] < 1).nonzero()),
    "aten.equal": lambda self, errors, batch: errors * torch.equal(batch["x"], batch["x"].abs()),
    "tolist()": lambda self, errors, batch: errors * batch["x"].sign().tolist()[0][1],
    "numpy()": lambda self, errors, batch: errors * float(batch["x"].sign().numpy()[0, 1]),
    "tensor()": lambda self, errors, batch: errors * torch.tensor([batch["x"].sign()[0, 1]]),
    "own memory": lambda self, errors, batch: errors * batch["x"].mul_(2),
    "reshapes": lambda self, errors, batch: errors * batch["x"].unsqueeze_(-1).mean(),
    "removes entries": lambda self, errors, batch: errors * batch.pop("x"),
    "generator of its own": lambda self, errors, _: errors * torch.rand(1, generator=torch.Generator().manual_seed(0)),
    "sets the random": lambda self, errors, batch: checkpoint(nn.Dropout(), errors, use_reentrant=False),
    "calls cond": lambda self, errors, batch: torch.cond(batch["x"].mean() > 0, torch.sin, torch.cos, (errors,)),
    "not dense": lambda self, errors, batch: batch["x"].to_sparse().t() @ errors,
    "keep changing": lambda self, errors, batch: errors * (self.table["a"].append(1) or len(self.table["a"])),
}


@pytest.mark.parametrize("name", RECORDED)
def test_what_is_recorded(name):
    assert compare(train(RECORDED[name])).mode == "traced"


@pytest.mark.parametrize("reason", PLAIN)
def test_what_runs_plainly(reason):
    update = compare(train(PLAIN[reason]))
    assert update.mode == "plain" and reason in update.reason


def test_a_branch_goes_both_ways_on_a_device(accelerator):
    assert compare(train(branch, accelerator), tolerance=1e-5).mode != "plain"


@pytest.mark.parametrize(
    "change",
    [
        lambda loss: setattr(loss.settings, "scale", 2.0),
        lambda loss: loss.array.fill(2),
        lambda loss: loss.table["a"].insert(0, 2),
        lambda loss: loss.table.update(c=loss.table.pop("b")),
        lambda loss: loss.spare.append(loss.used.pop()),
        lambda loss: setattr(loss.slotted, "scale", 2.0),
        lambda loss: loss.square.t_(),
        lambda loss: setattr(loss, "function", branch),
    ],
)
def test_a_change_to_what_a_module_holds_counts(change):
    def function(self, errors, batch):
        scale = self.table["a"][0] * self.table.get("b", 1) * sum(self.used) * getattr(self.slotted, "scale", 1)
        return errors * self.settings.scale * scale * torch.from_numpy(self.array) * self.square[0, 1]

    assert compare(train(function, between=change)).mode == "traced"


def test_a_weight_that_moves_on_a_device_counts(accelerator):
    def move(loss):
        loss.weight.data = loss.weight.data + 1

    assert compare(train(lambda self, errors, batch: errors, accelerator, move), tolerance=1e-5).mode != "plain"


def test_a_string_that_the_loss_replaces_is_replaced_at_every_call():
    loss = Loss(lambda self, errors, batch: (batch.set_non_tensor("stage", "used"), errors)[1])
    update = dk.Update(loss, sgd(loss), record=True)
    batches = [TensorDict(x=torch.ones(3), stage="new") for _ in range(4)]
    for batch in batches:
        update(batch)
    assert [batch["stage"] for batch in batches] == ["used"] * 4


def test_results_that_hold_a_string_can_be_indexed():
    loss = TensorDictModule(nn.Linear(3, 1), ["x"], ["loss"])
    update = dk.Update(loss, sgd(loss))
    for _ in range(4):
        results = update(TensorDict(x=torch.ones(1, 3), task="reach", batch_size=[1]))
        assert results.get("task").batch_size == (1,) and results[0]["task"] == "reach"
    assert update.reason == "the loss is recorded"


def test_the_exploration_type_counts():
    def scenario(kind):
        loss = Loss(lambda self, errors, batch: errors * (2 if exploration_type() is ExplorationType.MEAN else 1))
        update = kind(loss, sgd(loss), record=True)
        for step in range(5):
            with set_exploration_type(ExplorationType.MEAN) if step > 2 else nullcontext():
                update(TensorDict(x=torch.zeros(3)))
        return update, weights(loss)

    assert compare(scenario).mode == "traced"


def count_outside(wrap):
    counter = itertools.count()
    return lambda self, errors, batch: errors * wrap(1 + next(counter) * 1e-6)


@pytest.mark.parametrize("make", [lambda: count_outside(float), lambda: count_outside(torch.tensor), lambda: reseed])
def test_a_record_that_differs_from_a_plain_call_is_given_up(make):
    with pytest.warns(UserWarning, match="runs plainly, because the record was given up") as caught:
        assert compare(lambda kind: train(make())(kind)).mode == "plain"
    assert len(caught) == 1


def test_a_kernel_that_is_no_operator_is_found_by_the_first_replay():
    def past_the_recorder(self, errors, batch):
        hidden = torch.zeros(3)
        ctypes.memset(hidden.data_ptr(), 64, 12)  # A Triton kernel too writes straight to memory.
        return errors * hidden

    with pytest.warns(UserWarning, match="results differ"):
        assert compare(train(past_the_recorder)).mode == "plain"


def test_an_error_is_that_of_the_plain_call_and_the_update_goes_on():
    def scenario(kind):
        loss = Loss(lambda self, errors, batch: errors.gather(0, batch["index"]))
        update = kind(loss, sgd(loss), record=True)
        for index in (0, 1, 2, 7, 1, 2):
            with pytest.raises(RuntimeError, match="index 7 is out of bounds") if index == 7 else nullcontext():
                update(TensorDict(x=torch.zeros(3), index=torch.tensor([index])))
        return update, weights(loss)

    assert compare(scenario).mode == "traced"


def test_a_copy_trains_its_own_weights():
    def scenario(kind):
        update = kind(loss := Loss(branch), sgd(loss), record=True)
        for step in range(6):
            if step == 3 and kind is dk.Update:
                update = copy.deepcopy(update)
            update(TensorDict(x=torch.ones(3)))
        return update, weights(getattr(update, "loss", loss))

    assert compare(scenario).mode == "traced"


class Tempered(nn.Identity):
    pass


def temper(x):
    return x


@pytest.mark.parametrize("code", [Tempered(), temper, torch.vmap(temper)])
def test_code_of_one_s_own_runs_plainly_unless_asked(code):
    loss = TensorDictSequential(
        TensorDictModule(nn.Linear(3, 3), ["x"], ["y"]),
        TensorDictModule(code, ["y"], ["y"]),
        TensorDictModule(nn.MSELoss(), ["x", "y"], ["loss"]),
    )
    update, modes = dk.Update(loss, sgd(loss)), []
    update(TensorDict(x=torch.ones(2, 3)))
    assert "emper" in update.reason
    for update.record in ("auto", True, False):
        update(TensorDict(x=torch.ones(2, 3)))
        modes.append(update.mode)
    assert modes == ["plain", "traced", "plain"]


@on_cuda
def test_a_cuda_graph_is_one_launch_however_long_the_loss(accelerator):
    def count_launches(repeats):
        loss = Loss(lambda self, errors, batch: sum(errors.sin() for _ in range(repeats))).to(accelerator)
        update, batch = dk.Update(loss, sgd(loss), record=True), TensorDict(x=torch.ones(3, device=accelerator))
        for _ in range(3):
            update(batch)
        before = simulation.counts.operators, simulation.counts.waits
        update(batch)
        return simulation.counts.operators - before[0], simulation.counts.waits - before[1]

    if (simulation := dk.testing.active()) is None:
        pytest.skip("Only a simulated device counts its launches.")
    launches, waits = count_launches(1)
    assert (launches, 0) == count_launches(10) and waits == 0


@on_cuda
def test_a_tensor_on_the_host_keeps_the_record_out_of_a_cuda_graph(accelerator):
    def scenario(kind):
        scale = torch.tensor(1.0)
        return train(lambda self, errors, batch: errors * scale, accelerator, lambda loss: scale.add_(1))(kind)

    update = compare(scenario, tolerance=1e-5)
    assert update.mode == "traced" and "with a tensor on cpu" in update.reason


@on_cuda
def test_a_failed_capture_leaves_the_record_and_the_device_usable(accelerator):
    def function(self, errors, batch):  # inv waits for the device, to see whether the matrix was singular.
        return errors * torch.linalg.inv(torch.diag(1 + batch["x"][0].abs()))[0, 0]

    with pytest.warns(UserWarning, match="CUDA graph was given up"):
        assert compare(train(function, accelerator), tolerance=1e-5).mode == "traced"


@on_cuda
def test_a_cuda_graph_that_differs_from_the_record_is_given_up(accelerator, monkeypatch):
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: None)
    with pytest.warns(UserWarning, match="CUDA graph was given up: its results differ"):
        assert compare(train(lambda self, errors, batch: errors, accelerator), tolerance=1e-5).mode == "traced"
