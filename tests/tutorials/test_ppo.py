import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch

from tests.tutorials.running import assert_equal, load, on_device, run, shrink
from tutorials import ppo_mps

#: Written by the tutorial on the CPU, with these options, after 400 frames.
SAMPLE = Path(__file__).with_name("ppo_checkpoint_v1.pt")
#: The same, in the present format.
SAMPLE_2 = Path(__file__).with_name("ppo_checkpoint_v2.pt")
SMALL = {"hidden": (8,), "frames_per_batch": 200, "epochs": 1, "eval_episodes": 1}
COUNT = "NormalizeObservation.0.observation.count"


def train(device, out, total_frames, **options):
    with on_device(device), mock.patch.multiple(ppo_mps, plot=mock.DEFAULT, evaluate=mock.DEFAULT):
        ppo_mps.train(ppo_mps.Options(device=device, out=out, total_frames=total_frames, **SMALL, **options))
    return load(out)


def assert_same_state(found, expected):
    for part in ("policy", "critic", "optimizer", "env", "frames", "curve"):
        assert_equal(found[part], expected[part])


@pytest.mark.one_device
def test_it_runs_to_its_end_on_the_detected_device(accelerator, tmp_path, capsys, monkeypatch):
    shrink(monkeypatch, ppo_mps, frames_per_batch=64, epochs=2, eval_episodes=2)
    output = run("ppo_mps", capsys, "--total-frames", 60, "--out", tmp_path, "--trace")
    assert output[0] == f"device: {accelerator}"
    assert float(output[-1].removeprefix("eval return: ")) > 0
    assert (tmp_path / "learning_curve.png").read_bytes().startswith(b"\x89PNG")
    assert load(tmp_path)["frames"] == 64


@pytest.mark.parametrize("first, second", [("mps", "cuda"), ("cuda", "cpu"), ("cpu", "mps")])
def test_a_run_resumes_on_another_device(first, second, tmp_path):
    saved = train(first, tmp_path / "a", 200)
    resume = tmp_path / "a" / "checkpoint.pt"
    assert_same_state(train(second, tmp_path / "b", 200, resume=resume), saved)
    later = train(second, tmp_path / "a", 400, resume=resume)
    assert later["frames"] == 400
    assert later["curve"][:1] == saved["curve"]
    assert later["optimizer"]["state"][0]["step"] == 2 * saved["optimizer"]["state"][0]["step"]
    assert (later["env"][COUNT] >= saved["env"][COUNT] + 200).all()
    assert sorted(path.name for path in resume.parent.iterdir()) == ["checkpoint.pt"]


@pytest.mark.parametrize("sample, device", [(SAMPLE, "mps"), (SAMPLE_2, "cpu")], ids=["1", "2"])
def test_a_checkpoint_of_each_format_opens_whole(sample, device, tmp_path):
    assert_same_state(train(device, tmp_path, 400, resume=sample), torch.load(sample, weights_only=True))


@pytest.mark.parametrize("sample, scale", [(SAMPLE, 1), (SAMPLE_2, 0.01)], ids=["1", "2"])
def test_a_resumed_critic_gets_rewards_on_the_scale_that_it_has_learnt(sample, scale, tmp_path, monkeypatch):
    def look(advantage, batch):
        rewards.append(batch["next", "reward"].median().item())
        return forward(advantage, batch)

    rewards, forward = [], ppo_mps.GAE.forward
    monkeypatch.setattr(ppo_mps.GAE, "forward", look)
    assert train("cpu", tmp_path, 600, resume=sample, reward_scale=5)["reward_scale"] == scale
    assert rewards == [pytest.approx(9.2 * scale, rel=0.1)]  # What a step with the pole up pays.


def test_a_checkpoint_of_format_1_gives_each_parameter_its_own_optimiser_state(tmp_path, monkeypatch):
    def look(batch, advantage, gradients, optimizer, options):
        loss = gradients.args[0]
        found.extend(optimizer.state[p] for net in (loss.actor_network, loss.critic_network) for p in net.parameters())

    found, saved = [], torch.load(SAMPLE, weights_only=True)
    monkeypatch.setattr(ppo_mps, "update", look)
    train("cpu", tmp_path, 600, resume=SAMPLE)
    weights = [value for part in ("policy", "critic") for value in saved[part].values() if value.is_floating_point()]
    assert [state["exp_avg"].shape for state in found] == [weight.shape for weight in weights]
    torch.testing.assert_close(found, list(saved["optimizer"]["state"].values()), rtol=0, atol=0)


@pytest.mark.parametrize("simulation", ["mps"], indirect=True)
def test_an_update_waits_only_where_stock_tanh_normal_and_gae_do(simulation, tmp_path, monkeypatch):
    def waits(action):
        before = simulation.counts.waits
        action()
        return simulation.counts.waits - before

    def counted(batch, advantage, gradients, *rest):
        loss = gradients.args[0]
        stock = waits(lambda: advantage(batch.clone())) + 4 * waits(lambda: loss.actor_network.get_dist(batch.clone()))
        excess.append(waits(lambda: update(batch, advantage, gradients, *rest)) - stock)

    excess, update = [], ppo_mps.update
    monkeypatch.setattr(ppo_mps, "update", counted)
    ppo_mps.train(ppo_mps.Options(device="mps", out=tmp_path, total_frames=400, **SMALL))  # Four minibatches each.
    assert excess == [0, 0]


def test_an_entropy_bonus_can_be_turned_on(tmp_path):
    plain, bonus = (train("cpu", tmp_path / str(coeff), 200, entropy_coeff=coeff)["policy"] for coeff in (1e-9, 10))
    assert not all(map(torch.allclose, plain.values(), bonus.values()))


def test_a_compiled_loss_learns_what_the_plain_one_does(tmp_path, monkeypatch):
    graphs, compile_ = [], torch.compile

    def backend(graph, inputs):  # The default one takes a minute to generate code.
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda function: compile_(function, backend=backend))
    plain, compiled = (train("cpu", tmp_path / str(flag), 200, compile=flag, sub_batch_size=100) for flag in (0, 1))
    assert graphs
    torch.testing.assert_close(compiled["policy"], plain["policy"], rtol=1e-3, atol=1e-4)


def test_workers_continue_the_statistics_of_a_run_without_them(tmp_path):
    gathered = train("mps", tmp_path, 800, resume=SAMPLE_2, workers=2)["env"][COUNT]
    assert (gathered >= torch.load(SAMPLE_2, weights_only=True)["env"][COUNT] + 400).all()


def test_a_new_run_keeps_the_checkpoint_that_was_there(tmp_path):
    shutil.copy(SAMPLE, tmp_path / "checkpoint.pt")
    assert train("cpu", tmp_path, 200)["frames"] == 200
    assert (tmp_path / "checkpoint.pt.1").read_bytes() == SAMPLE.read_bytes()


@pytest.mark.parametrize("size, message", [(3000, "truncated"), (None, "policy of the checkpoint .* does not fit")])
def test_a_bad_checkpoint_is_an_error_and_stays_as_it_is(size, message, tmp_path):
    (path := tmp_path / "checkpoint.pt").write_bytes(content := SAMPLE.read_bytes()[:size])
    with pytest.raises(SystemExit, match=message):
        ppo_mps.main(["--device", "cpu", "--out", str(tmp_path), "--resume"])
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == content


def test_a_device_that_is_absent_is_an_error(tmp_path):
    with pytest.raises(SystemExit, match="xpu"):
        ppo_mps.main(["--device", "xpu", "--out", str(tmp_path)])
