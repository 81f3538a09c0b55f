"""One trial of ``devicekit compare``: run a script in one setting, read its frame log, and end it."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from torchrl_devicekit.cli.frame_log import Entry, read_log
from torchrl_devicekit.core.frame_counter import LOG_VARIABLE

#: A script is ended after this many seconds and five times the seconds that it is to be timed for.
PATIENCE = 45.0
# After start-up, this share of the seconds to time passes first. A loop of single steps shows no first batch.
_WARM_UP = 0.2
_POLL_SECONDS, _SECONDS_TO_END = 0.2, 2.0
_OUTPUT_LINES, _OUTPUT_BYTES = 12, 4000


@dataclass(frozen=True)
class Timing:
    """The frames of a stretch of a run, the type of the device that had most of them, and torch's thread count."""

    frames: int
    seconds: float
    device: str
    threads: int


@dataclass(frozen=True)
class Trial:
    """How a run went. ``exit_code`` is ``None`` if we ended it, and ``output`` is the end of what it printed."""

    timing: Timing | None
    made_frames: bool
    exit_code: int | None
    output: list[str]


def run_trial(argv: Sequence[str], variables: dict[str, str], seconds: float) -> Trial:
    """Run ``python *argv`` with these further environment variables, until it has been timed for ``seconds``."""
    with tempfile.TemporaryDirectory(prefix="devicekit-") as folder, tempfile.TemporaryFile() as output:
        log = Path(folder, "frames")
        log.touch()
        deadline = time.monotonic() + PATIENCE + 5 * seconds
        with _start(argv, {**os.environ, **variables, LOG_VARIABLE: str(log)}, output.fileno()) as script:
            while True:
                time.sleep(_POLL_SECONDS)
                # Polled before the log is read, so that the log of a script that has ended is whole.
                exit_code = script.poll()
                entries = read_log(log)
                timing = measure(entries, seconds * _WARM_UP)
                if exit_code is not None or (timing and timing.seconds >= seconds) or time.monotonic() > deadline:
                    break
        output.seek(max(0, output.seek(0, os.SEEK_END) - _OUTPUT_BYTES))
        lines = output.read().decode(errors="replace").splitlines()
    return Trial(timing, bool(entries), exit_code, lines[-_OUTPUT_LINES:])


def measure(entries: Sequence[Entry], warm_up: float) -> Timing | None:
    """Time the longest stretch of the log that has no start-up in it, leaving out its first ``warm_up`` seconds."""
    stretches: list[list[Entry]] = []
    start = 0.0
    for entry in entries:
        start = entry.time + warm_up if entry.is_startup else start
        if entry.time <= start:
            stretches.append([entry])  # The clock starts at the last such entry, so its own frames do not count.
        else:
            stretches[-1].append(entry)
    longest = max(stretches, key=lambda stretch: stretch[-1].time - stretch[0].time, default=[])
    own = [entry for entry in longest[1:] if not entry.is_child]
    children = [entry for entry in longest[1:] if entry.is_child]
    # The script's own env or collector may get its frames from children that have counted them already.
    counted = own if 2 * _add_frames(own).total() >= _add_frames(children).total() else children
    if not (frames := _add_frames(counted)):
        return None
    return Timing(frames.total(), longest[-1].time - longest[0].time, frames.most_common(1)[0][0], counted[-1].threads)


def _add_frames(entries: Sequence[Entry]) -> Counter[str]:
    return sum((Counter(entry.frames) for entry in entries), Counter())


@contextlib.contextmanager
def _start(argv: Sequence[str], environment: dict[str, str], output: int) -> Iterator[subprocess.Popen[bytes]]:
    """Run the script in a process group of its own, and end it with its children when the block ends."""
    command = [sys.executable, *argv]
    script = subprocess.Popen(
        command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
    )
    try:
        yield script
    finally:
        groups = {script.pid}
        try:
            groups = _list_groups(script.pid)
            # Ask first, so that the helper process of multiprocessing outlives the others and frees their memory.
            deadline = time.monotonic() + _SECONDS_TO_END
            _signal_groups(groups, signal.SIGTERM)
            while groups and time.monotonic() < deadline:
                time.sleep(0.05)
                script.poll()  # Until then, a script that has ended is still in its group.
                groups = _signal_groups(groups, 0)
        finally:
            _signal_groups(groups, signal.SIGKILL)
            script.wait()


def _list_groups(first: int) -> set[int]:
    """Return the process group ``first``, and the groups that its members' descendants have made for themselves."""
    try:
        lines = subprocess.check_output(["ps", "-A", "-o", "pid=", "-o", "ppid=", "-o", "pgid="]).splitlines()
    except (OSError, subprocess.CalledProcessError):  # A small container may have no ps.
        return {first}
    processes = [tuple(map(int, line.split())) for line in lines]
    group_of = {pid: group for pid, _, group in processes}
    groups = {first}
    while more := {group for _, parent, group in processes if group_of.get(parent) in groups} - groups:
        groups |= more
    return groups


def _signal_groups(groups: set[int], number: int) -> set[int]:
    """Send a signal to process groups, and return those that still have members."""
    left = set()
    for group in groups:
        # macOS raises the second error if all that are left have exited.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(group, number)
            left.add(group)
    return left
