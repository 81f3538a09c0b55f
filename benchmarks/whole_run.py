"""The time of whole runs, collecting and learning together, beside Stable-Baselines3's with the same sizes."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib.util
import io
import math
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

import torch
from stable_baselines3.common.base_class import BaseAlgorithm

import torchrl_devicekit as dk
from benchmarks import whole_run_loops as loops
from benchmarks import whole_run_peers as peers
from benchmarks.pairs import Table
from benchmarks.timing import judged
from tutorials import ppo_mps, sac

#: The most that a ratio may be. The goals are 0.45 for PPO and 0.5 for the others on the CPU, and 0.2 on a GPU.
CPU_TARGETS = {"PPO": 0.62, "SAC": 0.85, "TD3": 1.0, "DQN": 0.8}
GPU_TARGETS = {"PPO": 0.5, "SAC": 0.5, "Atari DQN": 0.5}
BUSY_TARGET = 1.25
#: Keeps a core busy for as long as the process that started it lives.
_SPIN = "import os, sys\nwhile os.getppid() == int(sys.argv[1]): sum(range(100_000))"


@dataclasses.dataclass
class Race:
    """One algorithm's two sides. ``run(device, frames)`` trains ours, and ``build_peer(device)`` builds theirs."""

    name: str
    frames_per_turn: int
    updates_per_turn: int
    #: Those before the first turn, which lead to no update.
    random_frames: int
    run: Callable[[str, int], None]
    build_peer: Callable[[str], BaseAlgorithm]


def list_races(
    ppo_options: ppo_mps.Options | None = None, sac_options: sac.Options | None = None, frames: int = 80
) -> list[Race]:
    """The algorithms with small networks. ``frames`` is the length of a turn of SAC and TD3."""
    ppo, soft = ppo_options or ppo_mps.Options(), sac_options or sac.Options()
    updates = ppo.epochs * math.ceil(ppo.frames_per_batch / ppo.sub_batch_size)
    run_ppo, run_sac = partial(_run_tutorial, ppo_mps, ppo), partial(_run_tutorial, sac, soft)
    return [
        Race("PPO", ppo.frames_per_batch, updates, 0, run_ppo, partial(peers.build_ppo, ppo)),
        Race("SAC", frames, frames, soft.random_frames, run_sac, partial(peers.build_sac, soft)),
        Race("TD3", frames, 3 * frames // 2, loops.RANDOM_FRAMES, loops.td3, peers.build_td3),
        Race("DQN", 8 * frames, 2 * frames, loops.RANDOM_FRAMES, loops.dqn, peers.build_dqn),
    ]


def make_atari_race(**sizes: Any) -> Race:
    """The Atari tutorial, with a batch a turn. It needs the atari extra."""
    from tutorials import atari_dqn

    def run(device: str, frames: int) -> None:
        settings = dataclasses.replace(options, device=device, total_frames=frames)
        with quiet_folder(), contextlib.closing(atari_dqn.build_env(settings)) as env:
            atari_dqn.train(env, atari_dqn.build_actor(env), settings)

    options = atari_dqn.Options(**sizes)
    batch, before = options.frames_per_batch, options.random_frames - options.frames_per_batch
    return Race("Atari DQN", batch, options.updates_per_batch, before, run, partial(peers.build_atari_dqn, options))


def measure(repeats: int, device: torch.device, races: list[Race] | None = None) -> Table:
    """Each algorithm with its default flags: the medians of ``repeats`` pairs of turns, both sides on ``device``."""
    has_atari = all(map(importlib.util.find_spec, ("ale_py", "cv2")))
    clock, targets = ("CPU", CPU_TARGETS) if device.type == "cpu" else ("wall", GPU_TARGETS)
    rows: list[list[object]] = []
    for race in races or list_races() + ([make_atari_race()] if has_atari else []):
        pairs, mode = _take_turns(race, device, repeats)
        rows.append([race.name, mode, *_summarize(pairs, 1e6 / race.frames_per_turn, targets.get(race.name))])
    return (
        f"Whole runs on {device}: µs of {clock} time a frame, start-up aside, median of {repeats} paired turns",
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


def _take_turns(race: Race, device: torch.device, repeats: int) -> tuple[list[tuple[float, float]], str]:
    """The seconds of each of our turns and of one of Stable-Baselines3 after it, and the mode of our update.

    Our script runs as it is, and gives up its turn after a number of updates.
    """
    pairs: list[tuple[float, float]] = []
    modes: list[str] = []
    peer, call, began = race.build_peer(str(device)), dk.Update.__call__, 0.0

    def read_clock() -> float:
        torch.get_device_module(device).synchronize()
        return time.process_time() if device.type == "cpu" else time.perf_counter()

    def update_and_switch(update: dk.Update, minibatch: Any) -> Any:
        nonlocal began
        results = call(update, minibatch)
        modes.append(update.mode)
        if len(modes) % race.updates_per_turn == 0:
            switched = read_clock()
            peer.learn(race.frames_per_turn + (0 if pairs else race.random_frames), reset_num_timesteps=False)
            pairs.append((switched - began, read_clock() - switched))
            began = read_clock()
        return results

    with mock.patch.object(dk.Update, "__call__", update_and_switch):
        race.run(str(device), race.random_frames + (1 + repeats) * race.frames_per_turn)
    return pairs[1:], modes[-1]  # In the first turn both sides start up, and our update is recorded.


def _run_tutorial(tutorial: ModuleType, options: Any, device: str, frames: int) -> None:
    with quiet_folder() as out:
        tutorial.train(dataclasses.replace(options, device=device, total_frames=frames, out=out, eval_episodes=1))


def _summarize(pairs: list[tuple[float, float]], unit: float, target: float | None) -> list[object]:
    """The cells of both median times, the range and the median of their ratios, the target and the verdict."""
    times = [f"{unit * statistics.median(column):.0f}" for column in zip(*pairs, strict=True)]
    ratios = [ours / theirs for ours, theirs in pairs]
    ratio = statistics.median(ratios)
    verdict = judged(ratio, target) if target else [f"{ratio:.2f}", "", ""]
    return [*times, f"{min(ratios):.2f} to {max(ratios):.2f}", *verdict]
