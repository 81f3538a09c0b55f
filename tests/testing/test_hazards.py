"""What hardware gets wrong without an error, or only sometimes, is reported for the torch releases that do."""

import contextlib
import queue
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.envs import Compose, GymEnv, StepCounter, TransformedEnv

import torchrl_devicekit as dk
from torchrl_devicekit.errors import DeviceKitError

only_mps = pytest.mark.parametrize("simulation", ["mps"], indirect=True)

# The last release that has the fault, words of the report, the call, and what it gives when it works.
SILENT = {
    "scalar view": ((2, 13), r"reads table\[0\]", lambda x: x[:2] * torch.arange(9.0)[4], [0, 4]),
    "scalar view first": ((2, 13), r"reads table\[0\]", lambda x: torch.arange(9)[4] - x[:2], [4, 3]),
    "scalar view in place": ((2, 13), r"reads table\[0\]", lambda x: x[:2].add_(torch.arange(9.0)[4]), [4, 5]),
    "gaps": ((2, 13), "ignores the gaps", lambda x: torch.zeros(4)[::2].copy_(x[::2]), [0, 2]),
    "cast from an offset": ((2, 13), "changes the dtype", lambda x: x[2:].to("cpu", torch.float16), [2, 3]),
    "widening from an offset": ((2, 13), "changes the dtype", lambda x: x.half()[2:].to("cpu", torch.float32), [2, 3]),
    "cast to an offset": ((2, 13), "changes the dtype", lambda x: torch.zeros(4).half()[2:].copy_(x[:2]), [0, 1]),
    "freed destination": (
        (2, 12),
        "was freed",
        lambda x: x.to("cpu", non_blocking=True).new_ones(1) * x[1].item(),
        [1],
    ),
}


@pytest.mark.parametrize("name", SILENT)
def test_a_silent_fault_is_reported_on_mps_until_the_release_that_fixes_it(simulation, name):
    (major, minor), words, action, expected = SILENT[name]
    simulation.release = (major, minor + (simulation.kind == "mps"))
    assert action(torch.arange(4.0, device=simulation.device)).tolist() == expected
    if simulation.kind == "mps":
        simulation.release = (major, minor)
        with pytest.raises(DeviceKitError, match=words) as caught:
            action(torch.arange(4.0, device="mps"))
        assert caught.value.code == "unsafe-copy"


@only_mps
def test_their_safe_neighbours_pass_in_every_release(simulation):
    simulation.release = (2, 11)
    x, table = torch.arange(4.0, device="mps"), torch.arange(1.0, 9)
    for scalar, value in ((table[0], 1), (table[4].clone(), 5), (table.double()[4], 5), (table[4].to("mps"), 5)):
        assert (x * scalar)[1].item() == value
    assert (x[::2].cpu().tolist(), x[2:].cpu().half().tolist()) == ([0, 2], [2, 3])
    rows = torch.zeros(2, 4)
    rows[1] = x > 1
    assert rows[1].tolist() == [0, 0, 1, 1]
    kept = x.to("cpu", non_blocking=True)
    torch.mps.synchronize()
    assert kept.tolist() == [0, 1, 2, 3]


def hammer(device, turn, stop):
    try:
        for _ in range(200):
            if not stop.is_set():
                with turn:
                    torch.ones(2, device=device).sum().item()
    except DeviceKitError:
        stop.set()
        raise


def two_threads(device, turn):
    stop = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(hammer, device, turn, stop)
        hammer(device, turn, stop)
        other.result()


def test_two_threads_at_once_are_a_race_on_mps_only(simulation):
    if simulation.kind == "cuda":
        two_threads("cuda", contextlib.nullcontext())
        assert simulation.counts.waits == 400
    else:
        with pytest.raises(DeviceKitError, match=r"Two threads .*test_hazards.py:\d+ and .*one lock") as caught:
            two_threads("mps", contextlib.nullcontext())
        assert caught.value.code == "thread-race"


@only_mps
@pytest.mark.parametrize("prefetches", [True, False])
def test_a_race_names_prefetch_if_that_is_whose_thread_it_is(simulation, prefetches):
    buffer = ReplayBuffer(storage=LazyTensorStorage(4, device="mps"), batch_size=2, prefetch=1 if prefetches else None)
    buffer.extend(torch.ones(4, device="mps"))
    with pytest.raises(DeviceKitError, match="Two threads") as caught, ThreadPoolExecutor(1) as pool:
        for _ in range(200):
            sampled = buffer.sample() if prefetches else pool.submit(buffer.sample)
            torch.ones(2, device="mps").sum().item()
            sampled = sampled if prefetches else sampled.result()
    assert ("prefetch=" in str(caught.value)) == prefetches
    with contextlib.suppress(DeviceKitError):
        buffer.shutdown()


@only_mps
def test_threads_that_share_a_lock_do_not_race(simulation):
    two_threads("mps", threading.Lock())
    assert simulation.counts.waits == 400


@only_mps
def test_threads_that_hand_over_through_a_queue_do_not_race(simulation):
    results = queue.Queue()
    there = torch.ones(1, device="mps")
    threading.Thread(target=lambda: results.put(there + 1)).start()
    assert (results.get(timeout=60) + 1).item() == 3


@only_mps
def test_a_fault_in_a_pools_thread_is_placed_in_its_job_and_not_in_the_pool(simulation):
    with ThreadPoolExecutor(1) as pool:
        error = pool.submit(torch.nn.Linear(2, 2), torch.ones(2, device="mps")).exception()
    assert error.fault.location.startswith(torch.nn.modules.module.__file__)


@only_mps
def test_a_refusal_carries_its_code_and_the_users_line(simulation):
    with pytest.raises(TypeError) as caught:
        torch.ones(1, device="mps").double()
    line = sys._getframe().f_lineno - 1
    assert (caught.value.code, caught.value.key, caught.value.fault.location) == ("float64", None, f"{__file__}:{line}")


@only_mps
@pytest.mark.parametrize(
    "make",
    [
        lambda: dk.make_env("Pendulum-v1", device="mps", max_steps=3),
        lambda: dk.make_env("Pendulum-v1", device="mps", num_envs=2).append_transform(StepCounter(3)),
        lambda: TransformedEnv(GymEnv("Pendulum-v1", device="cpu"), Compose(StepCounter(3), dk.DeviceCast("mps"))),
    ],
)
def test_a_step_counter_beside_our_cast_leaves_no_download_into_freed_memory(simulation, make):
    simulation.release = (2, 12)
    env = make()
    assert not env.reset(seed=1)["step_count"].any()
    assert env.rollout(5, break_when_any_done=False)["step_count"].reshape(-1, 5)[0].tolist() == [0, 1, 2, 0, 1]
