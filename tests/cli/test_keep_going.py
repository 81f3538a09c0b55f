"""``devicekit run --keep-going``."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.marks import needs_torchscript
from torchrl_devicekit import testing

pytestmark = pytest.mark.skipif(testing.is_present("mps"), reason="A real mps device cannot be simulated.")
COMMAND = ("run", "--simulate", "mps", "--keep-going", "train.py")


@pytest.fixture(autouse=True)
def no_fallback(monkeypatch):
    monkeypatch.delenv("PYTORCH_ENABLE_MPS_FALLBACK", raising=False)


def listed(err):
    return [
        (int(line), code, int(n)) for line, code, n in re.findall(r"^train.py:(\d+): \[(.*)\] (\d+) time", err, re.M)
    ]


def test_one_run_lists_every_fault_once_with_its_line_count_and_fix(devicekit, write):
    source = """
        import numpy, torch
        x = torch.as_tensor(numpy.ones(3), device="mps")
        for _ in range(3):
            y = x + torch.ones(3)
        z = y.mode()
        print("reached the end with", y.numpy().sum())
    """
    write("train.py", source)
    code, out, err = devicekit(*COMMAND)
    assert (code, out) == (1, "reached the end with 6.0\n")
    assert listed(err) == [
        (2, "float64", 1),
        (4, "wrong-device", 3),
        (5, "missing-operator", 1),
        (6, "numpy-on-device", 1),
    ]
    assert err.count("\n  fix: ") == 4 and "aten::mode" in err


@pytest.mark.parametrize(
    ("expression", "fault"),
    [
        ("x.double() / 2", "float64"),
        ("x.sum(dtype=torch.float64)", "float64"),
        ("x.to('cpu', torch.float64)", "float64"),
        ("torch.tensor([0.5], dtype=torch.float64, device=device)", "float64"),
        ("torch.distributions.Normal(x, 1).log_prob(host)", "wrong-device"),
        ("torch.cat([host, x])", "wrong-device"),
        pytest.param("torch.jit.trace(torch.mul, (host, host))(x, host)", "wrong-device", marks=needs_torchscript),
        ("host.add_(x)", "wrong-device"),
        ("host[x.long()]", "wrong-device"),
        ("x.index_put_((x.long(),), host * 2)", "wrong-device"),
        ("torch.where(host > 0, x, -x)", "wrong-device"),
        ("torch.rand(2, device=device, generator=torch.Generator().manual_seed(1))", "wrong-device"),
        ("learn(nn.Linear(3, 2), x)", "wrong-device"),
        ("learn(nn.Linear(3, 2).to(device), host)", "wrong-device"),
        ("learn(nn.Conv1d(1, 1, 2), x[None])", "wrong-device"),
        ("learn(nn.GRU(3, 2), x[None])", "wrong-device"),
        ("learn(nn.Embedding(3, 2), x.long())", "wrong-device"),
        ("learn(nn.Embedding(3, 2).to(device), host.long())", "wrong-device"),
        ("torch.from_numpy(numpy.tanh(x.numpy()))", "numpy-on-device"),
        ("torch.from_numpy(numpy.asarray(x))", "numpy-on-device"),
        ("x.new_ones((1,) * 17)", "unsupported-operation"),
        ("nn.functional.linear(x.long(), x.long()[None])", "operand-dtype"),
        ("reloaded(host.double()[1:] / 3, device)", "float64"),
        ("reloaded(host, device.replace('mps', 'cuda:1')) + x", "absent-device"),
        ("TensorDict(a=host).to(device.replace('mps', 'cuda'))['a'] + x", "absent-device"),
        ("(torch.cuda.synchronize() if device == 'mps' else None) or x", "absent-device"),
        ("host.cuda() + x if device == 'mps' else host + x", "absent-device"),
    ],
)
def test_a_repaired_call_gives_the_cpus_values(devicekit, write, expression, fault):
    source = f"""
        import numpy, torch
        from tensordict import TensorDict
        from torch import nn
        def reloaded(tensor, device):
            torch.save(tensor, "saved.pt")
            return torch.load("saved.pt", map_location=device)
        def learn(module, x):
            module(x)[0].sum().backward()
            return next(module.parameters()).grad
        def show(device):
            torch.manual_seed(0)
            x, host = torch.arange(3.0, device=device), torch.arange(3.0)
            print(({expression}).float().flatten().cpu().numpy().round(4).tolist())
        show("cpu")
        show("mps")
    """
    write("train.py", source)
    code, out, err = devicekit(*COMMAND)
    assert "Traceback" not in err
    on_cpu, repaired = out.splitlines()
    assert (code, repaired, {name for _, name, _ in listed(err)}) == (1, on_cpu, {fault})


def test_a_fault_is_listed_once_whatever_its_words_and_not_again_for_its_derivative(devicekit, write):
    source = """
        import torch
        x, host = torch.ones(3, device="mps", requires_grad=True), torch.ones(3)
        y = x * host + host.double() * x
        y.register_hook(lambda gradient: gradient * host)
        y.sum().backward()
        print(x.grad.tolist())
    """
    write("train.py", source)
    code, out, err = devicekit(*COMMAND)
    assert (code, out) == (1, "[2.0, 2.0, 2.0]\n")
    assert listed(err) == [(3, "wrong-device", 2), (3, "float64", 1), (4, "wrong-device", 1)]


@pytest.mark.parametrize("ending", [0, 7])
def test_a_sound_script_has_nothing_to_report_and_keeps_its_exit_code(devicekit, write, ending):
    write("train.py", f"import torch\ntorch.ones(1, device='mps').item()\nraise SystemExit({ending})")
    assert devicekit(*COMMAND) == (ending, "", "")


def test_another_error_ends_the_script_and_the_faults_so_far_are_listed(devicekit, write):
    write("train.py", "import torch\ntorch.ones(1, device='mps').double()\nraise RuntimeError('the same device')")
    code, _, err = devicekit(*COMMAND)
    assert (code, listed(err)) == (1, [(2, "float64", 1)])
    assert "RuntimeError: the same device" in err


def test_faults_in_threads_workers_and_exit_handlers_are_listed_and_open_files_are_flushed(write, tmp_path):
    source = """
        import atexit, multiprocessing, threading, torch
        def widen(*_):
            torch.ones(1, device="mps").double()
        if __name__ == "__main__":
            worker = multiprocessing.get_context("spawn").Process(target=widen, args=[torch.ones(1, device="mps")])
            worker.start()
            worker.join()
            threading.Timer(0.1, widen).start()
            atexit.register(widen)
            log = open("log.txt", "w")
            log.write("kept")
    """
    write("train.py", source)
    command = [sys.executable, "-m", "torchrl_devicekit", *COMMAND]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert (done.returncode, sorted(listed(done.stderr))) == (1, [(3, "float64", 3), (6, "unshareable", 1)]), (
        done.stderr
    )
    assert (tmp_path / "log.txt").read_text() == "kept"


def test_the_listing_in_the_docs_is_real(devicekit, write):
    docs = (Path(__file__).parents[2] / "docs" / "check.md").read_text()
    source, shown = re.search(r"`train.py`:\s+```python\n(.*?)```\s+```console\n.*?\n(.*?)```", docs, re.S).groups()
    write("train.py", source)
    assert devicekit(*COMMAND) == (1, "", shown)
