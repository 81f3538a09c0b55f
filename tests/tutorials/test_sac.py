import dataclasses
from pathlib import Path
from unittest import mock

import gymnasium
import numpy as np
import pytest
import torch
from tensordict import TensorDict

from tests.tutorials.running import assert_equal, load, on_device, run
from tutorials import sac

SMALL = sac.Options(env="Pendulum-v1", hidden=(8,), buffer_size=25, random_frames=10, batch_size=4, eval_episodes=1)
#: Written by the tutorial on the CPU, with those options, after 30 frames.
SAMPLE = Path(__file__).with_name("sac_checkpoint_v1.pt")
PARTS = ("policy", "loss", "optimizer", "frames", "curve")


class Aim(gymnasium.Env):
    """Episodes of one step. The best action, from 0 to 4, is the observation less 1,000."""

    observation_space = gymnasium.spaces.Box(1001, 1003, (1,), np.float64)
    action_space = gymnasium.spaces.Box(0, 4, (1,), np.float64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.goal = self.np_random.uniform(1, 3, 1)
        return 1000 + self.goal, {}

    def step(self, action):
        return 1000 + self.goal, -10 * abs(action - self.goal).item(), True, False, {}


@pytest.fixture
def aim(monkeypatch):
    monkeypatch.setitem(gymnasium.registry, "Aim-v0", gymnasium.envs.registration.EnvSpec("Aim-v0", Aim))
    return "Aim-v0"


def train(device, out, total_frames, **options):
    with on_device(device), mock.patch.multiple(sac, plot=mock.DEFAULT, evaluate=mock.DEFAULT):
        sac.train(dataclasses.replace(SMALL, device=device, out=out, total_frames=total_frames, **options))
    return load(out)


@pytest.mark.one_device
def test_it_runs_to_its_end_and_saves_only_the_rows_in_use(accelerator, tmp_path, capsys, monkeypatch):
    def note(parts, frames, *rest):
        saved_at.append(frames)
        save(parts, frames, *rest)

    saved_at, save = [], sac.save
    monkeypatch.setattr(sac, "save", note)
    monkeypatch.setattr(sac, "evaluate", lambda *arguments: 1.0)  # It would take 10,000 steps.
    output = run("sac", capsys, "--total-frames", 103, "--checkpoint-every", 50, "--out", tmp_path)
    assert (output[0], output[-1]) == (f"device: {accelerator}", "eval return: 1.0")
    assert (tmp_path / "learning_curve.png").read_bytes().startswith(b"\x89PNG")
    assert saved_at == [0, 50, 100, 103]
    saved = load(tmp_path)
    assert (saved["frames"], saved["optimizer"]["state"][0]["step"]) == (103, 3)
    assert saved["buffer"]["rows"]["observation"].untyped_storage().nbytes() == 103 * 17 * 4


def test_it_learns_from_observations_that_need_normalising(aim, tmp_path):
    sizes = {"hidden": (32,), "buffer_size": 300, "batch_size": 64, "lr": 1e-2, "eval_episodes": 20, "trace": True}
    options = dataclasses.replace(SMALL, device="cpu", env=aim, out=tmp_path, total_frames=300, **sizes)
    assert sac.train(options) > -2  # The best constant action gets -5.


def test_the_buffer_is_raw_and_samples_follow_the_statistics(aim, tmp_path, monkeypatch):
    def note(loss, parameters, sample):
        samples.append(sample.clone())
        return compute_gradients(loss, parameters, sample)

    samples, compute_gradients = [], sac.compute_gradients
    monkeypatch.setattr(sac, "compute_gradients", note)
    raw = train("cpu", tmp_path, 20, env=aim)["buffer"]["rows"]["observation"].double()
    assert raw.min() > 1000
    for frames, sample in zip(range(11, 20), samples, strict=False):
        seen = torch.cat([raw[: frames + 1], raw[:frames]])  # At each reset and at each step.
        for data in (sample, sample["next"]):
            expected = (data["observation"] - seen.mean()) / seen.std(correction=0)
            torch.testing.assert_close(data["normalized"], expected.float(), rtol=0, atol=1e-3)


def test_sampling_and_normalising_do_not_wait_for_the_device(mps, tmp_path, monkeypatch):
    def note(loss, parameters, minibatch):
        waits.append(mps.counts.waits)
        return compute_gradients(loss, parameters, minibatch)

    waits, compute_gradients, sample = [], sac.compute_gradients, sac.Buffer.sample
    monkeypatch.setattr(sac.Buffer, "sample", lambda *arguments: mps.reset_counts() or sample(*arguments))
    monkeypatch.setattr(sac, "compute_gradients", note)
    monkeypatch.setattr(sac, "evaluate", lambda *arguments: 0)
    sac.train(dataclasses.replace(SMALL, device="mps", out=tmp_path, total_frames=13))
    assert waits == [0, 0, 0]


def test_a_loaded_buffer_goes_on_overwriting_its_oldest_row():
    first, second = (sac.Buffer(4, torch.device("cpu")) for _ in range(2))
    for value in range(6):
        first.extend(TensorDict(x=torch.tensor([[value]]), batch_size=[1]))
    second.load_state_dict(first.state_dict())
    second.extend(TensorDict(x=torch.tensor([[6]]), batch_size=[1]))
    assert second[:]["x"].flatten().tolist() == [4, 5, 6, 3]


@pytest.mark.parametrize("device", ["cpu", "mps"])
def test_a_checkpoint_opens_whole_and_the_run_goes_on(device, tmp_path):
    saved = torch.load(SAMPLE, weights_only=True)
    opened = train(device, tmp_path, 30, resume=SAMPLE)
    for part in PARTS:
        assert_equal(opened[part], saved[part])
    assert_equal(opened["buffer"]["rows"], saved["buffer"]["rows"])
    assert_equal(opened["generators"]["cpu"], saved["generators"]["cpu"])
    later = train(device, tmp_path, 33, resume=tmp_path / "checkpoint.pt")
    assert later["optimizer"]["state"][0]["step"] == 23
    assert not any(torch.equal(later["policy"][key], saved["policy"][key]) for key in saved["policy"] if "bias" in key)


@pytest.mark.parametrize(
    "flags, message",
    [
        (["--env", "CartPole-v1"], "Discrete.* expected two vectors"),
        (["--env", "Pendulam-v1"], "Pendulam"),
        (["--resume", str(SAMPLE)], "Pass --env Pendulum-v1"),
        (["--resume", str(SAMPLE), "--env", "Pendulum-v1"], "policy of the checkpoint .* does not fit"),
        (["--resume", str(SAMPLE.with_name("ppo_checkpoint_v1.pt"))], "expected a sac checkpoint"),
    ],
)
def test_bad_input_is_an_error_and_writes_nothing(flags, message, tmp_path):
    with pytest.raises(SystemExit, match=message):
        sac.main(["--device", "cpu", "--out", str(tmp_path), *flags])
    assert not list(tmp_path.iterdir())
