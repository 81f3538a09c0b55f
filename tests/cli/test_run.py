"""``devicekit run``."""

import subprocess
import sys

import pytest

from torchrl_devicekit import testing


@pytest.fixture(params=["mps"])
def kind(request):
    if testing.is_present(request.param):
        pytest.skip(f"A real {request.param} device cannot be simulated.")
    return request.param


@pytest.mark.parametrize("kind", ["mps", "cuda"], indirect=True)
def test_a_script_runs_as_main_with_its_arguments_and_its_neighbours(devicekit, write, kind):
    write("job/neighbour.py", "import torch\ndevice = torch.ones(1).to(torch.accelerator.current_accelerator()).device")
    write("job/train.py", "import sys, neighbour\nprint(__name__, sys.argv, neighbour.device.type)")
    argv, main = list(sys.argv), sys.modules["__main__"]
    code, out, err = devicekit("run", "--simulate", kind, "job/train.py", "--profile", "-h", "--", "a b")
    assert (code, err) == (0, "")
    assert out == f"__main__ ['job/train.py', '--profile', '-h', '--', 'a b'] {kind}\n"
    assert (sys.argv, sys.modules["__main__"], testing.active()) == (argv, main, None)


@pytest.mark.parametrize(
    ("source", "code", "words"),
    [
        ("raise SystemExit", 0, "never used the simulated mps device"),
        ("raise SystemExit(7)", 7, ""),
        ("raise SystemExit('no data')", 1, "no data"),
        ("1 / 0", 1, "ZeroDivisionError"),
        ("def (", 1, "SyntaxError"),
        ("raise KeyboardInterrupt", 130, "KeyboardInterrupt"),
    ],
)
def test_the_exit_code_is_the_scripts(devicekit, write, kind, source, code, words):
    write("train.py", source)
    result, _, err = devicekit("run", "--simulate", kind, "train.py")
    assert result == code
    assert words in err if words else err == ""


@pytest.mark.parametrize(
    ("statement", "error"),
    [
        ("x.double()", "TypeError: Cannot convert a MPS Tensor to float64"),
        ("x + torch.ones(3)", "RuntimeError: Expected all tensors to be on the same device"),
        ("x.numpy()", "TypeError: can't convert mps:0 device type tensor to numpy"),
        ("torch.tensor([1.0], dtype=torch.float64, device='mps')", "TypeError: Cannot convert a MPS Tensor"),
    ],
)
def test_a_traceback_has_the_users_frames_only(devicekit, write, kind, statement, error):
    write("train.py", f"import torch\ndef learn(x):\n    {statement}\nlearn(torch.ones(3, device='mps'))")
    code, _, err = devicekit("run", "--simulate", kind, "train.py")
    frames = [line.rpartition("/")[2] for line in err.splitlines() if line.startswith("  File")]
    assert (code, frames) == (1, ['train.py", line 4, in <module>', 'train.py", line 3, in learn'])
    assert err.partition("\n\ndevicekit run: ")[0].splitlines()[-1].startswith(error)
    assert ("make_env" in err) == ("Cannot convert" in error)


@pytest.mark.parametrize("options", [[], ["--keep-going"]])
def test_the_float64_error_of_an_env_names_make_env(devicekit, write, kind, options):
    pytest.importorskip("mujoco")
    write("train.py", "from torchrl.envs import GymEnv\nGymEnv('InvertedPendulum-v5', device='mps')")
    code, _, err = devicekit("run", "--simulate", kind, *options, "train.py")
    assert code == 1 and "torchrl_devicekit.make_env" in err and "never used" not in err


@pytest.mark.parametrize("options", [[], ["--keep-going"]])
def test_a_script_that_only_knows_cuda_is_told_that_it_never_used_the_device(devicekit, write, kind, options):
    write("train.py", "import torch\ntorch.ones(1, device='cuda' if torch.cuda.is_available() else 'cpu')")
    code, _, err = devicekit("run", "--simulate", kind, *options, "train.py")
    assert (code, len(err.splitlines())) == (0, 1) and "never used the simulated mps device" in err


def test_the_profile_lists_the_busiest_lines_first(devicekit, write, kind):
    source = """
        import torch
        x = torch.ones(3).to("mps")
        for _ in range(5):
            x.cpu()
        x.exp().sum()
    """
    write("train.py", source)
    code, out, err = devicekit("run", "--simulate", kind, "--profile", "train.py")
    assert (code, out) == (0, "")
    assert "1 uploads (12 bytes), 5 downloads (60 bytes), 5 waits, 2 operators" in err
    assert [line.split()[:4] for line in err.splitlines()[-6:]] == [
        ["uploads", "downloads", "waits", "line"],
        ["0", "5", "5", "train.py:4"],
        ["1", "0", "0", "train.py:2"],
        [],
        ["operators", "line"],
        ["2", "train.py:5", "x.exp().sum()"],
    ]


def test_a_missing_script_gets_one_line(devicekit):
    code, out, err = devicekit("run", "--simulate", "mps", "absent.py")
    assert (code, out, len(err.splitlines())) == (2, "", 1)
    assert "'absent.py'" in err


def test_the_device_lasts_through_threads_and_exit_handlers(write, tmp_path, kind):
    source = """
        import atexit, sys, threading
        from concurrent.futures import ThreadPoolExecutor
        import torch

        def show(who):
            print(who, torch.ones(1).to("mps").device, flush=True)

        pool = ThreadPoolExecutor()  # Never shut down: Python does that as it exits.
        pool.submit(show, "pool").result()
        threading.Timer(0.1, show, ["thread"]).start()
        atexit.register(show, "exit")
        sys.exit(3)
    """
    write("train.py", source)
    command = [sys.executable, "-m", "torchrl_devicekit", "run", "--simulate", kind, "train.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    expected = [f"{who} mps:0" for who in ("pool", "thread", "exit")]
    assert (done.returncode, done.stdout.splitlines()) == (3, expected), done.stderr
