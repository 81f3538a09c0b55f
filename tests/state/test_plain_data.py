"""Encoded data passes through ``weights_only=True``, and comes back as it was."""

import io
from collections import deque, namedtuple

import numpy as np
import pytest
import torch
from tensordict import NonTensorStack, TensorDict, lazy_stack

from tests.runs import assert_same
from torchrl_devicekit.core.devices import HOST
from torchrl_devicekit.state.values import plain_data
from torchrl_devicekit.state.values.plain_data import NotPlainError
from torchrl_devicekit.state.values.tensors import TensorEncoder


def round_trip(value, source=HOST, target=HOST):
    torch.save(TensorEncoder(source).encode(value), file := io.BytesIO())
    return TensorEncoder(target).decode(torch.load(io.BytesIO(file.getvalue()), weights_only=True))


def test_values_keep_their_types():
    value = [None, 2**100, 1j, "a", (np.float64(0.1), np.bool_(True)), {("a", 1): {2}}, deque([1], 3), torch.Size([2])]
    value += [np.array(3, np.uint16), np.zeros((0, 2)), np.array(["ab"]), torch.ones(1, dtype=torch.bfloat16)]
    assert repr(round_trip(value)) == repr(value)


def test_json_keeps_types_too_and_takes_what_only_resembles_plain_data():
    value = [2**100, float("inf"), 1j, {(0, "a"): np.float32(0.1)}, np.array(["a", (1,)], object), np.zeros((0, 2))]
    value += [np.ones(2, [("place", "f4", (2,)), ("count", "u1")])]
    assert repr(plain_data.loads(plain_data.dumps(value))) == repr(value)
    pair = namedtuple("Pair", "first second")(torch.arange(2), True)
    assert repr(plain_data.loads(plain_data.dumps(pair))) == repr((np.arange(2), True))


def test_a_tensordict_keeps_its_text_and_its_stacks():
    data = TensorDict({("arm", "angle"): torch.ones(2, 3), "task": "lift", "each": NonTensorStack("a", "b")}, [2])
    assert_same(round_trip(data), data)
    ragged = lazy_stack([TensorDict(x=torch.ones(1)), TensorDict(x=torch.ones(2))])
    assert [part["x"].tolist() for part in round_trip(ragged).unbind(0)] == [[1], [1, 1]]


def test_a_tensor_on_its_owner_s_device_follows_the_owner(mps):
    value = [torch.ones(1, device="mps"), torch.ones(1)]
    assert [each.device.type for each in round_trip(value, mps.device, mps.device)] == ["mps", "cpu"]
    assert [each.device.type for each in round_trip(value, mps.device, HOST)] == ["cpu", "cpu"]


def test_an_unknown_object_is_refused():
    with pytest.raises(NotPlainError, match="object"):
        TensorEncoder().encode({"a": [object()]})
