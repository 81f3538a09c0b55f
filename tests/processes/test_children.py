"""How a child process starts, what it inherits, and when it ends."""

import atexit
import contextlib
import multiprocessing
import os
import pickle
import random
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from torch import nn
from torchrl.envs import GymEnv

import torchrl_devicekit as dk
from tests.collect.workers.worker_checks import assert_gone
from tests.marks import needs_torchscript
from torchrl_devicekit.processes import children as children_module
from torchrl_devicekit.processes import fork_server, pickling
from torchrl_devicekit.processes.children import Processes

LINUX_ONLY = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has the fork server.")


def run_in_children(function, count=1):
    class Runner:
        def run(self):
            return function()

        def close(self):
            pass

    with contextlib.closing(Processes([Runner] * count)) as children:
        return children.call_all("run")


def test_children_without_a_seed_draw_different_numbers():
    def draw():
        return random.random(), np.random.rand(), torch.rand((), dtype=torch.float64).item()

    assert len(np.unique(run_in_children(draw, 2) + run_in_children(draw))) == 9


def test_a_child_has_the_path_folder_environment_and_streams_of_the_moment(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("OLD_SETTING", "1")
    run_in_children(os.getpid)
    (tmp_path / "late_module.py").write_text("import os; SETTING = os.environ['NEW_SETTING']")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("OLD_SETTING")
    monkeypatch.setenv("NEW_SETTING", "2")

    def look():
        print("to stdout"), print("to stderr", file=sys.stderr)
        return __import__("late_module").SETTING, Path.cwd(), {name for name in os.environ if "_THREADS" not in name}

    names = {name for name in os.environ if "_THREADS" not in name}
    [(setting, folder, seen)] = run_in_children(look)
    assert (setting, folder) == ("2", tmp_path.resolve())
    assert seen == names or (sys.platform != "linux" and seen >= names)
    printed = capfd.readouterr()
    assert "to stdout" in printed.out and "to stderr" in printed.err


def test_a_child_is_simulated_only_if_it_starts_during_a_simulation():
    def look():
        simulation = dk.testing.active()
        return simulation and torch.ones(1, device=simulation.device).device.type, dk.detect_device().type

    kind = "cuda" if dk.testing.is_present("mps") else "mps"
    with dk.testing.simulate(kind):
        assert run_in_children(look) == [(kind, "cpu")]
    assert run_in_children(look) == [(None, "cpu")]


def test_a_child_has_one_thread_and_runs_its_exit_handlers(tmp_path):
    assert run_in_children(lambda: atexit.register((tmp_path / "ended").touch) and torch.get_num_threads()) == [1]
    assert (tmp_path / "ended").exists()
    assert run_in_children(lambda: os.environ["VECLIB_MAXIMUM_THREADS"]) == ["1"]


@LINUX_ONLY
def test_children_are_forks_of_one_server_that_has_imported_torchrl():
    [(server, loaded)] = set(run_in_children(lambda: (os.getppid(), "torchrl.envs" in sys.modules), 2))
    assert loaded and psutil.Process(server).ppid() == os.getpid()
    assert "forkserver" in " ".join(psutil.Process(server).cmdline())


@LINUX_ONLY
@pytest.mark.parametrize("files, is_forked", [(1, True), (260, False)])
def test_the_named_start_method_forks_unless_a_child_gets_too_many_files(files, is_forked):
    context = multiprocessing.get_context(pickle.loads(pickle.dumps(fork_server.register_start_method())))
    with contextlib.ExitStack() as stack:
        ends = [stack.enter_context(end) for _ in range(files // 2 + 1) for end in context.Pipe()]
        process = context.Process(target=multiprocessing.connection.wait, args=(ends,))
        process.start()
        assert (psutil.Process(process.pid).ppid() != os.getpid()) == is_forked
        ends[0].send("end")
        process.join()
    assert process.exitcode == 0


def run_script(folder, text, **options):
    """Torch is missing there, so that the fork server starts at once. An attempt to import it imports colorsys."""
    (folder / "torch.py").write_text("import colorsys\nraise ImportError")
    (folder / "script.py").write_text(text)
    return subprocess.Popen([sys.executable, "script.py"], cwd=folder, stdout=subprocess.PIPE, text=True, **options)


STUCK = """
import multiprocessing, os, sys, time
from torchrl_devicekit.processes.children import Processes

class Stuck:
    def work(self):
        print(os.getpid(), os.getppid(), flush=True)
        time.sleep(600)

    def close(self):
        open("closed", "w").close()

if __name__ == "__main__":
    multiprocessing.set_start_method("forkserver")
    multiprocessing.set_forkserver_preload(["wave"])
    children = Processes([Stuck])
    with multiprocessing.Pool(1) as pool:
        loaded = pool.apply(eval, ("[name for name in ('wave', 'colorsys') if name in __import__('sys').modules]",))
    print(multiprocessing.get_start_method(), *loaded, flush=True)
    if not os.fork():  # It holds all of the parent's pipes open, until the test closes its input.
        sys.stdin.read()
        os._exit(0)
    children.call_all("work")
"""


def test_the_program_keeps_its_own_fork_server_and_ours_ends_when_it_is_killed(tmp_path):
    with run_script(tmp_path, STUCK, stdin=subprocess.PIPE) as parent:
        try:
            assert parent.stdout.readline().split() == ["forkserver", "wave"]
            child_and_server = [int(pid) for pid in parent.stdout.readline().split()]
        finally:
            parent.kill()
        assert len(child_and_server) == 2
        assert_gone(child_and_server)
    assert (tmp_path / "closed").exists()


def test_ctrl_c_closes_busy_children(tmp_path):
    script = STUCK[: STUCK.index("    multiprocessing.set_start")]
    # A shell starts a background job with SIGINT ignored, and the script would inherit that.
    script += "    import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    script += "    Processes([Stuck]).call_all('work')"
    with run_script(tmp_path, script, stderr=subprocess.PIPE, start_new_session=True) as parent:
        child = int(parent.stdout.readline().split()[0])
        os.killpg(parent.pid, signal.SIGINT)  # As a terminal does.
        assert "KeyboardInterrupt" in parent.communicate(timeout=30)[1]
    assert_gone([child])
    assert (tmp_path / "closed").exists()


class Served:
    def __init__(self, path):
        self.path = path

    def sleep(self):
        time.sleep(600)

    def flood(self):
        return bytes(1 << 24)

    def fail(self):
        raise ValueError("broken")

    def die(self):
        os.kill(os.getpid(), signal.SIGKILL)

    def hang(self):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        self.close = self.sleep

    def close(self):
        self.path.write_text(str(os.getpid()))


@pytest.mark.parametrize("cause", ["fail", "die"])
def test_idle_busy_and_sending_children_are_closed_after_a_sibling_s_end(cause, tmp_path, monkeypatch):
    monkeypatch.setattr(children_module, "_FINISH_SECONDS", 0.2)
    names = [cause, "sleep", "flood", "idle"]
    children = Processes([partial(Served, tmp_path / name) for name in names])
    for index, name in enumerate(names[:3]):
        children.send(index, name)
    with pytest.raises(dk.DeviceKitError, match="Worker 0"):
        while True:
            children.receive()
    assert {path.name for path in tmp_path.iterdir()} == set(names) - {"die"}
    assert_gone([int(path.read_text()) for path in tmp_path.iterdir()])


def test_an_answer_that_nobody_reads_and_a_hung_sibling_keep_no_child_open(tmp_path, monkeypatch):
    monkeypatch.setattr(children_module, "_FINISH_SECONDS", 0.2)
    monkeypatch.setattr(children_module, "CLOSE_SECONDS", 3)
    before = set(multiprocessing.active_children())
    children = Processes([partial(Served, tmp_path / name) for name in ("hung", "sending")])
    children.call("hang", {0: ()})
    children.send(1, "flood")
    children.close()
    assert [path.name for path in tmp_path.iterdir()] == ["sending"]
    assert set(multiprocessing.active_children()) <= before


FEW_FILES = """
import os, resource, time
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.processes.children import Processes

class Child:
    def close(self):
        pass

if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (24, 128))
    first = Processes([Child])
    many = Processes([Child] * 24)
    try:
        Processes([Child] * 24)
    except DeviceKitError as error:
        print(error)
    taken = []
    try:
        while True:
            taken.append(os.dup(0))
    except OSError:
        try:
            Processes([Child])
        except DeviceKitError as error:
            print(error)
    print(len(first.call_all("close") + many.call_all("close")))
"""


def test_the_limit_on_files_is_raised_and_past_it_the_running_children_are_spared(tmp_path):
    *refusals, answers = run_script(tmp_path, FEW_FILES).communicate()[0].splitlines()
    assert ["ulimit -n" in line for line in refusals] == [True, True] and answers == "25"


@LINUX_ONLY
def test_a_child_is_spawned_for_a_mig_device(tmp_path):
    script = AS_ON_MACOS.format(guarded=True).replace('sys.platform = "darwin"', "")
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "MIG-0"}
    assert run_script(tmp_path, script).communicate()[0] == "True\n"
    assert run_script(tmp_path, script, env=environment).communicate()[0] == "False\n"


@pytest.mark.parametrize(("by_nvml", "by_driver", "expected"), [(-1, 1, True), (-1, 0, False), (1, 1, False)])
def test_only_gpus_that_nvml_cannot_count_rule_out_the_fork_server(by_nvml, by_driver, expected, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "_device_count_nvml", lambda: by_nvml)
    monkeypatch.setattr(torch._C, "_cuda_getDeviceCount", lambda: by_driver, raising=False)
    assert fork_server._import_starts_cuda() == expected


def test_a_daemonic_process_is_told_why_it_cannot_have_children(monkeypatch):
    monkeypatch.setitem(multiprocessing.current_process()._config, "daemon", True)
    for source in ("CartPole-v1", partial(GymEnv, "CartPole-v1")):
        with pytest.raises(dk.DeviceKitError, match="daemonic"):
            dk.make_env(source, device="cpu", num_envs=2, parallel=True)


AS_ON_MACOS = """
import sys
from torchrl_devicekit.processes.children import Processes

class Child:
    def close(self):
        print("colorsys" in sys.modules)

sys.platform = "darwin"
if __name__ == "__main__" or not {guarded}:
    Processes([Child]).close()
"""


def test_a_spawned_child_imports_no_torch(tmp_path):
    assert run_script(tmp_path, AS_ON_MACOS.format(guarded=True)).communicate()[0] == "False\n"


def test_a_script_without_a_main_guard_is_told_to_add_one(tmp_path):
    errors = run_script(tmp_path, AS_ON_MACOS.format(guarded=False), stderr=subprocess.PIPE).communicate()[1]
    assert "died as it started" in errors and "put its work under" in errors.splitlines()[-1]


@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
@pytest.mark.parametrize(
    "change",
    [
        nn.utils.parametrizations.weight_norm,
        pytest.param(lambda module: torch.jit.script(module), marks=needs_torchscript),
    ],
)
def test_networks_that_refuse_pickle_are_sent(change):
    network, inputs = nn.Sequential(change(nn.Linear(3, 2))), torch.randn(3)
    received = pickle.loads(pickling.dumps(network))
    torch.testing.assert_close(received(inputs), network(inputs))
    assert received.state_dict().keys() == network.state_dict().keys()
