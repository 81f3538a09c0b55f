"""``devicekit compare``. Most scripts here write the frame log themselves, since a real one takes seconds to start."""

import json
import signal
import subprocess
import sys
import time

import psutil
import pytest

from torchrl_devicekit import testing
from torchrl_devicekit.cli import compare, frame_log, trial
from torchrl_devicekit.cli.frame_log import Entry
from torchrl_devicekit.core.frame_counter import LOG_VARIABLE

#: ``run(speed)`` logs ten seconds at that speed at once.
FAKE = f"""
import json, os, subprocess, sys, time
THREADS = int(os.environ["OMP_NUM_THREADS"])
def run(speed, seconds=10, device=os.environ["TORCHRL_DEVICEKIT_DEVICE"], threads=THREADS):
    with open(os.environ["{LOG_VARIABLE}"], "a") as log:
        for now in range(seconds + 1):
            entry = dict(time=now, frames={{device: speed}}, is_startup=now == 0, threads=threads)
            print(json.dumps(entry), file=log)
"""
QUICK = ("compare", "--devices", "cpu", "--seconds", "2")


@pytest.fixture(autouse=True)
def hurry(monkeypatch):
    monkeypatch.setattr(trial, "_POLL_SECONDS", 0.02)
    monkeypatch.setattr(trial, "_SECONDS_TO_END", 0.1)


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_an_endless_script_is_timed_in_each_setting_after_its_start_up(devicekit, write):
    source = """
        import os, time, gymnasium as gym, torchrl_devicekit as dk

        class Slow(gym.Wrapper):
            def step(self, action):
                time.sleep(0.005 if os.environ["OMP_NUM_THREADS"] == "1" else 0.02)
                return self.env.step(action)

        env = dk.make_env(Slow(gym.make("Pendulum-v1")))
        for _ in range(3):
            env.rollout(1)
        time.sleep(1.1)  # As long as the timing, which must not end here.
        for index, batch in enumerate(dk.make_collector(env, None, frames_per_batch=10)):
            time.sleep(1.1 * (index == 0))
    """
    write("train.py", source)
    code, out, err = devicekit(
        "compare", "--devices", "cpu", "--seconds", "1", "--threads", "1,2", "--json", "train.py"
    )
    rows = json.loads(out)
    assert code == 0 and [list(row) for row in rows] == [["device", "threads", "frames_per_second"]] * 2, err
    speeds = {row["threads"]: row["frames_per_second"] for row in rows}
    # The sleeps in the steps bound both from above. A timing with start-up in it would give less than 10.
    assert 10 < speeds[2] <= 50 and speeds[2] < speeds[1] <= 200


def test_it_prints_a_table_and_the_command_to_use_and_hides_the_scripts_output(devicekit, write):
    write(
        "train.py",
        FAKE + "print('noise')\nassert sys.argv[1:] == ['--json', 'a b']\nrun({1: 50, 2: 98, 3: 100}[THREADS])",
    )
    code, out, err = devicekit(*QUICK, "--threads", "1,2,3", "train.py", "--json", "a b")
    rows = [line.split() for line in out.splitlines() if line.startswith("cpu")]
    assert (code, rows) == (
        0,
        [["cpu", "1", "50.0", "50%"], ["cpu", "2", "98.0", "98%"], ["cpu", "3", "100.0", "100%"]],
    )
    assert out.endswith(
        "TORCHRL_DEVICEKIT_DEVICE=cpu OMP_NUM_THREADS=2 VECLIB_MAXIMUM_THREADS=2 python train.py --json 'a b'\n"
    )
    assert "[3/3] cpu with 3 threads" in err and "once for each setting" in err and "noise" not in out + err


def test_every_real_device_is_tried_by_default(devicekit, write, monkeypatch):
    monkeypatch.setattr(compare, "list_available_devices", lambda: ["mps", "cpu"])
    monkeypatch.setattr(compare, "is_present", lambda kind: True)
    monkeypatch.setenv("TORCHRL_DEVICEKIT_DEVICE", "cpu")
    write("train.py", FAKE + "run(7)")
    code, out, _ = devicekit("compare", "--threads", "1", "--json", "train.py")
    assert (code, json.loads(out)) == (
        0,
        [{"device": name, "threads": 1, "frames_per_second": 7} for name in ("mps", "cpu")],
    )


