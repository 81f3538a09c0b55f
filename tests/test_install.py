"""``scripts/install`` and ``scripts/hardware`` on machines made of stand-ins."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

# A Python of the given version and machine. It runs -c for real, and logs what it is asked to install.
PYTHON = """#!/bin/sh
case "$1 $2" in
"-m venv") rm -rf "$4"; mkdir -p "$4/bin"; touch "$4/pyvenv.cfg"; cp "$0" "$4/bin/python" ;;
"-m pip") echo "{version} $*" >> pip.log ;;
*) code=$2; shift 2; exec "{real}" -S -c "
import importlib.util, platform, sys, sysconfig
sysconfig.get_config_var('Py_GIL_DISABLED')
sys.version_info, sys.platform, platform.machine = ({version}), 'darwin', lambda: '{machine}'
platform.libc_ver = lambda: ('', '')
importlib.util.find_spec = lambda name: True
$code" "$@" ;;
esac
"""


class Machine:
    def __init__(self, root):
        self.root, self.bin = root, root / "bin"
        self.bin.mkdir()
        shutil.copytree(ROOT / "scripts", root / "scripts")
        shutil.copy(ROOT / "pyproject.toml", root)
        for tool in ("bash", "cat", "cksum", "cp", "cut", "dirname", "ls", "mkdir", "rm", "touch"):
            (self.bin / tool).symlink_to(shutil.which(tool))
        self.is_a_mac()

    def has(self, name, source):
        path = self.bin / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(source)
        path.chmod(0o755)

    def is_a_mac(self, machine="arm64", macos="15.1", translated=0):
        self.has("uname", f'#!/bin/sh\n[ "$1" = -s ] && echo Darwin || echo {machine}')
        self.has("sw_vers", f"#!/bin/sh\necho {macos}")
        self.has("sysctl", f"#!/bin/sh\necho {translated}")

    def has_python(self, name, minor, machine="arm64"):
        self.has(name, PYTHON.format(version=f"3,{minor}", machine=machine, real=sys.executable))

    def install(self, **variables):
        """The exit code, stderr, and the minor versions of the Pythons whose pip ran."""
        log = self.root / "pip.log"
        log.write_text("")
        environment = {"PATH": str(self.bin), **variables}
        done = subprocess.run([self.root / "scripts/install", "test"], env=environment, capture_output=True, text=True)
        return done.returncode, done.stderr, {int(line.split()[0][2:]) for line in log.read_text().splitlines()}


@pytest.fixture
def mac(tmp_path):
    return Machine(tmp_path)


@pytest.mark.parametrize("default", [9, 15])
def test_a_python_that_has_wheels_is_found_and_a_second_run_installs_nothing(mac, default):
    mac.has_python("python3", default)
    mac.has_python("python3.14", 14)
    assert mac.install()[::2] == (0, {14})
    assert mac.install() == (0, "", set())


def test_torch_names_another_version_and_each_change_of_it_installs(mac):
    mac.has_python("python3", 12)
    for variables, version in [({}, "2.14.1"), ({"TORCH": "2.13.0"}, "2.13.0"), ({}, "2.14.1")]:
        assert mac.install(**variables)[0] == 0
        assert re.findall(r"torch==(\S+)", (mac.root / "pip.log").read_text()) == [version] * 2
    code, err, installed = mac.install(TORCH="torch==2.13.0")
    assert (code, installed) == (1, set()) and "as in TORCH=2.13.0" in err


@pytest.mark.parametrize(
    ("machine", "python", "words"),
    [
        ({}, (15,), "python3 is Python 3.15"),
        ({}, (9,), "python3 is Python 3.9"),
        ({"machine": "x86_64"}, (12, "x86_64"), "Intel Mac"),
        ({"machine": "x86_64", "translated": 1}, (12, "x86_64"), "under Rosetta"),
        ({"macos": "13.6.1"}, (12,), "needs macOS 14"),
    ],
)
def test_a_machine_without_a_wheel_gets_one_line_and_no_folder(mac, machine, python, words):
    mac.is_a_mac(**machine)
    mac.has_python("python3", *python)
    code, err, installed = mac.install()
    assert (code, len(err.splitlines()), installed) == (1, 1, set())
    assert words in err and not (mac.root / ".venv").exists()


def test_a_named_python_is_never_replaced_by_another(mac):
    mac.has_python("python3", 12)
    mac.has_python("newest", 15)
    code, err, installed = mac.install(PYTHON="newest")
    assert (code, installed) == (1, set()) and "PYTHON=newest is Python 3.15" in err


@pytest.mark.parametrize("damage", ["gone", "too new"])
def test_a_broken_venv_is_made_again_though_it_was_installed(mac, damage):
    mac.has_python("python3", 12)
    mac.install()
    (mac.root / ".venv/bin/python").unlink()
    if damage == "too new":
        mac.has_python("../.venv/bin/python", 15)
    code, err, installed = mac.install()
    assert (code, installed) == (0, {12}) and "Making .venv again" in err


def test_a_named_folder_that_is_no_venv_is_left_alone(mac):
    mac.has_python("python3", 12)
    mac.has("../work/notes.txt", "mine")
    code, err, _ = mac.install(VENV="work")
    assert (code, (mac.root / "work/notes.txt").read_text()) == (1, "mine") and "VENV=work cannot be used" in err


# Stands in for the environment's Python under scripts/hardware.
HARDWARE_PYTHON = """#!/bin/sh
echo "$* fallback=$PYTORCH_ENABLE_MPS_FALLBACK" >> calls.log
case "$*" in
-c*) echo "$GPU" ;;
*info) printf 'torch 2.14.1\\n\\ndtypes many\\n' ;;
*worksteal*) printf 'traceback\\nFAILED test_a\\n1 failed, 8 passed\\n'; exit 1 ;;
*pytest*) echo "7 passed" ;;
*benchmarks*) echo "| PPO | 0.4 |" ;;
esac
"""


def run_hardware(mac, gpu):
    mac.has("../scripts/install", "#!/bin/sh")
    mac.has("../.venv/bin/python", HARDWARE_PYTHON)
    environment = {"PATH": os.environ["PATH"], "GPU": gpu, "PYTORCH_ENABLE_MPS_FALLBACK": "1"}
    done = subprocess.run([mac.root / "scripts/hardware"], env=environment, capture_output=True, text=True)
    return done, (mac.root / "calls.log").read_text()


def test_the_hardware_report_has_every_part_though_one_fails(mac):
    done, calls = run_hardware(mac, "mps Apple M2")
    lines = [re.sub(r" in \d+ s", "", line) for line in done.stdout.splitlines() if line and line != "```"]
    assert (done.returncode, lines[0]) == (1, "## torchrl_devicekit on Apple M2 (mps)")
    assert lines[2:] == [
        "torch 2.14.1",
        *("### Conformance of the simulated device: passed", "7 passed"),
        *("### Tests: FAILED with exit code 1", "FAILED test_a", "1 failed, 8 passed"),
        *("### Whole runs: passed", "| PPO | 0.4 |"),
    ]
    assert calls.count("--accelerator=mps") == 2 and "--parts whole-run --device mps" in calls
    assert "fallback=1" not in calls


def test_the_hardware_script_says_when_there_is_no_accelerator(mac):
    done, calls = run_hardware(mac, "")
    assert (done.returncode, done.stdout) == (2, "") and "No accelerator" in done.stderr and "pytest" not in calls
