"""``devicekit compare``."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import json
import os
import shlex
import signal
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass

from torchrl_devicekit.cli.trial import Trial, run_trial
from torchrl_devicekit.core.devices import DEVICE_VARIABLE, list_available_devices, resolve_device
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.testing import is_present

# Timings of a few seconds differ by about this share from run to run.
_NOISE = 0.05


@dataclass(frozen=True)
class Row:
    """The speed of the script in one setting. The fields are those of the JSON."""

    device: str
    threads: int
    frames_per_second: float


def main(arguments: argparse.Namespace) -> int:
    """Time the script in each setting, and print the speeds. Return 1 if a setting gave no figure, and else 0."""
    argv, seconds = arguments.script, arguments.seconds
    if os.name != "posix":
        raise DeviceKitError("It needs Linux or macOS, where it can end a script together with its children.")
    settings = list(itertools.product(_list_devices(arguments.devices), arguments.threads or _list_thread_counts()))
    _say(f"Timing {argv[0]} for {seconds:g} s in each setting, after its start-up.")
    _say("Its side effects, such as writing files, happen once for each setting.")
    rows = []
    with _exit_on_signals():
        for number, (device, threads) in enumerate(settings, 1):
            _say(f"[{number}/{len(settings)}] {_describe(device, threads)}: ", end="")
            trial = run_trial(argv, _make_variables(device, threads), seconds)
            if problem := _find_problem(trial, device):
                _say(f"no figure. {problem}")
                if not trial.made_frames and not trial.exit_code:
                    break  # No other setting would change that.
            elif trial.timing is not None:
                rows.append(Row(device, threads, trial.timing.frames / trial.timing.seconds))
                _say(" ".join([f"{rows[-1].frames_per_second:,.1f} frames/s.", *_list_doubts(trial, threads, seconds)]))
    if arguments.json:
        print(json.dumps([asdict(row) for row in rows], indent=2))
    elif rows:
        print(format_table(rows, argv))
    return 0 if len(rows) == len(settings) else 1


def format_table(rows: list[Row], argv: list[str]) -> str:
    """Return the speeds as a table, and under it the command that runs the script in the best setting."""
    top = max(row.frames_per_second for row in rows)
    # Among those that are as fast as can be told, fewer threads suffer less from other busy programs.
    close = [row for row in rows if row.frames_per_second >= (1 - _NOISE) * top]
    best = min(close, key=lambda row: (row.threads, -row.frames_per_second))
    lines = ["", f"{'device':<8}{'threads':>8}{'frames/s':>13}{'of the fastest':>16}"]
    for row in rows:
        speed = row.frames_per_second
        lines.append(f"{row.device:<8}{row.threads:>8}{speed:>13,.1f}{speed / top:>16.0%}")
    variables = [f"{name}={value}" for name, value in _make_variables(best.device, best.threads).items()]
    lines += ["", f"Use {_describe(best.device, best.threads)}:", f"  {shlex.join([*variables, 'python', *argv])}"]
    return "\n".join(lines)


def _list_devices(asked: list[str] | None) -> list[str]:
    """Return the devices to time. A device that is only simulated is none of them, since its speed means nothing."""
    real = [kind for kind in list_available_devices() if kind == "cpu" or is_present(kind)]
    for name in asked or ():
        if name.partition(":")[0] not in real:
            raise DeviceKitError(
                f"--devices names {name!r}, but this machine has {', '.join(real)}. Name some of those: "
                "a simulated device cannot be timed."
            )
        resolve_device(name)  # Refuses an index that is not there.
    return asked or real


def _list_thread_counts() -> list[int]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return sorted({1, min(4, cores), cores})


def _make_variables(device: str, threads: int) -> dict[str, str]:
    """Apple's Accelerate, which multiplies a Mac's matrices, reads only the last."""
    return {DEVICE_VARIABLE: device, "OMP_NUM_THREADS": str(threads), "VECLIB_MAXIMUM_THREADS": str(threads)}


def _find_problem(trial: Trial, device: str) -> str | None:
    """Return why a trial gives no figure for ``device``, if it does not."""
    if trial.exit_code:
        how = f"failed with exit code {trial.exit_code}" if trial.exit_code > 0 else f"got signal {-trial.exit_code}"
        return "\n    ".join([f"The script {how}.", *trial.output])
    if not trial.made_frames:
        when = "ended with" if trial.exit_code == 0 else "was stopped after a long wait with"
        return (
            f"The script {when} no frames. Only those that pass through make_env's envs or make_collector count. "
            "If it starts slowly, raise --seconds."
        )
    if trial.timing is None and trial.exit_code == 0:
        return "The script ended early, before it could be timed. Pass it arguments that make it run longer."
    if trial.timing is None:
        return (
            "The script made too few batches to be timed, after its start-up and its init_random_frames. "
            "This setting may be very slow. If not, raise --seconds."
        )
    if trial.timing.device != device.partition(":")[0]:
        found = trial.timing.device
        remark = " A simulated device is never timed." if found != "cpu" and not is_present(found) else ""
        return (
            f"The script ignores the device: its envs were on {found}, expected {device}. "
            f"Leave make_env's device at 'auto', and put the policy on env.device.{remark}"
        )
    return None


def _list_doubts(trial: Trial, threads: int, seconds: float) -> Iterator[str]:
    """Yield what a reader of this trial's figure should know about it."""
    assert trial.timing is not None
    if trial.timing.seconds < seconds:
        why = "ended early" if trial.exit_code == 0 else "was slow to settle"
        yield f"The script {why}, so this is from {trial.timing.seconds:.1f} s only."
    if trial.timing.threads != threads:
        yield f"Torch's thread count was {trial.timing.threads}: the script, MKL_NUM_THREADS or the machine has set it."


@contextlib.contextmanager
def _exit_on_signals() -> Iterator[None]:
    """Turn a kill or a closed terminal into an exception, as Ctrl-C is, so that the script is ended too."""
    with contextlib.ExitStack() as stack:
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
            if signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, lambda received, _: sys.exit(128 + received))
                stack.callback(signal.signal, number, signal.SIG_DFL)
        yield


def _describe(device: str, threads: int) -> str:
    return f"{device} with {threads} thread{'s' * (threads > 1)}"


def _say(text: str, end: str = "\n") -> None:
    print(text, end=end, file=sys.stderr, flush=True)
