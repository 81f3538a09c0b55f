"""What the simulated device counts, and the races of non-blocking copies that it makes certain."""

import sys

import numpy as np
import pytest
import torch
from tensordict import TensorDict

from torchrl_devicekit import to_device
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.testing import Counts, is_present, simulate

only_mps = pytest.mark.parametrize("simulation", ["mps"], indirect=True)
only_cuda = pytest.mark.parametrize("simulation", ["cuda"], indirect=True)


@pytest.mark.parametrize(
    ("action", "expected"),
    [
        (lambda x: torch.ones(3).to(x.device), Counts(uploads=1, bytes_up=12)),
        (lambda x: torch.tensor([1, 2], device=x.device), Counts(uploads=1, bytes_up=16)),
        (lambda x: x.copy_(torch.ones(4, dtype=torch.float64)), Counts(uploads=1, bytes_up=16)),
        (lambda x: x[torch.tensor([0, 1])], Counts(uploads=1, bytes_up=16)),
        (lambda x: x.cpu(), Counts(downloads=1, waits=1, bytes_down=16)),
        (lambda x: x.tolist(), Counts(downloads=1, waits=1, bytes_down=16)),
        (lambda x: x.to("cpu", non_blocking=True), Counts(downloads=1, bytes_down=16)),
        (lambda x: x[0].item(), Counts(waits=1)),
        (lambda x: bool(x.any()), Counts(waits=1)),
        (lambda x: x.nonzero(), Counts(waits=1)),
        (lambda x: x[x > 0], Counts(waits=1)),
        (lambda x: torch.equal(x, x), Counts(waits=1)),
        (lambda x: torch.accelerator.synchronize(), Counts(waits=1, syncs=1)),
        (lambda x: getattr(torch, x.device.type).synchronize(), Counts(waits=1, syncs=1)),
        (lambda x: torch.accelerator.current_stream().synchronize(), Counts(waits=1)),
        (lambda x: (x * torch.tensor(2.0) + 1).half().to(x.device).clone(), Counts()),
        (lambda x: torch.zeros(2, device=x.device), Counts()),
        (lambda x: x.__setitem__(x > 0, 3), Counts()),
        (lambda x: torch.nn.functional.one_hot(x.long(), 2), Counts()),
        (lambda x: x[:0].cpu(), Counts()),
    ],
)
def test_counts(simulation, action, expected):
    tensor = torch.ones(4).to(simulation.device)
    counts = simulation.counts
    simulation.reset_counts()
    action(tensor)
    assert counts == expected


@only_mps
@pytest.mark.parametrize(
    ("action", "expected"),
    [
        (lambda x: (x + x).view(1, 4).tanh(), 2),
        (lambda x: (x[1:].unsqueeze(0).t().detach(), x.split(2), x.expand(2, 4), x.reshape(2, 2), x.float()), 0),
        (lambda x: (torch.empty_like(x), x.new_empty(2).resize_(3), torch.zeros_like(x, device="cpu")), 0),
        (lambda x: (x.cpu().tanh().to(x.device), x[0].item(), x.tolist()), 0),
        (lambda x: (x.half(), x.clone(), x[:2].copy_(x[2:]), x.zero_(), torch.ones(1, device=x.device)), 5),
        (lambda x: torch.nn.functional.linear(x[None], x[None], x[:1]), 1),
        (lambda x: torch.autograd.grad(x.requires_grad_().tanh(), x, x), 2),
    ],
)
def test_operators_are_the_kernels_that_compute_on_the_device(simulation, action, expected):
    tensor = torch.ones(4, device="mps")
    simulation.reset_counts()
    action(tensor)
    assert simulation.counts.operators == expected


@pytest.mark.skipif(is_present("mps"), reason="mps is really present, so it cannot be simulated")
def test_hotspots_blame_the_users_line_for_what_this_package_does():
    with simulate("mps", profile=True) as sim:
        line = sys._getframe().f_lineno
        there = to_device(torch.ones(3), "mps")
        there.tanh()
        there.exp().sum()
        assert [(spot.filename, spot.lineno) for spot in sim.hotspots()] == [(__file__, line + 1)]
        assert [(spot.lineno - line, spot.operators) for spot in sim.hotspots(by="operators")] == [(3, 2), (2, 1)]
        with pytest.raises(DeviceKitError, match="'traffic' or 'operators'"):
            sim.hotspots(by="time")


