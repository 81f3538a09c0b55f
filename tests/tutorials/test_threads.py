import importlib

import pytest
import torch


@pytest.mark.parametrize("name", ["ppo_mps", "sac", "td3_small_actions", "recurrent_masked", "mappo_vmas"])
@pytest.mark.parametrize("variable, expected", [(None, [1]), ("OMP_NUM_THREADS", []), ("MKL_NUM_THREADS", [])])
def test_a_tutorial_uses_one_thread_unless_the_user_has_set_a_count(name, variable, expected, monkeypatch):
    if name == "mappo_vmas":
        pytest.importorskip("vmas")
    counts = []
    monkeypatch.setattr(torch, "set_num_threads", counts.append)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.delenv("MKL_NUM_THREADS", raising=False)
    if variable:
        monkeypatch.setenv(variable, "2")
    with pytest.raises(SystemExit):
        importlib.import_module(f"tutorials.{name}").main(["--help"])
    assert counts == expected
