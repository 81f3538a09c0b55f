"""Child processes. ``tests/cli/test_keep_going.py`` has one that is spawned, which takes seconds."""

import multiprocessing

import pytest
import torch

from torchrl_devicekit.processes.fork_server import register_start_method
from torchrl_devicekit.testing import active


def report(pipe):
    """Say what the child finds, then change the tensor that it is sent, if any."""
    unused = not active().used
    tensor = pipe.recv()
    tensor = torch.ones(1, device=active().kind) if tensor is None else tensor.add_(1)
    pipe.send((unused, str(tensor.device), active().used))


def try_the_device(pipe):
    try:
        pipe.send(torch.ones(1, device="cuda").item())
    except RuntimeError as error:
        pipe.send(str(error))


def ask_a_child(method, target, *messages):
    context = multiprocessing.get_context(method)
    ours, theirs = context.Pipe()
    child = context.Process(target=target, args=(theirs,), daemon=True)
    child.start()
    theirs.close()
    try:
        for message in messages:
            ours.send(message)
        assert ours.poll(120)
        return ours.recv()
    finally:
        child.kill()
        child.join()


def test_a_new_child_has_the_device_and_shares_cuda_tensors(simulation):
    shared = torch.zeros(1, device="cuda") if simulation.kind == "cuda" else None
    assert ask_a_child(register_start_method(), report, shared) == (True, str(simulation.device), True)
    assert shared is None or shared.item() == 1


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="this platform cannot fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("simulation", ["cuda"], indirect=True)
def test_a_forked_child_cannot_use_cuda_once_its_parent_has(simulation):
    assert ask_a_child("fork", try_the_device) == 1
    torch.ones(1, device="cuda")
    assert "Cannot re-initialize CUDA in forked subprocess" in ask_a_child("fork", try_the_device)
