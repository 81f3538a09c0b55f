"""``spec_from_space``: a sample of the spec is in the space."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torchrl.data import Categorical, Composite, MultiCategorical, MultiOneHot, NonTensor, OneHot, Unbounded

import torchrl_devicekit as dk
from tests.zoo import F64_MAX, box

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

F32_MAX = float(np.finfo(np.float32).max)
BOXES = {
    "tenth": box(np.float64, -0.1, 0.1),
    "infinite": box(np.float64, -np.inf, np.inf),
    "from_below": box(np.float64, 0.1, np.inf),
    "from_above": box(np.float32, -np.inf, -3),
    "mixed": spaces.Box(np.array([-np.inf, 0, -1, -np.inf]), np.array([np.inf, np.inf, 1, 0]), dtype=np.float64),
    "float64_max": box(np.float64, -F64_MAX, F64_MAX),
    "past_float32": box(np.float64, 0, 1e39),
    "float32_max": box(np.float32, -F32_MAX, F32_MAX),
    "wide": box(np.float32, -3e38, 3e38),
    "half": box(np.float16, -0.1, 0.1),
    "half_wide": box(np.float16, -6e4, 6e4),
    "scalar": box(np.float64, shape=()),
    "point": box(np.float32, 2, 2),
    "bool": box(np.bool_, 0, 1),
    **{name: box(name, np.iinfo(name).min, np.iinfo(name).max) for name in ("int8", "uint8", "int32", "int64")},
    **{name: box(name, 0, np.iinfo(name).max) for name in ("uint16", "uint32", "uint64")},
}


@pytest.mark.parametrize("placed", [False, True], ids=["host", "device"])
@pytest.mark.parametrize("name", BOXES)
def test_samples_of_a_box_are_finite_and_in_the_space(accelerator, name, placed):
    space, spec = BOXES[name], dk.spec_from_space(BOXES[name], device=accelerator if placed else None)
    torch.manual_seed(0)
    for shaped, batch in ((spec, (50,)), (spec.expand(2, *spec.shape), (50, 2)), (spec.clone()[None], (50, 1))):
        sample = shaped.rand((50,))
        assert (sample.shape, sample.dtype, sample.device) == ((*batch, *space.shape), spec.dtype, spec.device)
        assert shaped.is_in(sample)
        values = sample.cpu().numpy().astype(object)
        assert sample.isfinite().all()
        assert (space.low.astype(object) <= values).all() and (values <= space.high.astype(object)).all()
        assert len(set(values.flat)) > 1 or name == "point"


@pytest.mark.parametrize(
    ("declared", "host", "placed"),
    [
        ("float64", torch.float64, torch.float32),
        ("float16", torch.float16, torch.float32),
        ("uint8", torch.uint8, torch.uint8),
        ("uint16", torch.int32, torch.int32),
        ("uint64", torch.int64, torch.int64),
    ],
)
def test_dtypes_follow_the_table(accelerator, declared, host, placed):
    assert dk.spec_from_space(box(declared, 0, 1)).dtype == host
    assert dk.spec_from_space(box(declared, 0, 1), device=accelerator).dtype == placed


def test_bounds_round_inward_and_those_past_float32_count_as_absent(accelerator):
    assert 0.1 - 1e-8 < dk.spec_from_space(BOXES["tenth"], device=accelerator).space.high[0].item() < 0.1
    assert isinstance(dk.spec_from_space(box(np.float64, -1e39, 1e39), device=accelerator), Unbounded)


@pytest.mark.parametrize(
    ("space", "one_hot", "categorical", "width"),
    [
        (spaces.Discrete(3, start=5), OneHot, Categorical, 3),
        (spaces.MultiDiscrete([2, 3]), MultiOneHot, MultiCategorical, 5),
        (spaces.MultiDiscrete([[2, 3, 4], [5, 6, 7]]), MultiOneHot, MultiCategorical, 27),
        (spaces.MultiDiscrete([[2, 3], [4, 9]]), MultiOneHot, MultiCategorical, 18),
        (spaces.MultiDiscrete([4]), MultiOneHot, Categorical, 4),
    ],
    ids=lambda value: str(getattr(value, "shape", "")),
)
def test_every_category_is_sampled_and_no_other(accelerator, space, one_hot, categorical, width):
    spec = dk.spec_from_space(space, device=accelerator)
    assert (type(spec), spec.shape) == (one_hot, (width,))
    spec = dk.spec_from_space(space, device=accelerator, categorical_action_encoding=True)
    assert isinstance(spec, categorical)
    torch.manual_seed(0)
    sizes = np.asarray(getattr(space, "nvec", None) if space.shape else space.n)
    for shaped in (spec, spec.expand(2, *spec.shape)):
        assert shaped.rand().shape == shaped.shape
        sample = shaped.rand((200,)).cpu().numpy()
        assert (sample.min(0) == 0).all() and (sample.max(0) == sizes - 1).all()


def test_nested_spaces_become_composites(accelerator):
    space = spaces.Dict(a=spaces.Tuple([box(np.float64), spaces.MultiBinary([2, 2])]), text=spaces.Text(4))
    spec = dk.spec_from_space(space, device=accelerator)
    sample = spec.rand()
    assert isinstance(spec["a"], Composite) and isinstance(spec["text"], NonTensor)
    assert (sample["a", "0"].device, sample["a", "1"].shape) == (accelerator, (2, 2))
    assert sample["text"] in space["text"]


@pytest.mark.parametrize(
    "space",
    [spaces.Sequence(box()), spaces.Graph(box(), spaces.Discrete(2)), spaces.OneOf([box(), spaces.Discrete(2)])],
    ids=lambda space: type(space).__name__,
)
def test_a_ragged_space_is_non_tensor_data(accelerator, space):
    spec = dk.spec_from_space(space, device=accelerator)
    assert isinstance(spec, NonTensor)
    assert spec.rand().data in space


@pytest.mark.parametrize("space", [spaces.Space(), spaces.Dict(shape=box()), "Box"], ids=["custom", "key", "no_space"])
def test_what_has_no_spec_is_refused(space):
    with pytest.raises(dk.DeviceKitError, match=r"'the space'|'shape'"):
        dk.spec_from_space(space)
