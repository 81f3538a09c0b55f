import lzma
from pathlib import Path

import gymnasium
import pytest
import torch
from torchrl.data import LazyTensorStorage, ReplayBuffer

import torchrl_devicekit as dk
from tests.tutorials.running import assert_equal, load, run

pytest.importorskip("ale_py", reason="needs the atari extra")
pytest.importorskip("cv2", reason="needs the atari extra")

from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation

from tutorials import atari_dqn


@pytest.mark.one_device
def test_it_runs_to_its_end_and_saves_its_network(accelerator, tmp_path, capsys):
    output = run("atari_dqn", capsys, "--game", "Breakout", "--total-frames", 400, "--out", tmp_path)
    assert output[-2] == f"the buffer holds torch.uint8 on {accelerator}"
    assert any(" score " in line for line in output)
    atari_dqn.build_actor(atari_dqn.build_env(atari_dqn.Options(game="Breakout"))).load_state_dict(
        load(tmp_path)["actor"]
    )


def test_a_checkpoint_of_version_1_loads(tmp_path):
    """Each tensor of the sample is filled with its own number, so that the file packs small."""
    path = tmp_path / "checkpoint.pt"
    path.write_bytes(lzma.decompress(Path(__file__).with_name("atari_checkpoint_v1.pt.xz").read_bytes()))
    actor = atari_dqn.build_actor(atari_dqn.build_env(atari_dqn.Options(game="Breakout", device="cpu")))
    actor.load_state_dict(dk.checkpoint.load(path, kind="atari_dqn", version=1)["actor"])
    assert [weight.unique().item() for weight in actor.parameters()] == list(range(10))


@pytest.mark.one_device
def test_it_trains_on_the_frames_of_a_plain_loop(accelerator, updates):
    sizes = {"total_frames": 24, "random_frames": 8, "frames_per_batch": 8, "updates_per_batch": 2, "batch_size": 4}
    options = atari_dqn.Options(**sizes)
    env, plain = atari_dqn.build_env(options), atari_dqn.build_env(options).gym_env
    actor = atari_dqn.build_actor(env)
    before = [parameter.detach().clone() for parameter in actor.parameters()]
    stored = atari_dqn.train(env, actor, options)[:].cpu()
    assert not any(map(torch.equal, before, actor.parameters()))
    assert [update.mode != "plain" for update in updates] == [True]
    plain.reset(seed=options.seed)
    for step in stored:
        assert torch.equal(step["next", "observation"], torch.from_numpy(plain.step(step["action"].item())[0]))


def collect(max_steps, frames):
    """Batches of 25 random steps of short episodes, in a game whose screen changes at every step."""
    game = AtariPreprocessing(gymnasium.make("ALE/Frogger-v5", frameskip=1))
    env = dk.make_env(FrameStackObservation(game, 4), max_steps=max_steps, categorical_action_encoding=True, seed=0)
    for batch in dk.make_collector(env, None, frames_per_batch=25, total_frames=frames):
        yield batch.select(*atari_dqn.STORED)


@pytest.mark.one_device
def test_samples_equal_those_of_a_buffer_of_whole_stacks(accelerator):
    """Episodes end inside batches and with one, and both the entries and the ring of frames wrap round."""
    ours = atari_dqn.build_buffer(60, accelerator)
    whole = ReplayBuffer(storage=LazyTensorStorage(60, device=accelerator))
    for batch in collect(max_steps=10, frames=150):
        samples = []
        for buffer in (ours, whole):
            buffer.extend(batch)
            torch.manual_seed(0)
            samples.append([data.cpu().to_dict() for data in (buffer[:], buffer[3], buffer.sample(16))])
        assert_equal(*samples)
    assert whole[:]["next", "done"].sum() == 6
    assert len(whole[:]["next", "observation"][:, -1].cpu().unique(dim=0)) > 9


def test_a_buffer_that_is_loaded_in_the_middle_of_an_episode_goes_on():
    first, second = (atari_dqn.build_buffer(60, torch.device("cpu")) for _ in range(2))
    batches = list(collect(max_steps=10, frames=50))
    first.extend(batches[0])
    second.load_state_dict(first.state_dict())
    second.extend(batches[1])
    assert_equal(second[:].select(*atari_dqn.STORED).to_dict(), torch.cat(batches).to_dict())


def test_episodes_too_short_for_the_ring_are_an_error():
    buffer = atari_dqn.build_buffer(25, torch.device("cpu"))
    with pytest.raises(dk.DeviceKitError, match="ring of frames is full"):
        buffer.extend(next(collect(max_steps=1, frames=25)))


def test_an_entry_takes_at_most_9_kb():
    entries = atari_dqn.Options.frames_per_batch  # The smallest buffer that the flags allow.
    buffer = atari_dqn.build_buffer(entries, torch.device("cpu"))
    buffer.extend(next(collect(max_steps=10, frames=25)))
    tensors = [buffer.transform[0].ring, *buffer.storage[:].values(True, True)]
    assert sum(tensor.untyped_storage().nbytes() for tensor in tensors) <= 9000 * entries


def test_an_unknown_game_is_an_error():
    with pytest.raises(SystemExit, match="Pang"):
        atari_dqn.main(["--game", "Pang", "--device", "cpu"])
