"""What acting on the CPU costs a short batch under simulated MPS, beside release 0dbcdeb.

The simulated device runs on the CPU, so this times the package's own work and no hardware.
"""

from __future__ import annotations

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.pairs import COLUMNS, Table
from benchmarks.timing import judged

RELEASE = "0dbcdeb"
FRAMES, BATCHES = 8, 50
ROOT = Path(__file__).parents[1]


def measure(repeats: int) -> Table:
    """Each version runs in a process of its own, and they take turns. The release comes from git's history."""
    with tempfile.TemporaryDirectory() as release, contextlib.ExitStack() as stack:
        archive = subprocess.run(["git", "archive", RELEASE, "torchrl_devicekit"], cwd=ROOT, capture_output=True)
        if archive.returncode:
            return f"The CPU copy is left out: this checkout lacks commit {RELEASE}.", COLUMNS, []
        subprocess.run(["tar", "-x", "-C", release], input=archive.stdout, check=True)
        children = [stack.enter_context(_start(folder)) for folder in (str(ROOT), release)]
        turns = [[_take_turn(child) for child in children] for _ in range(1 + repeats)][1:]
    times = [f"{1e6 * statistics.median(seconds) / (FRAMES * BATCHES):.0f}" for seconds in zip(*turns, strict=True)]
    cells: list[object] = [*times, *judged(statistics.median(ours / other for ours, other in turns), 0.65)]
    return f"Batches of {FRAMES} frames that act on the CPU under simulated MPS, over {RELEASE}", COLUMNS, [cells]


def _start(folder: str) -> subprocess.Popen[str]:
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([folder, str(ROOT)])}
    command = [sys.executable, "-m", __name__]
    return subprocess.Popen(
        command, cwd=folder, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )


def _take_turn(child: subprocess.Popen[str]) -> float:
    assert child.stdin is not None and child.stdout is not None
    print(file=child.stdin, flush=True)
    return float(child.stdout.readline())


def _serve_turns() -> None:
    """For each line of input, collect and print the CPU time that it took."""
    from tensordict.nn import TensorDictSequential
    from torchrl.modules import MLP, EGreedyModule, QValueActor

    import torchrl_devicekit as dk

    with dk.testing.simulate("mps"):
        env = dk.make_env("CartPole-v1", seed=0)
        greedy = QValueActor(MLP(4, 2, num_cells=[64, 64]), spec=env.action_spec)
        policy = TensorDictSequential(greedy, EGreedyModule(env.action_spec)).to(env.device)
        collector = dk.make_collector(env, policy, frames_per_batch=FRAMES)
        for _ in sys.stdin:
            began = time.process_time()
            for _ in range(BATCHES):
                collector.next()
            assert getattr(collector, "act_on", None) == "cpu"
            print(time.process_time() - began, flush=True)


if __name__ == "__main__":
    _serve_turns()
