"""The ``devicekit`` command. Torch is imported only once the arguments are known to be good."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import math
import sys
from collections.abc import Sequence
from typing import NoReturn

from torchrl_devicekit import __version__
from torchrl_devicekit.errors import DeviceKitError


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see {self.prog} --help)\n")


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit code, which is 2 for bad usage."""
    arguments = _make_parser().parse_args(argv)
    arguments.owns_process = argv is None
    try:
        if "script" in arguments:
            arguments.script = _require_script(arguments.script)
        return importlib.import_module(f"{__name__}.{arguments.command}").main(arguments)
    except DeviceKitError as error:
        print(f"devicekit {arguments.command}: error: {' '.join(str(error).split())}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


def _make_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="devicekit",
        description="Find Mac and GPU bugs without a Mac or a GPU, and find where a script is fastest.",
    )
    parser.add_argument("--version", action="version", version=f"torchrl-devicekit {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="{info,check,run,compare}")

    summary = "show versions, the device that is picked and why, and its dtypes"
    commands.add_parser("info", help=summary, description=summary)

    summary = "run an env on a device, simulated if it is absent, and report its faults"
    epilog = "Exit code: 0 ok, 1 faults, 2 bad usage."
    check = commands.add_parser("check", help=summary, description=summary, epilog=epilog)
    check.add_argument("env", metavar="ID|module:callable", help="a Gymnasium id, or a function that returns an env")
    check.add_argument("--device", default="mps", help="mps (the default), cuda, xpu, cpu or auto")
    check.add_argument("--steps", type=_parse_count, default=200, metavar="N", help="steps in each run (default: 200)")
    check.add_argument("--policy", metavar="module:name", help="a policy, or a function that returns one")
    check.add_argument("--json", action="store_true", help="print the report as JSON, and nothing else on stdout")

    summary = "run an unmodified script on a simulated device"
    epilog = "The exit code is the script's, or 1 if --keep-going found a fault."
    run = commands.add_parser("run", help=summary, description=summary, epilog=epilog)
    run.add_argument("--simulate", required=True, choices=("mps", "cuda"), help="the device to simulate")
    run.add_argument("--profile", action="store_true", help="list the lines with most copies, waits and operators")
    run.add_argument("--keep-going", action="store_true", help="repair each device fault, and list them all at the end")

    summary = "time an unmodified script on each real device and with each thread count"
    epilog = "The script's side effects happen once for each setting. Exit code: 1 if a setting gave no figure."
    compare = commands.add_parser("compare", help=summary, description=summary, epilog=epilog)
    compare.add_argument("--seconds", type=_parse_seconds, default=5, metavar="S", help="for each setting (default: 5)")
    compare.add_argument("--threads", type=_parse_counts, metavar="1,4", help="default: 1, 4 and all cores")
    compare.add_argument("--devices", type=_split, metavar="cpu,mps", help="default: all that this machine has")
    compare.add_argument("--json", action="store_true", help="print the speeds as JSON, and nothing else on stdout")

    for command in (run, compare):
        command.add_argument("script", nargs=argparse.PARSER, metavar="script.py [args]", help="what to run")
    return parser


def _require_script(argv: list[str]) -> list[str]:
    """Return a script's path and its arguments, or raise if it cannot be read."""
    argv = argv[1:] if argv[0] == "--" else argv
    try:
        open(argv[0], "rb").close()
    except OSError as error:
        raise DeviceKitError(f"Cannot read {argv[0]!r}: {error.strerror}. Expected a Python script.") from None
    return argv


def _split(text: str) -> list[str]:
    return list(dict.fromkeys(part.strip() for part in text.split(",")))


def _parse_counts(text: str) -> list[int]:
    return [_parse_count(part) for part in _split(text)]


def _parse_seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"got {text!r}, expected a number above 0")


def _parse_count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"got {text!r}, expected a whole number of at least 1")
    return int(text)
