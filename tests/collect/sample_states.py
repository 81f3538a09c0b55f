"""The collector whose saved states are kept in tests/data. Run with a release on the path, it writes that one's.

python tests/collect/sample_states.py FILE [resumable]
"""

import sys

import torch
from torchrl.envs import RewardSum
from torchrl.modules import QValueActor

import torchrl_devicekit as dk


def build(**options):
    """FrozenLake computes in integers, so it replays alike on every machine."""
    chain = [RewardSum(), dk.NormalizeObservation(["episode_reward"], ["score"])]
    env = dk.make_env("FrozenLake-v1", device="cpu", num_envs=2, seed=0, transforms=chain, max_steps=9)
    network = torch.nn.Sequential(Floats(), torch.nn.Linear(16, 4))
    return dk.make_collector(env, QValueActor(network, spec=env.action_spec), frames_per_batch=14, **options)


class Floats(torch.nn.Module):
    def forward(self, one_hot):
        return one_hot.float()


if __name__ == "__main__":
    torch.manual_seed(0)
    collector = build(**dict.fromkeys(sys.argv[2:], True))
    collector.next()
    state = collector.state_dict()
    torch.save(
        {
            "state": torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, state),
            "next": collector.next().to_dict(),
        },
        sys.argv[1],
    )
