import pytest

from tutorials import ppo_mps, sac


@pytest.mark.parametrize("tutorial", [ppo_mps, sac], ids=["ppo", "sac"])
def test_a_run_without_a_checkpoint_starts_again_unless_one_is_named(tutorial, tmp_path, capsys):
    assert tutorial.parse(["--out", str(tmp_path), "--resume"]) == tutorial.Options(out=tmp_path)
    assert "starts at frame 0" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="There is no file"):
        tutorial.main(["--out", str(tmp_path), "--resume", str(tmp_path)])
