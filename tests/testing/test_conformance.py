"""The simulated device's rules, asserted through the `accelerator` fixture alone.

With `--accelerator=mps` or `--accelerator=cuda` they run on real hardware, and a failure means that a rule is untrue.
"""

import copy
import io
import pickle
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from torch import nn

only_mps = pytest.mark.parametrize("accelerator", ["mps"], indirect=True)
only_cuda = pytest.mark.parametrize("accelerator", ["cuda"], indirect=True)

FLOAT64 = "Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support float64"
MIXED = "Expected all tensors to be on the same device"


def test_the_probes_find_the_device(accelerator):
    backend = getattr(torch, accelerator.type)
    assert backend.is_available()
    assert backend.device_count() >= 1
    assert torch.accelerator.is_available()
    assert torch.accelerator.current_accelerator(check_available=True).type == accelerator.type
    assert torch.get_device_module() is backend
    assert torch.backends.mps.is_available() == (accelerator.type == "mps")
    assert torch.cuda.is_available() == (accelerator.type == "cuda")


@pytest.mark.parametrize(
    "make",
    [
        lambda kind: torch.ones(2, device=kind),
        lambda kind: torch.ones(2).to(kind),
        lambda kind: torch.ones(2).to(device=torch.device(kind)),
        lambda kind: torch.ones(2, dtype=torch.float64).to(kind, torch.float32),
        lambda kind: torch.tensor([1.0, 1.0], device=kind),
        lambda kind: torch.as_tensor(np.ones(2, np.float32), device=kind),
        lambda kind: torch.asarray([1.0, 1.0], device=kind),
        lambda kind: torch.ones_like(torch.zeros(2), device=kind),
        lambda kind: torch.zeros(1).new_ones(2, device=kind),
        lambda kind: torch.zeros(1, device=kind).new_tensor([1, 1]),
        lambda kind: torch.zeros(1, device=kind).new([1, 1]),
        lambda kind: torch.ones(2).type_as(torch.zeros(1, device=kind)),
        lambda kind: torch.zeros(2, device=kind).copy_(torch.ones(2, dtype=torch.float64)),
    ],
)
def test_each_way_to_the_device_gives_a_plain_tensor_with_an_index(accelerator, make):
    tensor = make(accelerator.type)
    assert type(tensor) is torch.Tensor
    assert tensor.device == tensor.untyped_storage().device == torch.device(accelerator.type, 0)
    assert (tensor.is_mps, tensor.is_cuda) == (accelerator.type == "mps", accelerator.type == "cuda")
    assert not tensor.is_cpu
    assert repr(tensor) == f"tensor([1., 1.], device='{accelerator.type}:0')"


def test_a_tensor_that_is_in_place_is_not_copied(accelerator):
    tensor = torch.ones(2, device=accelerator)
    assert tensor.to(accelerator) is tensor
    assert torch.as_tensor(tensor, device=accelerator) is tensor


def test_a_transfer_copies(accelerator):
    host = torch.zeros(2)
    there = host.to(accelerator)
    back = there.cpu()
    host += 1
    back += 2
    assert there.tolist() == [0, 0]


def test_the_default_device_applies(accelerator):
    with torch.device(accelerator.type):
        made = [torch.zeros(1), torch.tensor(1.0), nn.Linear(1, 1).weight]
    torch.set_default_device(accelerator.type)
    try:
        made += [torch.arange(2), torch.as_tensor([1])]
        assert torch.get_default_device() == torch.device(accelerator.type, 0)
        assert torch.zeros(1, device="cpu").is_cpu
        assert getattr(made[0], f"is_{accelerator.type}")
    finally:
        torch.set_default_device(None)
    assert {tensor.device.type for tensor in made} == {accelerator.type}


@only_cuda
def test_an_index_past_the_last_device_is_refused(accelerator):
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        torch.zeros(1, device=f"cuda:{torch.cuda.device_count()}")


