"""The rules of CUDA graphs. Like those of test_conformance.py, `--accelerator=cuda` runs them on real hardware."""

import copy

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import CudaGraphModule, TensorDictModule
from torch import nn

pytestmark = pytest.mark.parametrize("accelerator", ["cuda"], indirect=True)


def warm_up(function):
    (stream := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        function()
    torch.cuda.current_stream().wait_stream(stream)


def capture(function):
    graph = torch.cuda.CUDAGraph()
    # The outer block puts the stream back, which torch.cuda.graph does not do after a failed capture.
    with torch.cuda.stream(torch.cuda.current_stream()), torch.cuda.graph(graph):
        result = function()
    return graph, result


def test_capture_computes_nothing_and_a_replay_uses_the_same_memory_and_no_python(accelerator):
    x, total, calls = torch.ones(4, device=accelerator), torch.zeros(2, device=accelerator), []

    def step():
        calls.append(torch.cuda.is_current_stream_capturing())
        total.add_(x[1::2])
        return (total * len(calls)).double().max(0), torch.zeros(1, device=accelerator).add_(1)

    graph, ((largest, index), one) = capture(step)
    assert total.tolist() == [0, 0] and not torch.cuda.is_current_stream_capturing()
    graph.replay()
    x.copy_(torch.arange(4.0))
    x = x + 100  # A new tensor, which the graph does not know.
    graph.replay()
    assert (total.tolist(), largest.item(), index.item(), one.item(), calls) == ([2, 4], 4, 1, 1, [True])


def test_each_replay_draws_what_a_plain_call_would(accelerator):
    def draw():
        return torch.randn(5, device=accelerator) + torch.empty(5, device=accelerator).uniform_()

    torch.manual_seed(0)
    expected = [draw().tolist() for _ in range(2)]
    torch.manual_seed(0)
    graph, numbers = capture(draw)
    assert [graph.replay() or numbers.tolist() for _ in range(2)] == expected


def test_host_work_runs_once_and_a_host_scalar_is_frozen(accelerator):
    x, scale = torch.ones(2, device=accelerator), torch.tensor(1.0)
    graph, scaled = capture(lambda: (x * scale.add_(1)).index_put_((x > 1,), scale))
    scale.add_(10)
    graph.replay()
    assert (scale.item(), scaled.tolist()) == (12, [2, 2])


def test_non_blocking_copies_of_pinned_memory_are_replayed(accelerator):
    source, destination = torch.zeros(2).pin_memory(), torch.zeros(2).pin_memory()
    graph, _ = capture(lambda: destination.copy_(source.to(accelerator, non_blocking=True) + 1, non_blocking=True))
    assert destination.tolist() == [0, 0]
    source.fill_(4)
    graph.replay()
    torch.cuda.synchronize()
    assert destination.tolist() == [5, 5]


@pytest.mark.filterwarnings("ignore:This instance was constructed with capturable=True")
@pytest.mark.parametrize("fused", [False, True])
def test_a_whole_training_step_is_replayed(accelerator, fused):
    def make_step(network):
        optimizer = torch.optim.Adam(network.parameters(), 0.1, capturable=True, fused=fused)

        def step():
            optimizer.zero_grad()
            network(x).square().mean().backward()
            nn.utils.clip_grad_norm_(network.parameters(), 0.1)
            optimizer.step()

        return step

    x = torch.randn(8, 3, device=accelerator)
    plain = nn.Sequential(nn.Linear(3, 4, bias=False), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 1)).to(accelerator)
    graphed = copy.deepcopy(plain)
    plain_step, step = make_step(plain), make_step(graphed)
    plain_step(), warm_up(step)
    graph, _ = capture(step)
    for _ in range(2):
        x.normal_()
        plain_step(), graph.replay()
    torch.testing.assert_close(graphed.state_dict(), plain.state_dict())


def test_tensordicts_module_replays_and_warms_up_by_itself(accelerator):
    module = TensorDictModule(nn.Linear(2, 2, device=accelerator).requires_grad_(False), ["x"], ["y"])
    graphed, calls = CudaGraphModule(module), []
    module.module.register_forward_hook(lambda *_: calls.append(1))
    for _ in range(5):
        x = torch.randn(3, 2, device=accelerator)
        expected = nn.functional.linear(x, module.module.weight, module.module.bias)
        torch.testing.assert_close(graphed(TensorDict(x=x, batch_size=[3], device=accelerator))["y"], expected)
    assert len(calls) == 3  # Two to warm up, and the capture.


