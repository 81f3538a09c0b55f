"""A run that is killed and resumed ends as the unbroken one does, bit for bit."""

import importlib
import itertools
import multiprocessing
import os
import signal
from unittest import mock

import pytest
import torch

import torchrl_devicekit as dk
from tests.tutorials.running import assert_equal, load, on_device, shrink, skip_the_end
from torchrl_devicekit.processes.fork_server import Process
from tutorials import ppo_mps, sac

#: Each tutorial's sizes and flags, and an update that comes between two checkpoints, and in the middle of an episode.
RUNS = {
    "ppo_mps": ({"frames_per_batch": 32, "sub_batch_size": 16, "epochs": 2}, "--total-frames 128", 10),
    "sac": (
        {"buffer_size": 25, "random_frames": 10, "batch_size": 4},
        "--env Hopper-v5 --total-frames 70 --checkpoint-every 7",
        22,
    ),
}


def run(name, device, out, *flags, stop=None, update=None):
    """Run a tutorial's command. ``stop`` is called during an update."""
    sizes, common, default = RUNS[name]
    tutorial, step, updates = importlib.import_module(f"tutorials.{name}"), torch.optim.Adam.step, itertools.count(1)

    def step_or_stop(optimizer):
        if stop and next(updates) == (update or default):
            stop()
        step(optimizer)

    with on_device(device), skip_the_end(), pytest.MonkeyPatch.context() as patch:
        shrink(patch, tutorial, hidden=(8,), eval_episodes=1, **sizes)
        patch.setattr(torch.optim.Adam, "step", step_or_stop)
        tutorial.main([*common.split(), "--device", device, "--out", str(out), *flags])


def run_until_killed(name, out):
    multiprocessing.set_start_method("fork", force=True)  # Or tqdm's lock gets a name, which a killed process leaks.
    run(name, "cpu", out, stop=lambda: os.kill(os.getpid(), signal.SIGKILL))


def interrupt():
    raise KeyboardInterrupt


def assert_it_resumes_exactly(name, device, folder, *flags):
    """Resume the run in ``folder``, and compare its last checkpoint with an unbroken run's."""
    stopped_at = load(folder)["frames"]
    run(name, device, folder, "--resume", *flags)
    run(name, device, folder / "unbroken", *flags)
    found, expected = load(folder), load(folder / "unbroken")
    assert stopped_at < expected["frames"]
    for state in (found, expected):  # The tutorials draw from torch's alone.
        del state["collector"], state["generators"]["python"], state["generators"]["numpy"]
    for part in expected:
        assert_equal(found[part], expected[part])


@pytest.mark.parametrize("name, frames", [("ppo_mps", 64), ("sac", 28)])
def test_a_killed_run_ends_with_the_unbroken_run_s_weights(name, frames, tmp_path):
    child = Process(target=run_until_killed, args=(name, tmp_path))
    child.start()
    child.join()
    assert (child.exitcode, load(tmp_path)["frames"]) == (-signal.SIGKILL, frames)
    assert_it_resumes_exactly(name, "cpu", tmp_path)
    assert len(load(tmp_path)["curve"]) > 1  # Episodes have ended, so the envs' generators have come back too.


@pytest.mark.parametrize(
    "name, device, flags, update, frames",
    [
        ("ppo_mps", "mps", ["--env", "CartPole-v1"], None, 96),
        ("ppo_mps", "cpu", ["--workers", "2"], None, 96),
        ("sac", "mps", ["--total-frames", "24"], 6, 16),
    ],
)
def test_a_signal_saves_and_stops_a_run_which_then_resumes_exactly(
    name, device, flags, update, frames, tmp_path, capsys
):
    number = signal.SIGINT if device == "cpu" else signal.SIGTERM
    run(name, device, tmp_path, *flags, stop=lambda: signal.raise_signal(number), update=update)
    assert load(tmp_path)["frames"] == frames and f"stopped at frame {frames}" in capsys.readouterr().out
    assert_it_resumes_exactly(name, device, tmp_path, *flags)


@pytest.mark.parametrize("during", ["update", "batch"])
def test_a_signal_that_also_ends_the_workers_keeps_a_checkpoint_that_resumes_exactly(during, tmp_path, capsys):
    def stop():
        signal.raise_signal(signal.SIGTERM)
        for worker in set(multiprocessing.active_children()) - earlier:
            worker.terminate()
            worker.join()

    def make_collector(*arguments, make=dk.make_collector, **options):
        batches = itertools.count()
        return make(*arguments, pre_collect_hook=lambda: during == "batch" and next(batches) == 2 and stop(), **options)

    earlier = set(multiprocessing.active_children())
    with mock.patch.object(dk, "make_collector", make_collector):
        run("ppo_mps", "cpu", tmp_path, "--workers", "2", stop=stop if during == "update" else None)
    assert "stopped at frame 64" in capsys.readouterr().out and "episodes" in load(tmp_path)["collector"]
    if during == "update":
        assert_it_resumes_exactly("ppo_mps", "cpu", tmp_path, "--workers", "2")


@pytest.mark.parametrize("name, flags", [("ppo_mps", []), ("ppo_mps", ["--workers", "2"]), ("sac", [])])
def test_a_run_that_is_interrupted_at_its_first_update_resumes_exactly(name, flags, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        run(name, "cpu", tmp_path, *flags, stop=interrupt, update=1)
    assert_it_resumes_exactly(name, "cpu", tmp_path, *flags)


@pytest.mark.parametrize("tutorial", [ppo_mps, sac], ids=["ppo", "sac"])
def test_a_run_without_a_checkpoint_starts_again_unless_one_is_named(tutorial, tmp_path, capsys):
    with mock.patch.object(tutorial, "train", return_value=0) as train:
        tutorial.main(["--out", str(tmp_path), "--resume"])
    train.assert_called_once_with(tutorial.Options(out=tmp_path))
    assert "starts at frame 0" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="There is no file"):
        tutorial.main(["--out", str(tmp_path), "--resume", str(tmp_path)])