@only_mps
@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.zeros(1, dtype=torch.float64, device="mps"),
        lambda: torch.zeros(1, dtype=torch.float64).to("mps"),
        lambda: torch.as_tensor(np.zeros(1), device="mps"),
        lambda: torch.zeros(1, device="mps").double(),
        lambda: torch.zeros(1, device="mps").sum(dtype=torch.float64),
        lambda: nn.Linear(1, 1).double().to("mps"),
    ],
)
def test_mps_refuses_float64(accelerator, make):
    with pytest.raises(TypeError, match=FLOAT64):
        make()


@only_mps
@pytest.mark.parametrize("dtype", [torch.complex128, torch.float8_e5m2])
def test_mps_has_no_complex128_or_float8_e5m2(accelerator, dtype):
    with pytest.raises(TypeError, match="MPS"):
        torch.ones(2, device="mps").to(dtype)


@only_mps
@pytest.mark.parametrize(("dtype", "since"), [(torch.float8_e4m3fn, "2.15"), (torch.float8_e8m0fnu, "2.16")])
def test_mps_holds_some_float8_in_later_releases(accelerator, dtype, since):
    if torch.__version__ >= since:
        assert torch.ones(2, device="mps").to(dtype).float().tolist() == [1, 1]
    else:
        with pytest.raises(TypeError, match="MPS"):
            torch.ones(2, device="mps").to(dtype)


@only_mps
def test_mps_cannot_convert_to_float64_on_the_way_down(accelerator):
    tensor = torch.ones(2, device="mps")
    assert tensor.cpu().double().tolist() == [1, 1]
    with pytest.raises(TypeError, match=FLOAT64):
        tensor.to("cpu", torch.float64)


@only_cuda
def test_cuda_takes_float64(accelerator):
    assert torch.tensor(0.1, dtype=torch.float64).cuda().item() == 0.1


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.uint16, torch.uint64, torch.int8, torch.float16])
def test_narrow_and_unsigned_dtypes_cross(accelerator, dtype):
    host = torch.tensor([0, 1]).to(dtype)
    assert torch.equal(host.to(accelerator).cpu(), host)


@pytest.mark.parametrize(
    "mix",
    [
        lambda there, here: there + here,
        lambda there, here: here * there,
        lambda there, here: here + there[0],
        lambda there, here: there + here[:1],
        lambda there, here: here[0].add_(there[0]),
        lambda there, here: torch.where(there > 0, there, here),
    ],
)
def test_pointwise_operators_refuse_mixed_devices(accelerator, mix):
    with pytest.raises(RuntimeError, match=MIXED):
        mix(torch.ones(2, device=accelerator), torch.ones(2))


@pytest.mark.parametrize(
    "mix",
    [
        lambda there, here: there @ here,
        lambda there, here: torch.cat([there, here]),
        lambda there, here: torch.stack([there[0, 0], here[0, 0]]),
        lambda there, here: nn.Linear(2, 2)(there),
        lambda there, here: there.gather(0, here.long()),
    ],
)
def test_other_operators_refuse_mixed_devices(accelerator, mix):
    # Each MPS kernel words this in its own way.
    with pytest.raises(RuntimeError, match=MIXED if accelerator.type == "cuda" else None):
        mix(torch.ones(2, 2, device=accelerator), torch.ones(2, 2))


def test_a_zero_dim_host_tensor_counts_as_a_number(accelerator):
    tensor, two = torch.ones(2, device=accelerator), torch.tensor(2.0)
    results = [tensor * two, two * tensor, tensor * two.double(), torch.where(tensor > 0, two, torch.tensor(0.0))]
    results += [tensor.clone().fill_(two), tensor.masked_fill(tensor > 0, two)]
    assert [(result.device, result.tolist()) for result in results] == [(accelerator, [2, 2])] * 6


def test_a_host_index_reads_and_writes_a_device_tensor(accelerator):
    tensor = torch.arange(3.0, device=accelerator)
    assert tensor[torch.tensor([2, 0])].tolist() == [2, 0]
    tensor[torch.tensor([True, False, False])] = 5
    assert tensor.tolist() == [5, 1, 2]


def test_a_device_index_cannot_read_a_host_tensor(accelerator):
    with pytest.raises(RuntimeError, match=r"indices should be either on cpu or on the same device .* \(cpu\)"):
        torch.ones(2)[torch.tensor([0, 1], device=accelerator)]


