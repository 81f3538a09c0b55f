"""Entering and leaving a simulation, what it refuses, and the private names that it stands on."""

import contextlib
import copy
import gc
import io
import multiprocessing.spawn
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler

import pytest
import tensordict
import torch
from packaging.version import Version

from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.testing import active, is_present, simulate
from torchrl_devicekit.testing.device import internals, kernels, lifecycle

KINDS = [kind for kind in ("mps", "cuda") if not is_present(kind)]
each_kind = pytest.mark.parametrize("kind", KINDS)


def copy_state():
    owners = [torch, torch._C, torch.Tensor, torch.UntypedStorage, torch.autocast, torch.cuda, torch.mps]
    owners += [torch.accelerator, torch.backends.mps, torch.backends.cuda, torch.backends.cudnn.m]
    owners += [torch.utils._device.DeviceContext, torch.nn.parameter.UninitializedTensorMixin, multiprocessing.spawn]
    tables = [vars(owner) for owner in owners]
    tables += [ForkingPickler._extra_reducers, torch.jit._builtins._get_builtin_table()]
    kernel_tables = [torch._C._dispatch_dump(name) for name in ("aten::empty.memory_format", "aten::_to_copy")]
    return [{name: id(value) for name, value in table.items()} for table in tables], kernel_tables


def failure_of(kind):
    with pytest.raises((AssertionError, RuntimeError)) as caught:
        torch.zeros(1, device=kind)
    return caught.type


@each_kind
def test_torch_is_restored_even_after_an_exception(kind):
    with simulate(kind):
        pass  # The first simulation imports modules, which adds their names to torch.
    failure = failure_of(kind)
    before = copy_state()
    with pytest.raises(KeyError), simulate(kind) as sim:
        assert active() is sim
        assert copy_state() != before
        torch.zeros(1, device=kind)
        raise KeyError
    assert copy_state() == before
    assert active() is None
    assert not getattr(torch, kind).is_available()
    assert failure_of(kind) is failure


def test_kinds_can_alternate():
    for kind in KINDS * 3:
        with simulate(kind) as sim:
            assert not sim.used
            assert torch.ones(1).to(kind).device == sim.device == torch.device(kind, 0)
            assert (sim.used, sim.counts.uploads, is_present(kind)) == (True, 1, False)


@each_kind
def test_values_can_be_read_after_the_end(kind):
    with simulate(kind):
        there = torch.ones(2, device=kind)
        pending = there.to("cpu", non_blocking=True)
    assert (there + 1).cpu().tolist() == [2, 2]
    assert pending.tolist() == [1, 1]


@each_kind
def test_a_saved_file_names_the_device_and_loads_outside(kind):
    with simulate(kind):
        torch.save(torch.nn.BatchNorm1d(2).to(kind).state_dict(), file := io.BytesIO())
    locations = set()
    torch.load(io.BytesIO(file.getvalue()), map_location=lambda storage, tag: locations.add(tag) or storage)
    assert locations == {"mps" if kind == "mps" else "cuda:0"}
    assert torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=True)["weight"].tolist() == [1, 1]
    with pytest.raises(RuntimeError):
        torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def test_a_seed_gives_the_numbers_of_the_cpu(simulation):
    def draw(device):
        torch.manual_seed(0)
        generator = copy.deepcopy(torch.Generator(device).manual_seed(1))
        return [
            torch.randn(20, device=device).tolist(),
            torch.randperm(9, device=device).tolist(),
            torch.ones(9, device=device).multinomial(3, generator=generator).tolist(),
        ]

    assert draw(simulation.device) == draw("cpu")


def test_it_holds_in_threads(simulation):
    turn = threading.Lock() if simulation.kind == "mps" else contextlib.nullcontext()

    def work(number):
        with turn:
            tensor = torch.tensor(float(number), device=simulation.kind, requires_grad=True)
            tensor.square().backward()
            return tensor.grad.device, tensor.grad.item()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(100))) == [(simulation.device, 2 * number) for number in range(100)]
    assert (simulation.counts.uploads, simulation.counts.waits) == (100, 100)


