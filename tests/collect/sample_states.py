"""The collector whose saved states are kept in tests/data. Run with a release on the path, it writes that one's.

python tests/collect/sample_states.py FILE [resumable] [workers] [pending]
"""

import sys

import torch
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.envs import RewardSum
from torchrl.modules import QValueActor

import torchrl_devicekit as dk


def make_env():
    """FrozenLake computes in integers, so it replays alike on every machine."""
    chain = [RewardSum(), dk.NormalizeObservation(["episode_reward"], ["score"])]
    return dk.make_env("FrozenLake-v1", device="cpu", num_envs=2, seed=0, transforms=chain, max_steps=9)


def build(**options):
    env = make_env()
    policy = QValueActor(torch.nn.Sequential(Floats(), torch.nn.Linear(16, 4)), spec=env.action_spec)
    return dk.make_collector(make_env if "workers" in options else env, policy, frames_per_batch=14, **options)


class Floats(torch.nn.Module):
    def forward(self, one_hot):
        return one_hot.float()


def save(collector):
    return torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, collector.state_dict())


if __name__ == "__main__":
    torch.manual_seed(0)
    options = dict.fromkeys(sys.argv[2:], 1)
    if options.pop("pending", None):
        rows, states = ReplayBuffer(storage=LazyTensorStorage(10)), []
        collector = build(replay_buffer=rows, post_collect_hook=lambda _: states.append(save(collector)), **options)
        collector.next()
        sample = {"state": states[0], "next": rows[:].clone().to_dict()}
    else:
        collector = build(**options)
        collector.next()
        sample = {"state": save(collector), "next": collector.next().to_dict()}
    torch.save(sample, sys.argv[1])