@only_cuda
def test_a_device_index_can_write_a_host_tensor(accelerator):
    host = torch.zeros(3)
    host[torch.tensor([0, 2], device=accelerator)] = torch.tensor([1.0, 2.0])
    assert host.tolist() == [1, 0, 2]


def test_a_slice_takes_values_from_the_host_and_an_index_does_not(accelerator):
    tensor = torch.zeros(3, device=accelerator)
    tensor[:2] = torch.ones(2)
    assert tensor.tolist() == [1, 1, 0]
    with pytest.raises(RuntimeError):
        tensor[torch.tensor([0, 1], device=accelerator)] = torch.ones(2)


@pytest.mark.parametrize("convert", [lambda tensor: tensor.numpy(), np.asarray])
def test_numpy_refuses_a_device_tensor(accelerator, convert):
    tensor = torch.ones(1, device=accelerator)
    with pytest.raises(TypeError, match=f"can't convert {accelerator} device type tensor to numpy"):
        convert(tensor)
    assert tensor.numpy(force=True).tolist() == [1]


def test_views_share_memory_and_a_version_counter(accelerator):
    base = torch.zeros(4, device=accelerator)
    views = [base[:1], base.split(1)[1], base.unbind()[2], base.as_strided((1,), (1,), 3)]
    for number, view in enumerate(views, start=1):
        view.add_(number)
        assert base._version == number
    assert base.tolist() == [1, 2, 3, 4]
    assert views[1].data_ptr() == base.data_ptr() + 4


def test_bytes_can_be_viewed_as_another_dtype(accelerator):
    packed = torch.cat([torch.tensor([1.5]).view(torch.uint8), torch.tensor([7], dtype=torch.int32).view(torch.uint8)])
    first, second = packed.to(accelerator).split(4)
    assert (first.view(torch.float32).item(), second.view(torch.int32).item()) == (1.5, 7)


def test_out_and_resize_change_the_shape_in_place(accelerator):
    out = torch.empty(0, device=accelerator)
    assert torch.add(torch.ones(2, 2, device=accelerator), 1, out=out) is out
    assert out.unsqueeze_(0).tolist() == [[[2, 2], [2, 2]]]
    assert out.resize_(6)[:4].tolist() == [2] * 4


def test_inference_mode_marks_new_tensors_only(accelerator):
    tensor = torch.ones(2, device=accelerator)
    with torch.inference_mode():
        new, view = tensor + 1, tensor[0]
    assert (new.is_inference(), view.is_inference(), (new + 1).is_inference()) == (True, False, False)


def test_gradients_cross_back_to_the_host(accelerator):
    leaf = torch.tensor([1.0, 2.0], requires_grad=True)
    leaf.to(accelerator).square().sum().backward()
    assert leaf.grad.is_cpu
    assert leaf.grad.tolist() == [2, 4]


def test_vmap_sees_the_device(accelerator):
    rows = torch.ones(2, 3, device=accelerator)
    assert torch.vmap(lambda row: row @ torch.ones(3, device=row.device))(rows).tolist() == [3, 3]


def test_a_module_keeps_its_parameters_when_it_moves(accelerator):
    module = nn.Linear(2, 1)
    weight, flat = module.weight, nn.utils.parameters_to_vector(module.parameters())
    assert module.to(accelerator).weight is weight
    assert (type(weight), weight.device) == (nn.Parameter, accelerator)
    assert torch.equal(nn.utils.parameters_to_vector(module.parameters()).cpu(), flat)
    assert module.cpu().weight is weight
    assert weight.is_cpu


def test_a_lazy_module_materialises_on_the_device(accelerator):
    for module in (nn.LazyLinear(1).to(accelerator), copy.deepcopy(nn.LazyLinear(1, device=accelerator))):
        module(torch.ones(3, device=accelerator))
        assert (module.weight.shape, module.weight.device) == ((1, 3), accelerator)