@pytest.mark.parametrize(
    ("ending", "words", "runs"),
    [
        ("run(5, seconds=1)\nraise KeyError('oops')", "KeyError: 'oops'", 2),
        ("os.kill(os.getpid(), 9)", "got signal 9", 2),
        ("pass", "ended with no frames", 1),
        ("time.sleep(60)", "long wait with no frames", 1),
        ("run(5, seconds=0)", "ended early", 2),
        ("run(5, seconds=0)\ntime.sleep(60)", "too few batches", 2),
        ("run(5, device='cuda')", "ignores the device: its envs were on cuda, expected cpu", 2),
    ],
)
def test_a_script_that_cannot_be_timed_gets_a_message_and_no_figure(devicekit, write, monkeypatch, ending, words, runs):
    if "sleep" in ending:
        monkeypatch.setattr(trial, "PATIENCE", -9)  # One second in all.
    write("train.py", FAKE + ending)
    code, out, err = devicekit(*QUICK, "--threads", "1,2", "--json", "train.py")
    assert (code, json.loads(out), err.count("no figure"), err.count(words)) == (1, [], runs, runs)


def test_a_figure_comes_with_what_makes_it_doubtful(devicekit, write):
    write("train.py", FAKE + "run(5, seconds=1, threads=8)")
    code, _, err = devicekit(*QUICK, "--threads", "1", "train.py")
    assert code == 0 and "5.0 frames/s. The script ended early, so this is from 1.0 s only" in err and "was 8" in err


@pytest.mark.skipif(testing.is_present("mps"), reason="A real mps device cannot be simulated.")
def test_a_simulated_device_is_never_timed(devicekit, write, mps):
    write("train.py", FAKE + "run(5)")
    code, out, _ = devicekit("compare", "--threads", "1", "--json", "train.py")
    assert (code, [row["device"] for row in json.loads(out)]) == (0, ["cpu"])
    code, _, err = devicekit("compare", "--devices", "cpu,mps", "train.py")
    assert code == 2 and "a simulated device cannot be timed" in err


@pytest.mark.parametrize(
    "arguments",
    [
        "--seconds 0 t.py",
        "--seconds nan t.py",
        "--threads 1,x t.py",
        "--threads 0 t.py",
        "--devices tpu t.py",
        "no.py",
        "",
    ],
)
def test_bad_usage_gets_one_line(devicekit, write, arguments):
    write("t.py", "")
    code, out, err = devicekit("compare", *arguments.split())
    assert (code, out, len(err.splitlines())) == (2, "", 1)


@pytest.mark.parametrize(
    ("ending", "code"), [("run(5)", 0), ("os.kill(os.getppid(), 2)", 130), ("os.kill(os.getppid(), 15)", 143)]
)
def test_the_script_and_its_children_are_ended_even_if_they_ignore_the_request(
    devicekit, write, tmp_path, ending, code
):
    source = f"""
import signal
signal.signal(signal.SIGTERM, signal.SIG_IGN)
child = subprocess.Popen(["sleep", "60"])
detached = subprocess.Popen(["sh", "-c", "sleep 60 & echo $!; wait"], start_new_session=True, stdout=subprocess.PIPE)
with open("pids", "w") as file:
    print(os.getpid(), child.pid, detached.pid, int(detached.stdout.readline()), file=file)
time.sleep(0.1)
{ending}
time.sleep(60)
"""
    write("train.py", FAKE + source)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.
    try:
        assert devicekit(*QUICK, "--threads", "1", "train.py")[0] == code
    finally:
        signal.signal(signal.SIGINT, before)
    pids, deadline = [int(pid) for pid in (tmp_path / "pids").read_text().split()], time.monotonic() + 5
    while any(map(is_running, pids)) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not any(map(is_running, pids)) and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_the_longest_stretch_between_start_ups_is_timed_after_its_warm_up():
    times = {0: True, 1: False, 9: True, 10: True, 10.5: False, 11: False, 12: False, 15: False, 16: True, 18: False}
    entries = [Entry(now, {"mps": 10, "cpu": 2}, is_startup, 1) for now, is_startup in times.items()]
    assert trial.measure(entries, warm_up=1) == trial.Timing(frames=24, seconds=4, device="mps", threads=1)
    assert trial.measure(entries[2:5], warm_up=1) is None


