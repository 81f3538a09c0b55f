"""The time of whole runs, collecting and learning together, beside Stable-Baselines3's with the same sizes."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

from stable_baselines3.common.base_class import BaseAlgorithm

from benchmarks import whole_run_loops as loops
from benchmarks import whole_run_peers as peers
from benchmarks.pairs import Table
from benchmarks.timing import judged
from tutorials import ppo_mps, sac

#: The most that a ratio may be, by the algorithm and by whether its update is traced.
TARGETS = {("PPO", False): 0.8, ("PPO", True): 0.65, ("SAC", False): 1.1, ("SAC", True): 0.9}
BUSY_TARGET = 1.25
#: Keeps a core busy for as long as the process that started it lives.
_SPIN = "import os, sys\nwhile os.getppid() == int(sys.argv[1]): sum(range(100_000))"


@dataclasses.dataclass
class Race:
    """One algorithm's two sides. ``run(traced, turns, switch)`` calls ``switch`` before its turns, and after each."""

    name: str
    frames_per_turn: int
    run: Callable[[bool, int, Callable[[], None]], None]
    build_peer: Callable[[], BaseAlgorithm]


def list_races(
    ppo_options: ppo_mps.Options | None = None, sac_options: sac.Options | None = None, frames: int = 80
) -> list[Race]:
    """The four algorithms. ``frames`` is the length of a turn of SAC and TD3."""
    ppo, soft = ppo_options or ppo_mps.Options(), sac_options or sac.Options()
    batch, soft = ppo.frames_per_batch, dataclasses.replace(soft, checkpoint_every=frames)
    return [
        Race("PPO", batch, partial(_run_tutorial, ppo_mps, ppo, batch, saves=True), partial(peers.build_ppo, ppo)),
        # The tutorial saves once in 5,000 frames, so a checkpoint in each short turn would count far too often.
        Race("SAC", frames, partial(_run_tutorial, sac, soft, frames, saves=False), partial(peers.build_sac, soft)),
        Race("TD3", frames, partial(_run_loop, loops.td3, frames), peers.build_td3),
        Race("DQN", 8 * frames, partial(_run_loop, loops.dqn, 8 * frames), peers.build_dqn),
    ]


def measure(repeats: int, races: list[Race] | None = None) -> Table:
    """Each algorithm, plain and traced: the medians of ``repeats`` pairs of turns on the CPU."""
    rows: list[list[object]] = []
    for race in races or list_races():
        for traced in (False, True):
            pairs = _take_turns(race, traced, repeats)
            cells = _summarize(pairs, 1e6 / race.frames_per_turn, TARGETS.get((race.name, traced)))
            rows.append([race.name, "traced" if traced else "plain", *cells])
    return (
        f"Whole runs: µs of CPU time a frame, start-up aside, median of {repeats} paired turns",
        ["algorithm", "update", "ours", "SB3", "range", "ratio", "target", "verdict"],
        rows,
    )


def measure_beside_a_busy_process(repeats: int = 3, frames: int = 4000) -> Table:
    """The wall time of the PPO tutorial's command when the user has set no thread count, and when they ask for one."""
    unset = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}

    def time_command(**variables: str) -> float:
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, ppo_mps.__file__, "--device=cpu", f"--total-frames={frames}", f"--out={folder}"]
            began = time.perf_counter()
            subprocess.run(command, env=unset | variables, check=True, capture_output=True)
            return time.perf_counter() - began

    with subprocess.Popen([sys.executable, "-c", _SPIN, str(os.getpid())]) as busy:
        try:
            pairs = [(time_command(), time_command(OMP_NUM_THREADS="1")) for _ in range(repeats)]
        finally:
            busy.kill()
    return (
        f"The PPO tutorial beside one busy process: seconds of wall time for {frames:,} frames, median of {repeats}",
        ["no count set", "one thread", "range", "ratio", "target", "verdict"],
        [_summarize(pairs, 1, BUSY_TARGET)],
    )


@contextlib.contextmanager
def quiet_folder() -> Iterator[Path]:
    """A temporary folder for a tutorial's files. What the tutorial prints is dropped."""
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        yield Path(folder)


def _take_turns(race: Race, traced: bool, repeats: int) -> list[tuple[float, float]]:
    """The CPU seconds of each of our turns, and of one of Stable-Baselines3 after it."""
    peer, began = race.build_peer(), None
    pairs: list[tuple[float, float]] = []

    def switch() -> None:
        nonlocal began
        if began is not None:
            switched = time.process_time()
            peer.learn(race.frames_per_turn, reset_num_timesteps=False)
            pairs.append((switched - began, time.process_time() - switched))
        began = time.process_time()

    warm_up = 1 + loops.RANDOM_FRAMES // race.frames_per_turn  # Up to the first update, which records the trace.
    race.run(traced, warm_up + repeats, switch)
    return pairs[warm_up:]


def _run_tutorial(
    tutorial: ModuleType, options: Any, frames: int, traced: bool, turns: int, switch: Callable[[], None], saves: bool
) -> None:
    """The tutorial itself runs, and gives up its turn where it saves a checkpoint."""
    save = tutorial.save

    def save_and_switch(*arguments: Any, **keywords: Any) -> None:
        if saves:
            save(*arguments, **keywords)
        switch()

    with quiet_folder() as out, mock.patch.object(tutorial, "save", save_and_switch):
        settings = {"device": "cpu", "total_frames": turns * frames, "out": out, "eval_episodes": 1, "trace": traced}
        tutorial.train(dataclasses.replace(options, **settings))


def _run_loop(
    loop: Callable[[bool], Iterator[int]], frames: int, traced: bool, turns: int, switch: Callable[[], None]
) -> None:
    switch()
    for count in loop(traced):
        if count % frames == 0:
            switch()
        if count >= turns * frames:
            break


def _summarize(pairs: list[tuple[float, float]], unit: float, target: float | None) -> list[object]:
    """The cells of both median times, the range and the median of their ratios, the target and the verdict."""
    times = [f"{unit * statistics.median(column):.0f}" for column in zip(*pairs, strict=True)]
    ratios = [ours / theirs for ours, theirs in pairs]
    ratio = statistics.median(ratios)
    verdict = judged(ratio, target) if target else [f"{ratio:.2f}", "", ""]
    return [*times, f"{min(ratios):.2f} to {max(ratios):.2f}", *verdict]
