"""Compares torchrl_devicekit with stock TorchRL, Stable-Baselines3 and a hand-written loop."""

from __future__ import annotations

import argparse
import importlib.util
import os
import platform
import sys
from importlib.metadata import version
from pathlib import Path

import torch

import torchrl_devicekit as dk
from benchmarks import (
    cpu_copy,
    crossings,
    envpool,
    families,
    growth,
    parallel,
    policies,
    porting,
    speed,
    startup,
    table,
    uneven,
    whole_run,
    whole_run_returns,
    workers,
)
from benchmarks.tasks import IMAGE, Task
from torchrl_devicekit.core.devices import resolve_device

PARTS = (
    *("policies", "short", "whole-run", "transforms", "porting", "speed", "families", "parallel", "workers"),
    *("stock-collector", "resumable", "startup", "cpu-copy", "crossings", "growth", "memory", "busy", "uneven"),
)
#: These take long, and run only when they are named.
LONG_PARTS = ("returns", "soak")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    parser.add_argument(
        "--parts", nargs="+", choices=PARTS + LONG_PARTS, default=PARTS, help="default: all but returns and soak"
    )
    parser.add_argument("--device", default="cpu", help="where the policy lives; some parts always use the CPU")
    parser.add_argument(
        "--envs", nargs="+", default=["Pendulum-v1", "InvertedDoublePendulum-v5", "HalfCheetah-v5", IMAGE]
    )
    parser.add_argument("--num-envs", nargs="+", type=int, default=[1, 16])
    parser.add_argument("--frames", type=int, default=2000, help="in a batch")
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--soak-frames", type=int, default=1_000_000)
    parser.add_argument("--ray", action="store_true", help="also compare Ray, and soak on it")
    parser.add_argument("--plot", type=Path, default=Path("runs/benchmark.png"))
    options = parser.parse_args(argv)
    if options.repeats < 1 or min(options.num_envs) < 1 or any(options.frames % n for n in [*options.num_envs, 10]):
        parser.error("expected --repeats of at least 1, and --frames that is a multiple of 10 and of each --num-envs")
    try:
        device = resolve_device(options.device)
    except dk.DeviceKitError as error:
        sys.exit(f"error: {error}")

    torch.set_num_threads(1)
    print(_machine(device))
    pendulum = Task("Pendulum-v1", 1, options.frames, device)
    sizes = options.frames, options.repeats
    if "policies" in options.parts:
        policies.compare(*sizes, device)
    if "short" in options.parts:
        policies.short_batches(*sizes, device)
    if "whole-run" in options.parts:
        table.show(*whole_run.measure(options.repeats, device))
    if "busy" in options.parts:
        table.show(*whole_run.measure_beside_a_busy_process())
    if "returns" in options.parts:
        table.show(*whole_run_returns.measure_ppo())
        table.show(*whole_run_returns.measure_sac())
    if "stock-collector" in options.parts:
        policies.under_stock_collector(options.repeats)
    if "resumable" in options.parts:
        policies.resumable(options.repeats)
    if "transforms" in options.parts:
        policies.transforms(*sizes, device)
    if "porting" in options.parts:
        table.show(*porting.measure(*sizes))
    if "speed" in options.parts:
        tasks = [Task(name, count, options.frames, device) for name in options.envs for count in options.num_envs]
        speed.run(tasks, options.repeats, options.plot)
    if "families" in options.parts:
        table.show(*families.measure(*sizes))
        if importlib.util.find_spec("envpool"):
            table.show(*envpool.measure(*sizes))
        else:
            print("EnvPool is left out: it is not installed.")
    if "parallel" in options.parts:
        table.show(*parallel.measure(*sizes))
    if "startup" in options.parts and sys.platform == "linux":
        table.show(*startup.measure(options.repeats))
    if "cpu-copy" in options.parts:
        table.show(*cpu_copy.measure(options.repeats))
    if "crossings" in options.parts:
        crossings.run(Task("Pendulum-v1", 1, min(options.frames, 1000), device))
    if "growth" in options.parts:
        growth.time_a_frame(pendulum, options.repeats)
    if "memory" in options.parts:
        growth.peak_memory(options.frames, device)
    if "workers" in options.parts:
        workers.compare(options.frames, options.repeats, device, options.ray)
    if "uneven" in options.parts:
        table.show(*uneven.measure(options.repeats))
    if "soak" in options.parts:
        workers.soak(options.soak_frames, device, "ray" if options.ray else "local")


def _machine(device: torch.device) -> str:
    described = Path("/proc/cpuinfo").read_text().splitlines() if sys.platform == "linux" else []
    names = (line.partition(": ")[2] for line in described if line.startswith("model name"))
    hardware = f"{next(names, platform.processor())}, {os.cpu_count()} cores, {platform.system()}"
    target = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    simulated = " (SIMULATED: its times mean nothing)" if device.type != "cpu" and dk.testing.active() else ""
    packages = ", ".join(f"{name} {version(name)}" for name in ("torch", "torchrl", "gymnasium", "stable-baselines3"))
    return f"{hardware}; device: {target}{simulated}\nPython {platform.python_version()}, {packages}"


if __name__ == "__main__":
    main()