def test_a_refusal_leaves_one_frame_of_the_simulated_device(simulation):
    with pytest.raises(RuntimeError) as caught:
        torch.ones(2, device=simulation.device) + torch.ones(2)
    assert [frame.filename for frame in traceback.extract_tb(caught.tb)] == [__file__, kernels.__file__]


def test_a_second_device_is_refused(simulation):
    with pytest.raises(RuntimeError, match=r"invalid device ordinal|one MPS device"):
        torch.ones(1).to(f"{simulation.kind}:1")


def test_nesting_is_refused_and_harms_nothing(simulation):
    with pytest.raises(DeviceKitError, match="do not nest"), simulate("mps"):
        pass
    assert torch.ones(1, device=simulation.kind).device == active().device == simulation.device


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda device: torch.compile(torch.sin), "torch.compile cannot be simulated"),
        (lambda device: torch.autocast(device.type), "torch.autocast cannot be simulated"),
        (lambda device: torch.eye(2, device=device).to_sparse(), "dense tensors only"),
        (lambda device: torch.eye(2).to_sparse().to(device), "dense tensors only"),
    ],
)
def test_what_cannot_be_imitated_is_refused(simulation, action, message):
    with pytest.raises(DeviceKitError, match=message):
        action(simulation.device)


@pytest.mark.parametrize("simulation", ["mps"], indirect=True)
def test_pinned_memory_is_refused_on_mps(simulation):
    with pytest.raises(DeviceKitError, match="Pin memory only for CUDA"):
        torch.ones(1).pin_memory()


def test_an_unknown_kind_is_refused():
    with pytest.raises(DeviceKitError, match="Pass 'mps' or 'cuda'"), simulate("xpu"):
        pass


def test_a_device_that_is_present_is_refused(monkeypatch):
    monkeypatch.setitem(lifecycle._PROBES, "mps", lambda: True)
    with pytest.raises(DeviceKitError, match="really has that device"), simulate("mps"):
        pass


@each_kind
def test_a_torch_that_lacks_a_name_is_refused(kind, monkeypatch):
    monkeypatch.delattr(torch._C, "_construct_storage_from_data_pointer")
    with pytest.raises(DeviceKitError, match=r"does not recognise.*_construct_storage"), simulate(kind):
        pass


@each_kind
def test_a_torch_that_behaves_otherwise_is_refused_and_left_as_it_was(kind, monkeypatch):
    with simulate(kind):
        kernels.run_self_test.cache_clear()
    monkeypatch.setattr(torch._C, "_construct_storage_from_data_pointer", lambda: None)
    before = copy_state()
    with pytest.raises(DeviceKitError, match=r"does not recognise.*trial run"), simulate(kind):
        pass
    assert copy_state() == before


@pytest.mark.parametrize("name", internals.REQUIRED)
def test_a_private_name_is_still_there(name):
    assert internals.exists(name)


@pytest.mark.skipif(Version(tensordict.__version__) < Version("0.15.7"), reason="pinned from TensorDict 0.15.7 on")
def test_tensordict_forgets_what_it_knew_of_mps():
    outside = tensordict._td._mps_available()
    for kind in KINDS:
        with simulate(kind):
            assert tensordict._td._mps_available() == (kind == "mps")
        assert tensordict._td._mps_available() is outside


def test_the_deprecated_flag_is_true_and_still_names_its_replacement(simulation):
    with pytest.warns(UserWarning, match=rf"please use 'torch\.backends\.{simulation.kind}\.is_built\(\)'"):
        assert getattr(torch, f"has_{simulation.kind}") is True


def test_a_tensor_outlives_the_garbage_that_saving_it_leaves(mps):
    tensor = torch.arange(3.0, device="mps")
    torch.save(tensor, io.BytesIO())
    gc.collect()
    assert (tensor + 1).tolist() == [1, 2, 3]
