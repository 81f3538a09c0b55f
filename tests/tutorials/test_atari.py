import pytest
import torch

from tests.runs import MPS_ONLY
from tests.tutorials.running import load, run

pytest.importorskip("ale_py", reason="needs the atari extra")
pytest.importorskip("cv2", reason="needs the atari extra")

from tutorials import atari_dqn


@MPS_ONLY
def test_it_runs_to_its_end_and_saves_its_network(accelerator, tmp_path, capsys):
    output = run("atari_dqn", capsys, "--game", "Breakout", "--total-frames", 400, "--out", tmp_path)
    assert output[-2] == f"the buffer holds torch.uint8 on {accelerator}"
    assert any(" score " in line for line in output)
    atari_dqn.build_actor(atari_dqn.build_env(atari_dqn.Options(game="Breakout"))).load_state_dict(
        load(tmp_path)["actor"]
    )


@MPS_ONLY
def test_it_trains_on_the_frames_of_a_plain_loop(accelerator):
    sizes = {"total_frames": 24, "random_frames": 8, "frames_per_batch": 8, "updates_per_batch": 1, "batch_size": 4}
    options = atari_dqn.Options(**sizes)
    env, plain = atari_dqn.build_env(options), atari_dqn.build_env(options).gym_env
    actor = atari_dqn.build_actor(env)
    before = [parameter.detach().clone() for parameter in actor.parameters()]
    stored = atari_dqn.train(env, actor, options)[:].cpu()
    assert not any(map(torch.equal, before, actor.parameters()))
    plain.reset(seed=options.seed)
    for step in stored:
        assert torch.equal(step["next", "observation"], torch.from_numpy(plain.step(step["action"].item())[0]))


def test_an_unknown_game_is_an_error():
    with pytest.raises(SystemExit, match="Pang"):
        atari_dqn.main(["--game", "Pang", "--device", "cpu"])
