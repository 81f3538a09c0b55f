"""What reaches a worker process, and when that ends."""

import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn

from tests.collect.workers.worker_checks import assert_gone
from torchrl_devicekit.processes import pickling

STUCK = """
import os, time, torch, gymnasium, torchrl_devicekit as dk

class Stuck(gymnasium.Wrapper):
    def step(self, action):
        print(os.getpid(), flush=True)
        time.sleep(600)

if __name__ == "__main__":
    make = lambda: torch.backends.mps and Stuck(gymnasium.make("Pendulum-v1"))
    dk.make_env(make, device="cpu", num_envs=1, parallel=True).rollout(1)
"""


def test_a_busy_worker_ends_when_its_parent_is_killed(tmp_path):
    (script := tmp_path / "train.py").write_text(STUCK)
    with subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE, text=True) as parent:
        worker = int(parent.stdout.readline())
        parent.kill()
    assert_gone([worker])


@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
@pytest.mark.parametrize("change", [nn.utils.parametrizations.weight_norm, torch.jit.script])
def test_networks_that_refuse_pickle_are_sent(change):
    network, inputs = nn.Sequential(change(nn.Linear(3, 2))), torch.randn(3)
    received = pickle.loads(pickling.dumps(network))
    torch.testing.assert_close(received(inputs), network(inputs))
    assert received.state_dict().keys() == network.state_dict().keys()