def test_a_state_dict_loads_across_devices(accelerator):
    first, there, last = nn.Linear(2, 2), nn.Linear(2, 2, device=accelerator), nn.Linear(2, 2)
    there.load_state_dict(first.state_dict())
    last.load_state_dict(there.state_dict())
    assert there.weight.device == accelerator
    assert torch.equal(last.weight, first.weight)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_copies_stay_on_the_device_and_share_nothing(accelerator, duplicate):
    module = nn.BatchNorm1d(2).to(accelerator)
    twin = duplicate(module)
    twin.running_var.add_(1)
    assert (twin.weight.device, twin.running_var.device) == (accelerator, accelerator)
    assert (module.running_var.tolist(), twin.running_var.tolist()) == ([1, 1], [2, 2])


@pytest.mark.parametrize("saved_there", [False, True])
@pytest.mark.parametrize("to", [None, "cpu", "name", "device", "mapping", "function"])
def test_load_follows_map_location(accelerator, saved_there, to):
    base = torch.arange(4.0, device=accelerator if saved_there else "cpu")
    torch.save({"base": base, "view": base[2:]}, file := io.BytesIO())
    map_location, expected = {
        None: (None, base.device.type),
        "cpu": ("cpu", "cpu"),
        "name": (accelerator.type, accelerator.type),
        "device": (accelerator, accelerator.type),
        "mapping": ({"cpu": str(accelerator)}, accelerator.type),
        "function": (lambda storage, location: storage, "cpu"),
    }[to]
    loaded = torch.load(io.BytesIO(file.getvalue()), map_location=map_location, weights_only=True)
    loaded["view"].zero_()
    assert (loaded["base"].device.type, loaded["base"].tolist()) == (expected, [0, 1, 0, 0])


def test_a_device_generator_repeats_its_draws(accelerator):
    generator = torch.Generator(accelerator).manual_seed(1)
    start = generator.get_state()
    first = torch.rand(3, device=accelerator, generator=generator)
    assert isinstance(generator, torch.Generator)
    assert generator.device.type == accelerator.type
    assert not torch.equal(first, torch.rand(3, device=accelerator, generator=generator))
    assert torch.equal(first, torch.rand(3, device=accelerator, generator=generator.set_state(start)))


def test_a_host_generator_cannot_draw_on_the_device(accelerator):
    with pytest.raises(
        RuntimeError, match=f"Expected a '{accelerator.type}' device type for generator but found 'cpu'"
    ):
        torch.rand(3, device=accelerator, generator=torch.Generator())


@only_cuda
def test_cuda_pins_host_memory(accelerator):
    pageable = torch.ones(2)
    pinned = pageable.pin_memory()
    assert not pageable.is_pinned()
    assert not pinned.clone().is_pinned()
    assert pinned.pin_memory() is pinned
    made = [pinned[1:], torch.empty(2, pin_memory=True), torch.tensor([1], pin_memory=True)]
    made += [torch.zeros_like(pageable, pin_memory=True), pageable.cuda().to("cpu", non_blocking=True)]
    assert all(tensor.is_pinned() for tensor in made)
    with pytest.raises(RuntimeError, match="only dense CPU tensors can be pinned"):
        pageable.cuda().pin_memory()


@only_cuda
def test_cuda_copies_of_pageable_memory_need_no_sync(accelerator):
    source, destination = torch.ones(2), torch.zeros(2)
    there = source.to(accelerator, non_blocking=True)
    source.zero_()
    assert destination.copy_(there, non_blocking=True).tolist() == [1, 1]


def keep_busy(device):
    """Queue enough work that a real device is still behind when the host goes on."""
    matrix = torch.eye(1024, device=device)
    for _ in range(10):
        matrix = matrix @ matrix


def test_a_non_blocking_download_is_not_there_until_a_sync(accelerator):
    expected = torch.rand(4096)
    there = expected.to(accelerator)
    destination = torch.zeros(4096, pin_memory=accelerator.type == "cuda")
    keep_busy(accelerator)
    early = destination.copy_(there, non_blocking=True).clone()
    torch.accelerator.synchronize()
    assert not torch.equal(early, expected)
    assert torch.equal(destination, expected)


