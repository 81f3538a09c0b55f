"""``to_device``."""

import numpy as np
import pytest
import torch
from tensordict import TensorDict, lazy_stack
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

import torchrl_devicekit as dk
from tests import zoo
from tests.runs import assert_on, assert_same


@pytest.mark.parametrize("dtype", ["float64", "float16", "uint8", "uint16", "uint32", "uint64", "int8", "bool"])
def test_it_gives_the_dtype_that_make_env_gives(accelerator, dtype):
    found = dk.to_device(torch.from_numpy(np.ones(3, dtype)), accelerator)
    env = dk.make_env(zoo.Obs(lambda *_: np.ones(3, dtype), zoo.box(np.dtype(dtype).type, 0, 1)))
    torch.testing.assert_close(found, env.reset()["observation"])


@pytest.mark.parametrize("form", ["plain", "locked", "lazy", "memmap"])
def test_float64_data_reaches_a_buffer_on_the_device_and_stays_as_it_was(accelerator, form, tmp_path):
    states = torch.linspace(0, 1, 5, dtype=torch.float64)[:, None]
    data = plain = TensorDict({"observation": states[:-1], ("next", "observation"): states[1:]}, [4])
    if form != "plain":
        data = lazy_stack(list(data)) if form == "lazy" else data.lock_() if form == "locked" else data.memmap(tmp_path)
    moved = dk.to_device(data, "auto")
    assert_on(moved, accelerator)
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(4, device=accelerator))
    buffer.extend(moved)
    assert_same(buffer[:].exclude("index"), plain.float())
    assert data["next", "observation"].dtype == torch.float64


def test_text_and_names_come_along(accelerator):
    data = TensorDict({"x": torch.ones(2, dtype=torch.float64), "task": "walk", "empty": {}}, [2], names=["time"])
    moved = dk.to_device(data, accelerator)
    assert (moved["task"], moved.names, set(moved.keys())) == ("walk", ["time"], {"x", "task", "empty"})


def test_an_overflow_names_the_key_and_the_value(accelerator):
    data = TensorDict({("next", "observation"): np.array([np.inf, 1e39])}, [2])
    with pytest.raises(dk.DeviceKitError, match=r"\('next', 'observation'\) holds 1e\+39 at index 1, which overflows"):
        dk.to_device(data, accelerator)


@pytest.mark.parametrize(
    "pack", [torch.Tensor.to_sparse, lambda rows: torch.nested.nested_tensor(list(rows), layout=torch.jagged)]
)
def test_sparse_and_ragged_data_follow_the_same_rules(pack):
    rows = torch.eye(2, dtype=torch.float64)
    torch.testing.assert_close(dk.to_device(pack(rows), "cpu")[1].to_dense(), rows[1].float())
    with pytest.raises(dk.DeviceKitError, match="overflows"):
        dk.to_device(pack(rows * 1e39), "cpu")


def test_an_array_is_refused_with_its_fix():
    with pytest.raises(dk.DeviceKitError, match=r"ndarray, expected a TensorDict.*as_tensor"):
        dk.to_device(np.ones(2), "cpu")
