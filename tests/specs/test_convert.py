"""``safe_spec`` takes every TorchRL spec to a device."""

import copy
import pickle

import pytest
import torch
from tensordict import NonTensorData, TensorDict
from torchrl import data as specs

import torchrl_devicekit as dk

F64 = torch.float64


def tenth(size=2):
    return specs.Bounded(-0.1, 0.1, (size,), dtype=F64)


MASK = torch.tensor([True, False, True])
SPECS = {
    "Bounded": tenth,
    "Bounded-integer": lambda: specs.Bounded(0, 9, (2,), dtype=torch.int16),
    "Bounded-half_infinite": lambda: specs.Bounded(0, torch.inf, (2,), dtype=F64),
    "Bounded-infinite_float32": lambda: specs.Bounded(-torch.inf, torch.inf, (2,)),
    "Bounded-past_float32": lambda: specs.Bounded(-1e300, 1.0, (2,), dtype=F64),
    "Unbounded": lambda: specs.Unbounded((2,), dtype=F64),
    "Unbounded-integer": lambda: specs.Unbounded((2,), dtype=torch.int64),
    "Unbounded-uint16": lambda: specs.Unbounded((2,), dtype=torch.uint16),
    "Categorical": lambda: specs.Categorical(3),
    "Categorical-float64": lambda: specs.Categorical(3, dtype=F64),
    "Categorical-masked": lambda: specs.Categorical(3, mask=MASK),
    "OneHot": lambda: specs.OneHot(3, dtype=F64),
    "OneHot-masked": lambda: specs.OneHot(3, mask=MASK),
    "MultiOneHot": lambda: specs.MultiOneHot([2, 3]),
    "MultiCategorical": lambda: specs.MultiCategorical([2, 3], dtype=F64),
    "MultiCategorical-2d": lambda: specs.MultiCategorical([[2, 3, 4], [5, 6, 7]]),
    "Binary": lambda: specs.Binary(3, dtype=F64),
    "Choice": lambda: specs.Choice([tenth(), tenth()]),
    "Composite": lambda: specs.Composite(a=specs.Composite(b=tenth(), c=specs.Categorical(2)), d=tenth()),
    "StackedComposite": lambda: specs.StackedComposite(specs.Composite(a=tenth()), specs.Composite(b=tenth(3)), dim=0),
}


def widened(sample, spec):
    if isinstance(spec, specs.StackedComposite):
        return torch.stack([widened(*pair) for pair in zip(sample.unbind(0), spec.unbind(0), strict=True)])
    if isinstance(spec, specs.Composite):
        return TensorDict({key: widened(sample[key], sub) for key, sub in spec.items()}, spec.shape)
    assert sample.dtype != F64 and sample.isfinite().all()
    return sample.cpu().to(spec.dtype)


@pytest.mark.parametrize("batch", [(), (4,)], ids=["single", "batched"])
@pytest.mark.parametrize("name", SPECS)
def test_a_sample_on_the_device_is_legal_in_the_original(accelerator, name, batch):
    def build():
        spec = SPECS[name]()
        return spec.expand(*batch, *spec.shape) if batch else spec

    original = build()
    safe = dk.safe_spec(original, accelerator)
    assert original == build() and original.device == build().device
    assert (safe.shape, safe.device) == (original.shape, accelerator)
    torch.manual_seed(0)
    for _ in range(5):
        sample = safe.rand()
        assert sample.device == accelerator and safe.is_in(sample)
        if name == "StackedComposite":
            assert all(value.dtype == torch.float32 for value in sample[..., 0].values())
        elif name != "Unbounded-uint16":  # torch cannot compare uint16.
            assert original.is_in(widened(sample, original))


def test_each_part_of_a_ragged_stack_is_narrowed(accelerator):
    safe = dk.safe_spec(specs.Stacked(tenth(2), tenth(3), dim=0), accelerator)
    for part, size in zip(safe.unbind(0), (2, 3), strict=True):
        assert part.device == accelerator and tenth(size).is_in(part.space.high.cpu().double())


def test_the_result_shares_nothing_with_the_input():
    original = specs.Composite(a=specs.Bounded(-1, 1, (2,)))
    dk.safe_spec(original, "cpu")["a"].space.high.zero_()
    assert original["a"].space.high.tolist() == [1, 1]


def test_non_tensor_data_absent_specs_and_locks_are_no_obstacle(accelerator):
    words = specs.Choice([NonTensorData("yes"), NonTensorData("no")])
    original = specs.Composite(text=specs.NonTensor(example_data="hello"), word=words, none=None, x=tenth()).lock_()
    safe = dk.safe_spec(original, accelerator)
    assert safe["none"] is None
    assert safe["text"].rand().data == "hello"
    assert safe["word"].rand().data in ("yes", "no")


def test_a_dynamic_shape_is_kept(accelerator):
    for spec in (specs.Unbounded((-1, 2), dtype=F64), specs.Bounded(-0.1, 0.1, (-1, 2), dtype=F64)):
        safe = dk.safe_spec(spec, accelerator)
        assert (tuple(safe.shape), safe.dtype) == ((-1, 2), torch.float32)


def test_a_half_infinite_spec_still_samples_finitely_after_torchrl_has_handled_it(accelerator):
    spec = dk.safe_spec(specs.Bounded(0, torch.inf, (1, 2), dtype=F64), accelerator)
    handled = [spec.clone(), spec[0], spec.squeeze(0), spec.unsqueeze(0), spec.unbind(0)[0], spec.reshape(2)]
    handled += [spec.to("cpu"), torch.stack([spec, spec]), copy.deepcopy(spec), pickle.loads(pickle.dumps(spec))]
    for index, other in enumerate(handled):
        assert other.rand().isfinite().all(), index


def test_bounds_with_no_float32_between_them_are_refused():
    with pytest.raises(dk.DeviceKitError, match=r"'x' starts at 1e\+39"):
        dk.safe_spec(specs.Composite(x=specs.Bounded(1e39, 1e40, (1,), dtype=F64)), "cpu")


def test_a_space_in_place_of_a_spec_points_to_spec_from_space():
    with pytest.raises(dk.DeviceKitError, match="spec_from_space"):
        dk.safe_spec({}, "cpu")
