"""``devicekit run``."""

from __future__ import annotations

import argparse
import atexit
import builtins
import contextlib
import gc
import io
import linecache
import os
import shutil
import sys
import tempfile
import types
from collections.abc import Iterator
from pathlib import Path

from torchrl_devicekit.testing import Hotspot, Simulation
from torchrl_devicekit.testing.device import internals, lifecycle
from torchrl_devicekit.testing.device.faults import FaultLog, get_fault

_HOTSPOTS = 15


def main(arguments: argparse.Namespace) -> int:
    """Run the script as ``python`` would, on a simulated device, and return its exit code."""
    if not arguments.keep_going:
        return _simulate(arguments, None)

    # Not a TemporaryDirectory, which an exit handler removes.
    log, pid = FaultLog(tempfile.mkdtemp(prefix="devicekit-")), os.getpid()
    try:
        code = _simulate(arguments, log)
        if arguments.owns_process:
            internals.finish_interpreter()
    finally:
        found = os.getpid() == pid and _show_faults(log, arguments.simulate)  # A script may fork.
    return 1 if found else code


def _simulate(arguments: argparse.Namespace, log: FaultLog | None) -> int:

    with contextlib.ExitStack() as stack:
        sim = stack.enter_context(lifecycle.simulating(arguments.simulate, profile=arguments.profile, log=log))
        module = stack.enter_context(_install_main(arguments.script))
        code, pid = 1, os.getpid()
        stack.callback(lambda: _note_if_unused(sim) if code == 0 and os.getpid() == pid else None)  # A script may fork.
        if arguments.profile:
            stack.callback(_show_profile, sim)
        if arguments.owns_process:
            stack.callback(_flush_open_files)
            # The script's threads and exit handlers run on after its last line, and they need the device too.
            atexit.register(stack.pop_all().close)
        code = _execute(module)
        return code


def _note_if_unused(sim: Simulation) -> None:
    if not sim.used:
        _print_after_script(
            f"devicekit run: note: the script's main process never used the simulated {sim.kind} device, so this run "
            "shows nothing about it. Take the device from torchrl_devicekit.detect_device(), or name it."
        )


def _flush_open_files() -> None:
    """Flush the script's files. At exit, the garbage collector may close one before its buffer is written."""
    for item in gc.get_objects():
        if type(item) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with contextlib.suppress(ValueError, OSError):  # Closed already, or a pipe that nothing reads.
                item.flush()


@contextlib.contextmanager
def _install_main(argv: list[str]) -> Iterator[types.ModuleType]:
    """Install a ``__main__`` with a file and no spec, which is how spawned workers know to import the script."""
    module = types.ModuleType("__main__")
    vars(module).update(__file__=os.path.abspath(argv[0]), __builtins__=builtins, __cached__=None)
    saved = sys.argv, sys.path[0], sys.modules["__main__"]
    sys.argv, sys.path[0], sys.modules["__main__"] = list(argv), os.path.dirname(os.path.realpath(argv[0])), module
    try:
        yield module
    finally:
        sys.argv, sys.path[0], sys.modules["__main__"] = saved


def _execute(module: types.ModuleType) -> int:
    path = str(module.__file__)
    try:
        exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(module))
    except SystemExit as ending:
        if ending.code is None or isinstance(ending.code, int):
            return ending.code or 0
        print(ending.code, file=sys.stderr)
        return 1
    except BaseException as error:
        errors = _list_linked_errors(error, [])
        for each in errors:
            _hide_own_frames(each)
        sys.excepthook(type(error), error, error.__traceback__)
        for fix in {fault.fix for fault in map(get_fault, errors) if fault and fault.code == "float64"}:
            _print_after_script(f"\ndevicekit run: MPS has no float64. {fix}")
        return 130 if isinstance(error, KeyboardInterrupt) else 1
    return 0


def _list_linked_errors(error: BaseException | None, found: list[BaseException]) -> list[BaseException]:
    """Add ``error`` and all the errors that its traceback would show to ``found``, and return that."""
    if error is not None and not any(error is other for other in found):
        found.append(error)
        for other in (error.__cause__, error.__context__, *getattr(error, "exceptions", ())):
            _list_linked_errors(other, found)
    return found


def _hide_own_frames(error: BaseException) -> None:
    """Remove our frames from a traceback, so that it ends where it would on hardware."""
    entries, entry = [], error.__traceback__
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    error.__traceback__ = None
    for entry in reversed(entries):
        name = entry.tb_frame.f_globals.get("__name__", "")
        if name != __name__ and not name.startswith("torchrl_devicekit.testing."):
            entry.tb_next, error.__traceback__ = error.__traceback__, entry


def _show_faults(log: FaultLog, kind: str) -> bool:
    """Print each distinct fault, remove the log, and return whether there was one."""
    counts = log.read()
    shutil.rmtree(log.folder, ignore_errors=True)
    if not counts:
        return False
    lines = []
    for fault, count in counts.items():
        lines += ["", f"{_shorten(fault.location)}: [{fault.code}] {count:,} time{'s' * (count > 1)}"]
        lines += [f"  found: {fault.found}", f"  fix:   {fault.fix}"]
    lines += ["", f"FAILED on simulated {kind}: {len(counts)} device fault{'s' * (len(counts) > 1)}."]
    _print_after_script("\n".join(lines))
    return True


def _shorten(path: str) -> str:
    return path.rpartition("site-packages" + os.sep)[2].removeprefix(os.getcwd() + os.sep)


def _show_profile(sim: Simulation) -> None:
    counts = sim.counts
    lines = [
        f"\nTraffic with the simulated {sim.kind} device, workers not included: {counts.uploads} uploads "
        f"({counts.bytes_up:,} bytes), {counts.downloads} downloads ({counts.bytes_down:,} bytes), {counts.waits} waits"
        f", {counts.operators} operators",
        *_format_hotspots(sim.hotspots(), {"uploads": 9, "downloads": 11, "waits": 9}),
        *_format_hotspots(sim.hotspots(by="operators"), {"operators": 9}),
    ]
    _print_after_script("\n".join(lines))


def _format_hotspots(spots: list[Hotspot], widths: dict[str, int]) -> Iterator[str]:
    """Yield the lines of a table that has a column of the given width for each named count."""
    if spots:
        yield "\n" + "".join(f"{name:>{width}}" for name, width in widths.items()) + "  line"
    for spot in spots[:_HOTSPOTS]:
        numbers = "".join(f"{getattr(spot, name):>{width}}" for name, width in widths.items())
        source = linecache.getline(spot.filename, spot.lineno).strip()
        yield f"{numbers}  {_shorten(spot.filename)}:{spot.lineno}  {source:.80}"
    if len(spots) > _HOTSPOTS:
        yield f"and {len(spots) - _HOTSPOTS} quieter lines"


def _print_after_script(text: str) -> None:
    sys.stdout.flush()
    print(text, file=sys.stderr, flush=True)