def test_a_graph_holds_one_capture_until_it_is_reset(accelerator):
    x, graph = torch.zeros(1, device=accelerator), torch.cuda.CUDAGraph()
    for method in (graph.replay, graph.pool):
        with pytest.raises(RuntimeError, match="capture"):
            method()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin(torch.cuda.graph_pool_handle())
        x.add_(1)
        graph.capture_end()
        with pytest.raises(RuntimeError, match="already owns a captured graph"):
            graph.capture_begin()
    with torch.cuda.graph(other := torch.cuda.CUDAGraph(), pool=graph.pool()):
        x.mul_(3)
    graph.replay(), other.replay(), graph.reset()
    assert x.item() == 3
    with pytest.raises(RuntimeError, match="capture"):
        graph.replay()


def test_capture_does_not_look_at_values_that_only_a_replay_makes_valid(accelerator):
    logits, index = torch.tensor([[0.0, 99.0]], device=accelerator), torch.tensor([99], device=accelerator)
    first, weights = capture(lambda: logits.softmax(-1))
    total = torch.zeros(2, device=accelerator)
    second, (drawn, _) = capture(lambda: (torch.multinomial(weights, 1), total.index_add_(0, index, logits[0, index])))
    index.fill_(1)
    first.replay(), second.replay()
    assert (drawn.tolist(), total.tolist()) == ([[1]], [0, 99])
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        capture(lambda: logits @ logits)


def test_a_deep_copy_is_replayed_by_a_graph_that_is_instantiated_later(accelerator):
    x, graph = torch.ones(2, device=accelerator), torch.cuda.CUDAGraph(keep_graph=True)
    with torch.cuda.graph(graph):
        copied = copy.deepcopy(x)
    graph.instantiate()
    x.add_(1)
    graph.replay()
    assert copied.tolist() == [2, 2]


def test_a_graphed_module_gives_the_plain_gradients(accelerator):
    plain = nn.Linear(2, 2, device=accelerator)
    graphed = torch.cuda.make_graphed_callables(copy.deepcopy(plain), (torch.zeros(3, 2, device=accelerator),))
    x = torch.randn(3, 2, device=accelerator)
    for module in (plain, graphed):
        module(x).square().sum().backward()
    torch.testing.assert_close(graphed.weight.grad, plain.weight.grad)


def step_adam(x):
    x.requires_grad_().grad = torch.ones_like(x)
    torch.optim.Adam([x]).step()


REFUSED = {
    "item": lambda x: x[0].item(),
    "bool": lambda x: bool(x.any()),
    "synchronize": lambda x: torch.cuda.synchronize(),
    "stream synchronize": lambda x: torch.cuda.current_stream().synchronize(),
    "download": lambda x: x.cpu(),
    "tolist": lambda x: x.tolist(),
    "pageable upload": lambda x: torch.ones(2).to(x.device, non_blocking=True),
    "tensor from numbers": lambda x: torch.tensor(1.0, device=x.device),
    "host index": lambda x: x[torch.tensor([0, 1])],
    "list index": lambda x: x[[0, 1]],
    "mask": lambda x: x[x > 0],
    "nonzero": lambda x: x.nonzero(),
    "unique": lambda x: x.unique(),
    "fill with a device tensor": lambda x: x.masked_fill(x > 0, x[0]),
    "inverse": lambda x: torch.linalg.inv(x.diag()),
    "optimizer that is not capturable": step_adam,
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_needs_the_host_is_refused_and_the_device_stays_usable(accelerator, name):
    x, count = torch.ones(2, device=accelerator), torch.zeros(1, device=accelerator)
    with pytest.raises(RuntimeError, match="captur"):
        capture(lambda: (count.add_(1), REFUSED[name](x)))
    assert not torch.cuda.is_current_stream_capturing() and count.item() == 0
    capture(lambda: count.add_(2))[0].replay()
    assert count.item() == 2


def test_a_wait_spoils_the_capture_even_if_it_is_caught(accelerator):
    def read():
        with pytest.raises(RuntimeError, match="not permitted when stream is capturing"):
            x.item()

    x = torch.ones(1, device=accelerator)
    with pytest.raises(RuntimeError, match="previous error during capture"):
        capture(read)
    capture(lambda: x.add_(1))[0].replay()
    assert x.item() == 2
