import dataclasses
from pathlib import Path
from unittest import mock

import gymnasium
import numpy as np
import pytest
import torch
from torchrl.data import LazyTensorStorage, ReplayBuffer

import torchrl_devicekit as dk
from tests.tutorials.running import assert_equal, load, on_device, run, skip_the_end, watch_updates
from tutorials import sac

SMALL = sac.Options(env="Pendulum-v1", hidden=(8,), buffer_size=25, random_frames=10, batch_size=4, eval_episodes=1)
#: Written, like that of the later format, by the tutorial on the CPU, with those options, after 30 frames.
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
    with on_device(device), skip_the_end():
        sac.train(dataclasses.replace(SMALL, device=device, out=out, total_frames=total_frames, **options))
    return load(out)


def read_rows(folder):
    buffer = ReplayBuffer(storage=LazyTensorStorage(SMALL.buffer_size))
    dk.checkpoint.load(folder / "checkpoint.pt", into={"buffer": buffer}, **sac.FORMAT)
    return buffer[:]


@pytest.mark.one_device
def test_it_runs_to_its_end_and_saves_only_the_rows_in_use(accelerator, tmp_path, capsys, monkeypatch):
    with skip_the_end(), mock.patch.object(dk.checkpoint, "save", wraps=dk.checkpoint.save) as save:
        output = run("sac", capsys, "--total-frames", 103, "--checkpoint-every", 50, "--out", tmp_path)
    assert (output[0], output[-1]) == (f"device: {accelerator}", "eval return: 1.0")
    assert [call.args[1]["frames"] for call in save.call_args_list] == [0, 50, 100, 103]
    saved = load(tmp_path)
    assert (saved["frames"], saved["optimizer"]["state"][0]["step"]) == (103, 3)
    assert (tmp_path / "checkpoint.pt").stat().st_size < 4_000_000  # The networks. The whole buffer has 166 MB.


def test_it_learns_from_observations_that_need_normalising(aim, tmp_path):
    sizes = {"hidden": (32,), "buffer_size": 300, "batch_size": 64, "lr": 1e-2, "eval_episodes": 20}
    options = dataclasses.replace(SMALL, device="cpu", env=aim, out=tmp_path, total_frames=300, **sizes)
    assert sac.train(options) > -2  # The best constant action gets -5.
    assert (tmp_path / "learning_curve.png").read_bytes().startswith(b"\x89PNG")


def test_the_buffer_is_raw_and_samples_follow_the_statistics(aim, tmp_path, monkeypatch):
    samples = []
    watch_updates(monkeypatch, lambda update, sample: samples.append(sample.clone()))
    train("cpu", tmp_path, 20, env=aim)
    raw = read_rows(tmp_path)["observation"].double()
    assert raw.min() > 1000
    for frames, sample in zip(range(11, 20), samples, strict=False):
        seen = torch.cat([raw[: frames + 1], raw[:frames]])  # At each reset and at each step.
        for data in (sample, sample["next"]):
            expected = (data["observation"] - seen.mean()) / seen.std(correction=0)
            torch.testing.assert_close(data["normalized"], expected.float(), rtol=0, atol=1e-3)


def test_sampling_and_normalising_do_not_wait_for_the_device_and_updates_are_recorded(mps, tmp_path, monkeypatch):
    seen, sample = [], ReplayBuffer.sample
    monkeypatch.setattr(ReplayBuffer, "sample", lambda buffer: mps.reset_counts() or sample(buffer))
    watch_updates(monkeypatch, lambda update, minibatch: seen.append((mps.counts.waits, update.mode)))
    with skip_the_end():
        sac.train(dataclasses.replace(SMALL, device="mps", out=tmp_path, total_frames=16))
    assert [waits for waits, _ in seen] == [0] * 6 and seen[-1][1] == "traced"


@pytest.mark.parametrize("version, device", [(1, "cpu"), (1, "mps"), (2, "cpu")])
def test_a_checkpoint_of_each_format_opens_whole_and_the_run_goes_on(version, device, tmp_path):
    saved = torch.load(sample := SAMPLE.with_name(f"sac_checkpoint_v{version}.pt"), weights_only=True)
    opened = train(device, tmp_path, 30, resume=sample)
    for part in PARTS:
        assert_equal(opened[part], saved[part])
    assert_equal(read_rows(tmp_path).to_dict() if version == 1 else opened["buffer"]["rows"], saved["buffer"]["rows"])
    assert_equal(opened["buffer"]["writer"], saved["buffer"]["writer"])
    assert_equal(opened["generators"]["torch_cpu"], saved["generators"]["cpu" if version == 1 else "torch_cpu"])
    later = train(device, tmp_path, 33, resume=tmp_path / "checkpoint.pt")
    assert later["optimizer"]["state"][0]["step"] == 23
    assert not any(torch.equal(later["policy"][key], saved["policy"][key]) for key in saved["policy"] if "bias" in key)


@pytest.mark.parametrize(
    "flags, message",
    [
        (["--env", "CartPole-v1"], "Discrete.* expected two vectors"),
        (["--env", "Pendulam-v1"], "Pendulam"),
        (["--resume", str(SAMPLE)], "Pass --env Pendulum-v1"),
        (["--resume", str(SAMPLE), "--env", "Pendulum-v1"], "policy.. of the checkpoint .* does not fit"),
        (["--resume", str(SAMPLE.with_name("ppo_checkpoint_v1.pt"))], "expected a sac checkpoint"),
    ],
)
def test_bad_input_is_an_error_and_writes_nothing(flags, message, tmp_path):
    with pytest.raises(SystemExit, match=message):
        sac.main(["--device", "cpu", "--out", str(tmp_path), *flags])
    assert not list(tmp_path.iterdir())
