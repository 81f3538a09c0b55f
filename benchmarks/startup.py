"""What it costs to start parallel envs, beside Gymnasium's spawned ones. Linux only, which has the fork server."""

from __future__ import annotations

import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from benchmarks import pairs
from benchmarks.timing import judged

NAME = "HalfCheetah-v5"
PROCESSES = 8
#: The most that either ratio may be.
TARGET = 2.5

_SCRIPT = """
{imports}

if __name__ == "__main__":
    input("imported\\n")
    env = {make}
    env.reset()
    input("started\\n")
    env.close()
"""
_OURS = _SCRIPT.format(
    imports="import torch, torchrl.envs\nfrom torchrl_devicekit import make_env",
    make=f"make_env({NAME!r}, device='cpu', num_envs={PROCESSES}, parallel=True)",
)
_GYMNASIUM = _SCRIPT.format(
    imports="import gymnasium",
    make=f"gymnasium.make_vec({NAME!r}, {PROCESSES}, 'async', vector_kwargs={{'context': 'spawn'}})",
)


def measure(repeats: int) -> pairs.Table:
    turns = [(_run_script(_OURS), _run_script(_GYMNASIUM)) for _ in range(repeats)]
    rows: list[list[object]] = []
    for index, (name, form) in enumerate([("CPU time, s", ".1f"), ("PSS of all children, MB", ".0f")]):
        costs = [(ours[index], theirs[index]) for ours, theirs in turns]
        medians = [format(statistics.median(column), form) for column in zip(*costs, strict=True)]
        rows.append([name, *medians, *judged(statistics.median(ours / theirs for ours, theirs in costs), TARGET)])
    title = f"Starting and resetting {PROCESSES} {NAME} processes: median of {repeats} paired turns"
    return title, ["", "ours", "Gymnasium", "ratio", "target", "verdict"], rows


def _run_script(text: str) -> tuple[float, float]:
    """The CPU seconds of the script after its imports and of all its descendants, and the megabytes of those."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "start.py")).write_text(text)
        with subprocess.Popen([sys.executable, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as script:
            assert script.stdin is not None and script.stdout is not None
            parent = psutil.Process(script.pid)
            script.stdout.readline()
            importing = sum(parent.cpu_times()[:4])
            script.stdin.write(b"\n")
            script.stdin.flush()
            if script.stdout.readline() != b"started\n":
                raise RuntimeError(f"This script did not start its envs:\n{text}")
            children = parent.children(recursive=True)
            seconds = sum(sum(process.cpu_times()[:4]) for process in (parent, *children)) - importing
            megabytes = sum(child.memory_full_info().pss for child in children) / 1e6
            script.communicate(b"\n")
    return seconds, megabytes