@pytest.mark.parametrize(("own", "expected"), [(9, (18, 4, "mps", 4)), (1, (20, 4, "cpu", 1))], ids=["same", "others"])
def test_frames_that_child_processes_have_counted_do_not_count_again(own, expected):
    entries = [Entry(0, {}, True, 4)]
    for now in (2, 4):
        entries += [Entry(now, {"mps": own}, False, 4), *[Entry(now, {"cpu": 5}, False, 1, is_child=True)] * 2]
    assert trial.measure(entries, warm_up=0) == trial.Timing(*expected)


def test_each_frame_counts_once_however_it_is_made_and_random_frames_are_start_up(write, tmp_path, monkeypatch):
    source = """
        import json, os, sys, torch
        from torchrl import envs
        from torchrl.modules import Actor
        from torchrl.collectors import Collector
        import torchrl_devicekit as dk
        from torchrl_devicekit.cli import frame_log
        from torchrl_devicekit.core import frame_counter

        def make(**options):
            return dk.make_env("Pendulum-v1", device="cpu", **options)

        def step_loop(env):
            state = env.reset()
            for _ in range(3):
                state = env.step_and_maybe_reset(env.rand_action(state))[1]
                env.step(env.rand_action(state))

        def collect(kind, env, **options):
            collector = kind(env, None, frames_per_batch=6, total_frames=12, **options)
            list(collector), collector.shutdown()

        def count():
            frame_log._tally.written_at = 0
            frame_log._begin_call(log := os.environ[frame_counter.LOG_VARIABLE], object())  # Writes the rest.
            total = sum(sum(json.loads(line)["frames"].values()) for line in open(log))
            os.remove(log)
            return total

        WAYS = {
            "rollout": lambda: make().rollout(12),
            "callback": lambda: make(num_envs=2).rollout(6, callback=lambda *_: None),
            "steps": lambda: step_loop(make(num_envs=2)),
            "wrapped": lambda: envs.TransformedEnv(make(), envs.StepCounter()).rollout(12),
            "nested": lambda: dk.make_env(envs.SerialEnv(2, make), device="cpu").rollout(6),
            "base env": lambda: dk.GymnasiumEnv("Pendulum-v1").rollout(12),
            "stock collector": lambda: collect(Collector, make(num_envs=3)),
            "collector": lambda: collect(dk.make_collector, make(num_envs=2)),
            "stock env": lambda: collect(dk.make_collector, envs.GymEnv("Pendulum-v1")),
            "workers": lambda: collect(dk.make_collector, make, workers=2),
        }
        if __name__ == "__main__":
            json.dump({name: (way(), count())[1] for name, way in WAYS.items()}, open("counts.json", "w"))
            frame_log._SECONDS_BETWEEN_ENTRIES = 0
            policy = torch.nn.Linear(3, 1)
            list(dk.make_collector(make(), Actor(policy), frames_per_batch=2, total_frames=16, init_random_frames=8))
    """
    write("train.py", source)
    monkeypatch.setenv(LOG_VARIABLE, str(tmp_path / "log"))
    subprocess.run([sys.executable, "-W", "ignore", "train.py"], cwd=tmp_path, check=True, timeout=120)
    counts = json.loads((tmp_path / "counts.json").read_text())
    assert len(counts) == 10 and counts == dict.fromkeys(counts, 12)
    # Each entry is written as a batch begins: four random batches, the policy's first, and three more.
    entries = frame_log.read_log(tmp_path / "log")
    assert [entry.is_startup for entry in entries] == [True] * 6 + [False] * 2
    assert trial.measure(entries, warm_up=0).frames == 4
