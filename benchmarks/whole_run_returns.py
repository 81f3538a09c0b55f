"""What the tutorials learn, beside Stable-Baselines3 with the same sizes and frames. Returns do not depend on load."""

from __future__ import annotations

import dataclasses
import statistics
from collections.abc import Callable
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm

from benchmarks import whole_run_peers as peers
from benchmarks.pairs import Table
from benchmarks.whole_run import quiet_folder
from tutorials import ppo_mps, sac


def measure_ppo(seeds: int = 10, options: ppo_mps.Options | None = None) -> Table:
    """The PPO tutorial as its command runs it."""
    return _compare("PPO", ppo_mps.ENV, ppo_mps.train, peers.build_ppo, options or ppo_mps.Options(), seeds)


def measure_sac(seeds: int = 3, options: sac.Options | None = None) -> Table:
    """The SAC tutorial on a task that a CPU learns in minutes."""
    options = options or sac.Options(env="Pendulum-v1", total_frames=5000)
    return _compare("SAC", options.env, sac.train, peers.build_sac, options, seeds)


def _compare(
    name: str,
    env: str,
    train: Callable[[Any], float],
    build_peer: Callable[[Any], BaseAlgorithm],
    options: ppo_mps.Options | sac.Options,
    seeds: int,
) -> Table:
    returns: dict[str, list[float]] = {"tutorial": [], "SB3": []}
    for seed in range(seeds):
        with quiet_folder() as out:
            run = dataclasses.replace(options, device="cpu", seed=seed, out=out)
            returns["tutorial"].append(train(run))
            returns["SB3"].append(peers.train_and_evaluate(build_peer(run), env, run))
    return (
        f"{name} on {env}: the eval return after {options.total_frames:,} frames, for seeds 0 to {seeds - 1}",
        ["", "median", "range", "by seed"],
        [[side, *_summarize(values)] for side, values in returns.items()],
    )


def _summarize(returns: list[float]) -> list[str]:
    each = " ".join(f"{value:,.0f}" for value in returns)
    return [f"{statistics.median(returns):,.0f}", f"{min(returns):,.0f} to {max(returns):,.0f}", each]
