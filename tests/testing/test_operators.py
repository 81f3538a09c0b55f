"""The operators that simulated MPS lacks. ``opinfos.py`` holds all of them against PyTorch's own tests."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from torchrl_devicekit.testing import Counts
from torchrl_devicekit.testing.device import operators

only_mps = pytest.mark.parametrize("simulation", ["mps"], indirect=True)

# A call of each operator, and the first release that has it on MPS.
MISSING = {
    "mode": (lambda x: x.mode().values, None),
    "take": (lambda x: x.take(x[0].long()), "2.15"),
    "put_": (lambda x: x.put(x[0].long(), x[1]), "2.15"),
    "heaviside.out": (lambda x: torch.heaviside(x, x), "2.15"),
}
TABLE = """
- func: native(Tensor self) -> Tensor
  dispatch:
    CPU, CUDA: native
    MPS: native_mps
- func: absent(Tensor self) -> Tensor
  dispatch:
    CPU, CUDA: absent  # MPS: not yet
    SparseMPS: absent_sparse
- func: generic(Tensor self) -> Tensor
  dispatch:
    CompositeExplicitAutograd: generic
- func: implicit(Tensor self) -> Tensor
- func: structured(Tensor self) -> Tensor
  structured_delegate: structured.out
- func: structured.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)
  dispatch:
    CPU: structured_out
- func: delegating(Tensor self) -> Tensor
  structured_delegate: native
  dispatch:
    SparseCPU: delegating_sparse
"""


@pytest.fixture(autouse=True)
def no_fallback(monkeypatch):
    monkeypatch.delenv(operators.FALLBACK_VARIABLE, raising=False)


def test_an_operator_is_missing_without_an_mps_or_a_composite_kernel():
    expected = {"absent": "absent", "structured": "structured.out", "structured.out": "structured.out"}
    assert operators.parse_missing(TABLE) == expected


@pytest.mark.parametrize("name", MISSING)
def test_mps_refuses_an_operator_that_it_lacks_and_cuda_runs_it(simulation, name):
    there = torch.eye(2, device=simulation.device)
    call, since = MISSING[name]
    if simulation.kind == "cuda" or (since and torch.__version__ >= since):
        assert torch.equal(call(there).cpu(), call(torch.eye(2)))
    else:
        with pytest.raises(NotImplementedError, match=f"'aten::{name}' is not currently implemented for the MPS dev"):
            call(there)


@only_mps
@pytest.mark.skipif(not torch.__version__.startswith("2.13."), reason="Other releases lack other operators.")
def test_the_list_is_that_of_the_installed_torch(simulation):
    ones = torch.ones(2, device="mps")
    torch.distributions.Beta(ones, ones).sample()
    torch.linalg.det(ones.diag().requires_grad_()).backward()  # Its kernel is in Python, and not in the table.
    nn.init.orthogonal_(torch.empty(2, 2, device="mps"))
    for lacking in (torch.poisson, lambda x: torch.linalg.eigh(x.diag()), lambda x: torch.binomial(x, x)):
        with pytest.raises(NotImplementedError, match="not currently implemented for the MPS device"):
            lacking(ones)


@only_mps
@pytest.mark.filterwarnings("error")
def test_common_layers_raise_no_alarm_forward_or_backward(simulation):
    x = torch.rand(2, 4, 8, device="mps", requires_grad=True)
    layers = [nn.Conv1d(4, 4, 3), nn.BatchNorm1d(4), nn.LayerNorm(8), nn.GRU(8, 2), nn.LSTM(8, 2), nn.MaxPool1d(2)]
    for layer in (*layers, nn.TransformerEncoderLayer(8, 2, 8), nn.ConvTranspose1d(4, 4, 3), nn.GroupNorm(2, 4)):
        (gradient,) = torch.autograd.grad(layer.to("mps")(x)[0].sum(), x)
        assert gradient.is_mps


@only_mps
def test_the_variable_makes_it_fall_back_with_a_warning_copies_and_a_wait(simulation, monkeypatch):
    there = torch.tensor([3.0, 1.0, 3.0], device="mps")
    monkeypatch.setenv(operators.FALLBACK_VARIABLE, "1")
    simulation.reset_counts()
    with pytest.warns(UserWarning, match="'aten::mode' is not currently supported .* will fall back") as warned:
        values = [there.mode().values for _ in range(2)]
    assert [warning.filename for warning in warned] == [__file__]
    assert simulation.counts == Counts(uploads=4, downloads=2, waits=2, bytes_up=24, bytes_down=24)
    assert simulation.counts.operators == 0  # The CPU ran them.
    assert [(value.device.type, value.item()) for value in values] == [("mps", 3)] * 2
    monkeypatch.setenv(operators.FALLBACK_VARIABLE, "0")
    with pytest.raises(NotImplementedError):
        there.mode()


@only_mps
def test_a_few_operators_fall_back_without_the_variable(simulation):
    weights = torch.full((2, 1), 5.0, device="mps")
    with pytest.warns(UserWarning, match="'aten::embedding_renorm_' .* will fall back"):
        rows = functional.embedding(torch.tensor([1], device="mps"), weights, max_norm=1)
    assert rows.item() == pytest.approx(1)


@only_mps
@pytest.mark.filterwarnings("ignore:.*linalg_svd.* will fall back")
def test_svd_runs_without_the_variable(simulation):
    assert torch.linalg.svd(torch.eye(2, device="mps") * 3).S.tolist() == [3, 3]


@pytest.mark.filterwarnings("ignore:.*linalg_svd.* will fall back")
def test_torchs_own_float64_on_other_devices_is_no_fault(simulation):
    matrix = (torch.eye(2, device=simulation.device) * 2).requires_grad_()
    assert torch.linalg.pinv(matrix, rtol=1e-3).diag().tolist() == torch.pinverse(matrix).diag().tolist() == [0.5, 0.5]
    matrix.renorm(2, 0, 1).sum().backward()
    assert matrix.grad.dtype == torch.float32
