"""The whole-run benchmarks compare like with like. Their times are not tested."""

from collections import Counter

import pytest
import torch

from benchmarks import whole_run, whole_run_returns
from tutorials import ppo_mps, sac

PPO = ppo_mps.Options(hidden=(8,), total_frames=128, frames_per_batch=128, epochs=1, eval_episodes=1)
SAC = sac.Options(env="Pendulum-v1", hidden=(8,), total_frames=102, batch_size=4, eval_episodes=1)


RACES = whole_run.list_races(PPO, SAC, frames=4)


def check_race(race, device, monkeypatch):
    def count(optimizer):
        group = optimizer.param_groups[0]
        updated["SB3" if group["fused"] is None else "ours"] += sum(weight.numel() for weight in group["params"])

    updated = Counter()
    monkeypatch.setattr(torch.optim.Adam, "step", count)
    title, _, [(name, mode, ours, theirs, _, ratio, *_)] = whole_run.measure(1, device, [race])
    assert updated["ours"] == pytest.approx(updated["SB3"], rel=0.05)  # Our PPO's policy has a head for the scale.
    assert (name, mode) == (race.name, "cuda-graph" if device.type == "cuda" else "traced")
    assert ("CPU time" if device.type == "cpu" else "wall time") in title
    assert float(ratio) == pytest.approx(float(ours) / float(theirs), rel=0.02, abs=0.01)


@pytest.mark.parametrize("race", RACES, ids=lambda race: race.name)
def test_both_sides_update_as_many_weights(race, monkeypatch):
    check_race(race, torch.device("cpu"), monkeypatch)


def test_both_sides_play_atari_alike(monkeypatch):
    pytest.importorskip("ale_py", reason="needs the atari extra")
    pytest.importorskip("cv2", reason="needs the atari extra")
    sizes = {"random_frames": 8, "frames_per_batch": 4, "updates_per_batch": 2, "batch_size": 2, "buffer_size": 100}
    check_race(whole_run.make_atari_race(**sizes), torch.device("cpu"), monkeypatch)


def test_both_sides_run_on_a_device(accelerator, monkeypatch):
    check_race(RACES[1], accelerator, monkeypatch)


@pytest.mark.parametrize(
    "measure, options, low, high",
    [(whole_run_returns.measure_ppo, PPO, 20, 300), (whole_run_returns.measure_sac, SAC, -2000, -500)],
    ids=["PPO", "SAC"],
)
def test_both_sides_report_an_untrained_policy_s_raw_return(measure, options, low, high):
    _, _, rows = measure(1, options)
    assert [row[0] for row in rows] == ["tutorial", "SB3"]
    assert all(low < float(row[1].replace(",", "")) < high for row in rows)
