"""The benchmark compares like with like. Its times are not tested."""

import pytest
import torch

from benchmarks import families


@pytest.mark.parametrize(("name", "library"), [("MPE simple_spread", "mpe2"), ("dm_control cheetah-run", "dm_control")])
@torch.no_grad()
def test_the_hand_written_loop_collects_what_make_collector_does(name, library):
    pytest.importorskip(library)
    make, keys, loop = families.RAW[name]
    ours, theirs = families.ours(make, keys, 30)()["next"], loop(30)()
    torch.testing.assert_close(torch.cat([ours[key] for key in keys], -1), theirs["next"], rtol=1e-3, atol=1e-3)
    rewards = next(value for key, value in ours.items(True, True) if "reward" in key)
    torch.testing.assert_close(rewards.squeeze(-1), theirs["reward"], rtol=1e-3, atol=1e-3)
