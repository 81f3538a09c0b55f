"""One trial of ``devicekit compare``: run a script in one setting, read its frame log, and end it."""

from __future__ import annotations

import contextlib
import json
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

from torchrl_devicekit.core.frame_counter import LOG_VARIABLE, Entry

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


def read_log(log: Path) -> list[Entry]:
    """Return the entries that have been written whole, in the order of their times."""
    lines = log.read_text(encoding="utf-8").split("\n")[:-1]
    return sorted((Entry(**json.loads(line)) for line in lines), key=lambda entry: entry.time)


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
    frames: Counter[str] = sum((Counter(entry.frames) for entry in longest[1:]), Counter())
    if not frames:
        return None
    return Timing(frames.total(), longest[-1].time - longest[0].time, frames.most_common(1)[0][0], longest[-1].threads)


@contextlib.contextmanager
def _start(argv: Sequence[str], environment: dict[str, str], output: int) -> Iterator[subprocess.Popen[bytes]]:
    """Run the script in a process group of its own, and end that whole group when the block ends."""
    command = [sys.executable, *argv]
    script = subprocess.Popen(
        command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
    )
    try:
        yield script
    finally:
        try:
            # Ask first, so that the helper process of multiprocessing outlives the others and frees their memory.
            deadline = time.monotonic() + _SECONDS_TO_END
            _signal_group(script, signal.SIGTERM)
            while _signal_group(script, 0) and time.monotonic() < deadline:
                time.sleep(0.05)
        finally:
            _signal_group(script, signal.SIGKILL)
            script.wait()


def _signal_group(script: subprocess.Popen[bytes], number: int) -> bool:
    """Send a signal to the script and its children, and return whether any of them is left."""
    script.poll()
    try:
        os.killpg(script.pid, number)
    except (ProcessLookupError, PermissionError):  # macOS raises the second if all that are left have exited.
        return False
    return True