def test_a_non_blocking_upload_is_safe_if_its_source_is_left_alone_until_a_sync(accelerator):
    source = torch.ones(4096, pin_memory=accelerator.type == "cuda")
    there = source.to(accelerator, non_blocking=True)
    torch.accelerator.synchronize()
    source.zero_()
    assert there.sum().item() == 4096


def test_a_stream_waits_for_its_copies(accelerator):
    backend = getattr(torch, accelerator.type)
    assert hasattr(backend, "Stream") == (accelerator.type == "cuda" or torch.__version__ >= "2.15")
    if hasattr(backend, "Stream"):
        with backend.stream(stream := backend.Stream()):
            host = torch.ones(2, device=accelerator).to("cpu", non_blocking=True)
        stream.synchronize()
        assert stream.query() and host.tolist() == [1, 1]


@only_cuda
def test_an_event_waits_for_the_copies_before_it(accelerator):
    host = torch.ones(2, device=accelerator).to("cpu", non_blocking=True)
    event = torch.cuda.current_stream().record_event()
    event.synchronize()
    assert event.query()
    assert host.tolist() == [1, 1]


@only_mps
def test_an_mps_tensor_cannot_be_sent_to_another_process(accelerator):
    with pytest.raises(RuntimeError, match=r"_share_(fd|filename)_: only available on CPU"):
        ForkingPickler.dumps(torch.ones(2, device=accelerator))


@only_mps
@pytest.mark.parametrize(
    ("action", "words"),
    [
        (lambda x: nn.functional.linear(x.long(), x.long()), "does not support linear for non-float inputs"),
        (lambda x: nn.functional.conv1d(x.long()[None], x.long()[None]), "supported only for Floating types"),
        (lambda x: x.new_ones((1,) * 17), "dimensions <= 16, but got 17"),
    ],
)
def test_mps_kernels_refuse_what_the_cpus_take(accelerator, action, words):
    action(torch.ones(2, 2))
    with pytest.raises(RuntimeError, match=words):
        action(torch.ones(2, 2, device="mps"))


@only_mps
@pytest.mark.parametrize(
    ("action", "words", "since"),
    [
        (lambda x: nn.AdaptiveAvgPool2d(2)(x.new_ones(1, 1, 5, 5)), "input sizes must be divisible by output", "2.16"),
        (lambda x: nn.AdaptiveAvgPool1d(7)(x.new_ones(1, 1, 5)), "output sizes must be divisible by input", "2.16"),
        (lambda x: nn.AdaptiveAvgPool2d((2, 8))(x.new_ones(1, 1, 4, 4)), "height and width must both be", "2.16"),
        (lambda x: nn.AdaptiveMaxPool2d((2, 8))(x.new_ones(1, 1, 4, 4)), "height and width must both be", "2.14"),
        (lambda x: torch.zeros(3, dtype=torch.bool)[1:].copy_(x[0] > 0), "Unaligned blit request", "2.16"),
    ],
)
def test_mps_kernels_take_more_in_later_releases(accelerator, action, words, since):
    if torch.__version__ >= since:
        assert torch.equal(action(torch.ones(2, 2, device="mps")).cpu(), action(torch.ones(2, 2)))
    else:
        test_mps_kernels_refuse_what_the_cpus_take(accelerator, action, words)


def test_adaptive_pooling_takes_sizes_that_divide(accelerator):
    images = torch.ones(1, 1, 6, 6, device=accelerator)
    assert [nn.AdaptiveAvgPool2d(size)(images).sum().item() for size in (1, 3, 12)] == [1, 9, 144]


@pytest.mark.parametrize("cls", [nn.LSTM, nn.GRU, nn.RNN])
def test_only_cudnn_refuses_an_rnns_backward_pass_in_eval_mode(accelerator, cls):
    rnn, steps = cls(2, 2).to(accelerator), torch.ones(3, 1, 2, device=accelerator)
    rnn(steps)[0].sum().backward()
    loss = rnn.eval()(steps)[0].sum()
    if accelerator.type == "cuda":
        with pytest.raises(RuntimeError, match="cudnn RNN backward can only be called in training mode"):
            loss.backward()
    else:
        loss.backward()
