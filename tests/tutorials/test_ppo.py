import copy
import shutil
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

from tests.tutorials.running import assert_equal, load, on_device, run, shrink, skip_the_end, watch_updates
from tutorials import ppo_mps

#: Written by the tutorial on the CPU, with these options, after 400 frames.
SAMPLE = Path(__file__).with_name("ppo_checkpoint_v1.pt")
#: The same, in the later formats.
SAMPLE_2, SAMPLE_3 = (SAMPLE.with_name(f"ppo_checkpoint_v{version}.pt") for version in (2, 3))
SMALL = {"hidden": (8,), "frames_per_batch": 200, "epochs": 1, "eval_episodes": 1}
COUNT = "NormalizeObservation.0.observation.count"


def train(device, out, total_frames, **options):
    with on_device(device), skip_the_end():
        ppo_mps.train(ppo_mps.Options(device=device, out=out, total_frames=total_frames, **SMALL, **options))
    return load(out)


def assert_same_state(found, expected):
    for part in ("policy", "critic", "optimizer", "env", "frames", "curve"):
        assert_equal(found[part], expected[part])


@pytest.mark.one_device
def test_it_runs_to_its_end_on_the_detected_device(accelerator, tmp_path, capsys, monkeypatch):
    shrink(monkeypatch, ppo_mps, frames_per_batch=64, epochs=2, eval_episodes=2)
    output = run("ppo_mps", capsys, "--total-frames", 60, "--out", tmp_path)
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


@pytest.mark.parametrize(
    "sample, device", [(SAMPLE, "mps"), (SAMPLE_2, "cpu"), (SAMPLE_3, "cuda")], ids=["1", "2", "3"]
)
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
    def look(update, minibatch):
        networks = update.loss.actor_network, update.loss.critic_network
        found.append(copy.deepcopy([update.optimizer.state[p] for net in networks for p in net.parameters()]))

    found, saved = [], torch.load(SAMPLE, weights_only=True)
    watch_updates(monkeypatch, look)
    train("cpu", tmp_path, 600, resume=SAMPLE)
    weights = [value for part in ("policy", "critic") for value in saved[part].values() if value.is_floating_point()]
    assert [state["exp_avg"].shape for state in found[0]] == [weight.shape for weight in weights]
    torch.testing.assert_close(found[0], list(saved["optimizer"]["state"].values()), rtol=0, atol=0)


def test_a_checkpoint_of_format_2_goes_on_with_its_generator_and_its_episode(tmp_path):
    found, saved = train("cpu", tmp_path, 400, resume=SAMPLE_2), torch.load(SAMPLE_2, weights_only=True)
    assert_equal(found["generators"]["torch_cpu"], saved["generators"]["cpu"])
    assert found["collector"]["episodes"]["trajectory_ids"] == saved["collector"]["episodes"]["trajectory_ids"]


def test_updates_are_recorded_and_do_not_wait_for_the_device(mps, tmp_path, monkeypatch):
    seen = []
    watch_updates(monkeypatch, lambda update, minibatch: seen.append((update.mode, mps.counts.waits)))
    with skip_the_end():
        ppo_mps.train(ppo_mps.Options(device="mps", out=tmp_path, total_frames=200, sub_batch_size=25, **SMALL))
    assert seen[-1] == seen[-2] and seen[-1][0] == "traced"


class Acting(gymnasium.Env):
    observation_space = Box(-9, 9, (2,), np.int64)

    def __init__(self, action_space):
        self.action_space = action_space

    def reset(self, *, seed=None, options=None):
        return np.array([0, 1]), {}

    def step(self, action):
        assert self.action_space.contains(np.asarray(action))
        return np.array([1, 0]), 1.0, True, False, {}


@pytest.mark.parametrize(
    "env",
    [
        "CartPole-v1",
        "Hopper-v5",
        Discrete(3, start=-1),
        Box(np.float32([0, -5]), np.float32([1, 9])),
        Box(-np.inf, np.inf, (2,)),
        Box(0, np.inf, (2,)),
        Box(0, 3, (2, 3), np.int8),
        Box(0, 3, ()),
    ],
    ids=str,
)
def test_it_takes_any_box_or_discrete_actions(env, mps, tmp_path, monkeypatch):
    if not isinstance(env, str):
        spec = gymnasium.envs.registration.EnvSpec("Acting-v0", Acting, kwargs={"action_space": env})
        monkeypatch.setitem(gymnasium.registry, env := spec.id, spec)
    sizes = SMALL | {"frames_per_batch": 16}
    assert ppo_mps.train(ppo_mps.Options(device="mps", env=env, out=tmp_path, total_frames=16, **sizes)) > 0


def test_an_entropy_bonus_can_be_turned_on(tmp_path):
    plain, bonus = (train("cpu", tmp_path / str(coeff), 200, entropy_coeff=coeff)["policy"] for coeff in (1e-9, 10))
    assert not all(map(torch.allclose, plain.values(), bonus.values()))


def test_workers_continue_the_statistics_of_a_run_without_them(tmp_path):
    gathered = train("mps", tmp_path, 800, resume=SAMPLE_2, workers=2)["env"][COUNT]
    assert (gathered >= torch.load(SAMPLE_2, weights_only=True)["env"][COUNT] + 400).all()


def test_a_new_run_keeps_the_checkpoint_that_was_there(tmp_path):
    shutil.copy(SAMPLE, tmp_path / "checkpoint.pt")
    assert train("cpu", tmp_path, 200)["frames"] == 200
    assert (tmp_path / "checkpoint.pt.1").read_bytes() == SAMPLE.read_bytes()


@pytest.mark.parametrize("size, message", [(3000, "truncated"), (None, "policy.. of the checkpoint .* does not fit")])
def test_a_bad_checkpoint_is_an_error_and_stays_as_it_is(size, message, tmp_path):
    (path := tmp_path / "checkpoint.pt").write_bytes(content := SAMPLE.read_bytes()[:size])
    with pytest.raises(SystemExit, match=message):
        ppo_mps.main(["--device", "cpu", "--out", str(tmp_path), "--resume"])
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == content


@pytest.mark.parametrize(
    "flags, message",
    [
        (["--device", "xpu"], "xpu"),
        (["--env", "FrozenLake-v1"], "expected a vector"),
        (["--env", "Blackjack-v1"], "expected a vector"),
        (["--env", "Pendulam-v1"], "Pendulam"),
        (["--env", "Hopper-v5", "--resume", str(SAMPLE_2)], "Pass --env InvertedDoublePendulum-v5"),
    ],
)
def test_bad_input_is_an_error_and_writes_nothing(flags, message, tmp_path):
    with pytest.raises(SystemExit, match=message):
        ppo_mps.main(["--out", str(tmp_path), *flags])
    assert not list(tmp_path.iterdir())
