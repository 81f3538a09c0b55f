"""ALE's own vector env gives what a plain loop over it gives, without its autoreset rows."""

import numpy as np
import pytest
import torch

import torchrl_devicekit as dk
from tests.runs import roll

ale_py = pytest.importorskip("ale_py")
AtariVectorEnv = pytest.importorskip("ale_py.vector_env").AtariVectorEnv


def breakout(num_envs=2, **options):
    return AtariVectorEnv("breakout", num_envs, num_threads=1, episodic_life=True, **options)


@pytest.mark.one_device
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_each_row_is_a_plain_loop_over_one_game(mode, accelerator):
    env = dk.make_env(breakout(autoreset_mode=mode), device=accelerator, seed=5, max_steps=30)
    data = roll(env, steps=90).cpu()
    assert data["observation"].dtype == torch.uint8
    assert data["next", "terminated"].any() and data["next", "truncated"].any()
    alone = breakout(1)
    for seed, row in enumerate(data, 5):
        seen = alone.reset(seed=seed)[0]
        for step in row:
            np.testing.assert_array_equal(step["observation"], seen[0])
            seen, reward, terminated, _, _ = alone.step(action := step["action"].argmax()[None].numpy())
            np.testing.assert_array_equal(step["next", "observation"], seen[0])
            assert (step["next", "reward"].item(), step["next", "terminated"].item()) == (reward[0], terminated[0])
            if terminated[0]:
                seen = alone.step(action)[0]
            elif step["next", "step_count"] == 30:
                seen = alone.reset()[0]


def test_the_last_info_is_the_episode_s_own_and_a_large_seed_is_taken():
    data = roll(dk.make_env(breakout(), device="cpu", seed=2**32 - 1, info_keys=["lives"]), steps=60)
    lost = data["lives"] - data["next", "lives"]
    assert lost.any() and torch.equal(lost.bool(), data["next", "terminated"].squeeze(-1))


def test_what_would_give_wrong_data_or_hang_is_refused(monkeypatch):
    with pytest.raises(dk.DeviceKitError, match="batch_size=1, expected 2"):
        dk.make_env(breakout(batch_size=1), device="cpu")
    with pytest.raises(dk.DeviceKitError, match="Make it in NEXT_STEP mode"):
        dk.make_env(breakout(1, autoreset_mode="SameStep"), device="cpu", info_keys={"lives": 0})
    monkeypatch.setattr(ale_py, "__version__", "0.12.0")
    with pytest.raises(dk.DeviceKitError, match=r"expected 0\.12\.1 or later"):
        dk.make_env(breakout(), device="cpu")
