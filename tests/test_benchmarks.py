"""The benchmark compares like with like. Its times are not tested."""

import pytest
import torch

from benchmarks import policies
from benchmarks.__main__ import main
from benchmarks.contenders import CONTENDERS
from benchmarks.tasks import IMAGE, Task
from benchmarks.trained import TRAINED


@pytest.mark.parametrize("name", ["Pendulum-v1", IMAGE])
@pytest.mark.parametrize("envs", [1, 2])
def test_the_hand_written_loop_collects_what_make_collector_does(name, envs):
    task = Task(name, envs, 10 * envs, torch.device("cpu"))
    with torch.no_grad():
        theirs, ours = (CONTENDERS[contender](task)() for contender in ("hand-written", "make_collector"))
    ours = ours if envs == 1 else ours.transpose(0, 1)
    torch.testing.assert_close(ours["next", "observation"], theirs["next"], rtol=0.02, atol=0.02)
    torch.testing.assert_close(ours["next", "reward"].squeeze(-1), theirs["reward"], rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("simulation", ["mps"], indirect=True)
def test_it_prints_a_table_and_saves_a_plot_on_a_device(simulation, tmp_path, capsys):
    sizes = "--parts speed --envs Pendulum-v1 --num-envs 1 2 --frames 10 --repeats 1 --device mps"
    main([*sizes.split(), "--plot", str(tmp_path / "plot.png")])
    output = capsys.readouterr().out
    assert "SIMULATED" in output
    assert [row.count("|") for row in output.splitlines() if "Pendulum-v1" in row] == [3 + len(CONTENDERS)] * 2
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("name", TRAINED)
def test_each_policy_by_hand_collects_what_make_collector_does(name):
    def collect(contender):
        run = policies.CONTENDERS[contender](TRAINED[name], 8, torch.device("cpu"))
        torch.manual_seed(0)
        with torch.no_grad():
            return run()

    theirs, ours = collect("hand-written"), collect("ours")
    for key in (theirs.keys() & set(ours.keys())) - {"next", "done", "terminated", "truncated"}:
        torch.testing.assert_close(ours[key], theirs[key], rtol=1e-2, atol=1e-2)
    assert "action" in theirs