@pytest.mark.skipif(is_present("cuda"), reason="cuda is really present, so it cannot be simulated")
def test_hotspots_name_the_users_lines_busiest_first():
    with simulate("cuda", profile=True) as sim:
        line = sys._getframe().f_lineno
        data = TensorDict(a=torch.ones(1), b=torch.ones(1)).to("cuda")
        for _ in range(3):
            data["a"].cpu()
        found = [(spot.filename, spot.lineno, spot.uploads, spot.downloads, spot.waits) for spot in sim.hotspots()]
        assert found == [(__file__, line + 3, 0, 3, 3), (__file__, line + 1, 2, 0, 0)]
        sim.reset_counts()
        assert sim.hotspots() == []


def test_hotspots_need_a_profile(simulation):
    with pytest.raises(DeviceKitError, match="profile=True"):
        simulation.hotspots()


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.uint8, torch.uint16, torch.bool])
@pytest.mark.parametrize(
    "wait",
    [lambda x: torch.accelerator.synchronize(), lambda x: x[0].item(), lambda x: torch.ones(1).to(x.device)],
    ids=["sync", "item", "blocking upload"],
)
def test_every_element_of_a_non_blocking_download_is_wrong_until_a_wait(simulation, dtype, wait):
    there = torch.tensor([0, 1]).to(simulation.device, dtype)
    host = there.to("cpu", non_blocking=True)
    assert host[0].item() != 0
    assert host[1].item() != 1
    there.zero_()
    wait(there)
    assert host.tolist() == [0, 1]


def test_an_event_finishes_only_the_copies_before_it(simulation):
    there = torch.ones(1, device=simulation.device)
    before = there.to("cpu", non_blocking=True)
    event = getattr(torch, simulation.kind).Event()
    event.record()
    after = there.to("cpu", non_blocking=True)
    event.synchronize()
    assert before.item() == 1
    assert after.isnan()


def staging(simulation):
    return torch.ones(2, pin_memory=simulation.kind == "cuda")


@pytest.mark.parametrize("change", [torch.Tensor.zero_, lambda source: source.numpy().fill(0)])
def test_an_upload_whose_source_changes_is_caught_and_its_line_named(simulation, change):
    source = staging(simulation)
    line = sys._getframe().f_lineno + 1
    there = source.to(simulation.device, non_blocking=True)
    change(source)
    with pytest.raises(DeviceKitError, match=f"test_traffic.py:{line} was changed"):
        there.cpu()


@only_mps
@pytest.mark.parametrize("make", [lambda: torch.ones(2), lambda: TensorDict(a=torch.ones(2))])
def test_an_upload_to_mps_whose_source_is_freed_is_caught_before_torch_2_13(simulation, make):
    simulation.release = (2, 13)
    assert (make().to("mps", non_blocking=True) == 1).all()
    simulation.release = (2, 12)
    make().to("mps", non_blocking=True)
    with pytest.raises(DeviceKitError, match="was freed"):
        torch.mps.synchronize()


@only_mps
def test_a_numpy_array_keeps_the_source_of_an_upload_alive(simulation):
    array = np.full(2, np.nan, np.float32)
    there = torch.from_numpy(array).to("mps", non_blocking=True)
    assert there.isnan().all()


@only_cuda
def test_cuda_keeps_a_freed_pinned_source_until_it_is_read(simulation):
    assert staging(simulation).to("cuda", non_blocking=True).tolist() == [1, 1]


def test_copies_through_one_buffer_run_in_order(simulation):
    buffer = staging(simulation)
    there = buffer.to(simulation.device, non_blocking=True)
    buffer.copy_(there + 1, non_blocking=True)
    assert buffer.to(simulation.device, non_blocking=True).tolist() == [2, 2]


@pytest.mark.parametrize("simulation", ["cuda"], indirect=True)
def test_a_graph_counts_once_at_each_replay_and_holds_garbage_before_the_first(simulation):
    x, graph = torch.ones(2, device="cuda"), torch.cuda.CUDAGraph()
    simulation.reset_counts()
    with torch.cuda.graph(graph):
        result = (x + 1).clone() * 2
    assert simulation.counts.operators == 0 and result.cpu().isnan().all()
    graph.replay()
    assert simulation.counts.operators == 1 and result.tolist() == [4, 4]
