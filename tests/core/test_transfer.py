"""Copies between the host and a device."""

import pytest
import torch
from tensordict import TensorDict, lazy_stack

from tests.runs import assert_on, assert_same
from torchrl_devicekit import DeviceKitError
from torchrl_devicekit.core.transfer import UploadCache, move, move_tensordict

CPU = torch.device("cpu")


def test_a_tensordict_of_any_kind_goes_there_and_back(accelerator):
    grid = torch.arange(24.0).reshape(2, 3, 4)
    source = TensorDict(
        {"gapped": grid[:, ::2, 1:], "none": grid[:, :0], "inner": TensorDict(flag=grid > 5, batch_size=[2, 3])},
        [2],
        names=["env"],
    )
    source["text"] = "hello"
    source["lazy"] = lazy_stack([TensorDict(x=torch.ones(1)), TensorDict(x=torch.zeros(1))])
    moved = move_tensordict(source, accelerator)
    assert_on(moved, accelerator)
    assert moved.names == ["env"]
    assert_same(move_tensordict(moved[1:], CPU), source[1:])


def test_each_dtype_crosses_once_and_what_is_in_place_does_not(simulation):
    there = torch.ones(2, device=simulation.device)
    simulation.reset_counts()
    moved = move({"a": torch.ones(2), "b": torch.zeros(3), "c": torch.tensor([1]), "there": there}, simulation.device)
    assert simulation.counts.uploads == 2
    assert moved["there"] is there
    assert moved["a"].untyped_storage().nbytes() == 8


def test_a_source_may_change_right_after_its_upload(accelerator):
    source = torch.ones(3)
    moved = move({"x": source}, accelerator)["x"]
    source.zero_()
    assert moved.tolist() == [1, 1, 1]


def test_gradients_cross(accelerator):
    source = torch.ones(2, requires_grad=True)
    move({"x": source, "y": torch.ones(2)}, accelerator)["x"].sum().backward()
    assert source.grad.tolist() == [1, 1]


@pytest.mark.parametrize("simulation", ["mps"], indirect=True)
@pytest.mark.parametrize("lazy", [False, True])
def test_float64_for_mps_names_the_key_and_the_fix(simulation, lazy):
    data = TensorDict({"a": {"b": torch.ones(2, dtype=torch.float64)}})
    with pytest.raises(DeviceKitError, match=r"\('a', 'b'\) is float64.*DoubleToFloat"):
        move_tensordict(lazy_stack([data, data]) if lazy else data, simulation.device)


def test_a_mirror_downloads_only_what_has_changed(simulation):
    upload_cache = UploadCache()
    copies = upload_cache.send({"same": torch.ones(1), "changed": torch.tensor([1])}, simulation.device)
    copies["changed"] += 1
    simulation.reset_counts()
    assert {key: value.item() for key, value in upload_cache.fetch(copies, CPU, copies).items()} == {
        "same": 1,
        "changed": 2,
    }
    assert simulation.counts.downloads == 1
