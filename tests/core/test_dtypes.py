"""Dtype conversions, against Python's exact arithmetic."""

import itertools
import math

import numpy as np
import pytest
import torch

from torchrl_devicekit import DeviceKitError
from torchrl_devicekit.core.arrays import FLOAT32, convert, round_bounds, to_action
from torchrl_devicekit.core.dtypes import convert_tensor

INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]
EDGES = sorted(
    {sign * 2**power + step for sign in (1, -1) for power in (0, 7, 8, 15, 16, 31, 32, 63, 64) for step in (-1, 0)}
)


def holds(dtype, value):
    return np.iinfo(dtype).min <= value <= np.iinfo(dtype).max


@pytest.mark.parametrize("target", INTEGERS, ids=str)
def test_an_integer_is_kept_exactly_or_refused(target):
    for source, value in itertools.product([*INTEGERS, np.dtype("f8")], EDGES):
        if float(value) != value if source.kind == "f" else not holds(source, value):
            continue
        if holds(target, value):
            assert convert(np.array([value], source), target, "x").tolist() == [value]
        else:
            with pytest.raises(DeviceKitError, match=f"'x'.*{target}"):
                convert(np.array([value], source), target, "x")


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_an_action_is_the_nearest_legal_integer(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    bounds = np.array(low, dtype), np.array(high, dtype)
    for action in (np.float32([*EDGES, 0.49, -0.51, 1e38]), np.int64([v for v in EDGES if holds("i8", v)])):
        assert to_action(action, *bounds, "x").tolist() == [min(max(round(v), low), high) for v in action.tolist()]


def test_infinities_and_nans_pass_but_a_finite_overflow_does_not():
    values = np.array([np.inf, -np.inf, np.nan, 1e-60, 3.4e38])
    np.testing.assert_array_equal(convert(values, FLOAT32, "x"), values.astype(np.float32))
    with pytest.raises(DeviceKitError, match=r"3.5e\+38 at index 1"):
        convert(np.array([np.nan, 3.5e38]), FLOAT32, "x")


@pytest.mark.parametrize("bound", [0.1, 1 / 3, 1e-50, 1e30, 2**24 + 1, 2**31 - 1, 2**63 - 1])
def test_inward_bounds_are_the_widest_float32_ones_inside(bound):
    low, high = (side.item() for side in round_bounds(np.array(-bound), np.array(bound), inward=True))
    assert -bound <= low == -high
    assert high <= bound < np.nextafter(np.float32(high), np.float32(math.inf)).item()


def test_narrowing_a_tensor_keeps_its_gradient_and_still_sees_overflow():
    source = torch.ones(2, dtype=torch.float64, requires_grad=True)
    convert_tensor(source * 3, torch.float32, "x").sum().backward()
    assert source.grad.tolist() == [3, 3]
    with pytest.raises(DeviceKitError, match="overflows"):
        convert_tensor(source * 1e39, torch.float32, "x")
