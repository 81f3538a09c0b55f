import pytest

from tests.tutorials.running import run, shrink

pytest.importorskip("vmas")


def returns(capsys, monkeypatch, arguments, **sizes):
    """Before and after training, with ``sizes`` in place of the tutorial's own."""
    from tutorials import mappo_vmas

    shrink(monkeypatch, mappo_vmas, **sizes)
    return [float(line.rpartition(" ")[2]) for line in run("mappo_vmas", capsys, *arguments)[-2:]]


def test_it_learns(capsys, monkeypatch, tmp_path, updates):
    arguments = "--device", "cpu", "--total-frames", 15000, "--out", tmp_path
    before, after = returns(capsys, monkeypatch, arguments, agents=2, max_steps=40, epochs=8)
    assert before < 0.2
    assert after > 0.8
    assert [update.reason for update in updates] == ["the loss is recorded"]


@pytest.mark.one_device
def test_it_runs_on_a_device_and_draws_its_curve(accelerator, capsys, monkeypatch, tmp_path):
    arguments = "--total-frames", 40, "--out", tmp_path
    before, after = returns(capsys, monkeypatch, arguments, num_envs=4, max_steps=5, epochs=2)
    assert before != after
    assert (tmp_path / "learning_curve.png").read_bytes().startswith(b"\x89PNG")
