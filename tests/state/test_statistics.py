"""Several learners, as two ranks over gloo on loopback."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from tensordict.nn import TensorDictModule

import torchrl_devicekit as dk
from tests.collect.conftest import pooled  # noqa: F401

#: Goes on from the manual's example, and notes what each stage has left in the normalisers.
MORE = """
found = {"example": (env.state_dict(), network.state_dict())}
def build():
    chain = [dk.NormalizeObservation(["observation"], ["normalized"]), dk.NormalizeReward()]
    return dk.make_env("Pendulum-v1", device="cpu", seed=dist.get_rank(), transforms=chain)
env, seen = build(), []
for stage in ("first", "second", "resumed"):
    if stage == "resumed":
        state, env = env.state_dict(), build()
        env.load_state_dict(state)
    data = env.rollout(20 + 10 * dist.get_rank())
    seen += [data["observation"][:1], data["next", "observation"]]
    env.all_reduce_statistics()
    env.all_reduce_statistics()
    found[stage] = env.state_dict(), env.transform[0].mean(), env.transform[0].std(), torch.cat(seen)
torch.save(found, f"{dist.get_rank()}.pt")
dist.destroy_process_group()
"""
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def test_the_manual_s_torchrun_example_counts_each_frame_once(tmp_path):
    page = (Path(__file__).parents[2] / "docs/scaling.md").read_text("utf-8")
    example = re.search(r"```py\n(.*?)dist.destroy_process_group", page, re.DOTALL)[1]
    (tmp_path / "train.py").write_text(example + MORE)
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = ["--master-addr", "127.0.0.1", "--master-port", str(free.getsockname()[1])]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", *address, "train.py"]
    subprocess.run(command, cwd=tmp_path, env={**os.environ, "GLOO_SOCKET_IFNAME": LOOPBACK}, check=True, timeout=300)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1))
    torch.testing.assert_close(first["example"], second["example"], rtol=0, atol=0)
    assert (first["example"][0]["NormalizeObservation.0.observation.count"] == 2 * 302).all()
    for steps, stage in zip((50, 100, 150), ("first", "second", "resumed"), strict=True):
        state, mean, std, _ = first[stage]
        seen = torch.cat([first[stage][3], second[stage][3]]).double()
        torch.testing.assert_close(first[stage][:3], second[stage][:3], rtol=0, atol=0)
        torch.testing.assert_close((mean, std), (seen.mean(0), seen.std(0, correction=0)), atol=1e-6, rtol=0)
        assert (state["NormalizeObservation.0.observation.count"] == len(seen)).all()
        assert state["NormalizeReward.0.reward.count"].item() == pytest.approx(steps + 1e-4, abs=1e-8)


@pytest.mark.parametrize("sync", [True, False])
def test_a_distributed_network_acts_in_workers_whose_frames_count_once(tmp_path, monkeypatch, pooled, sync):  # noqa: F811
    def make():
        return dk.make_env("Pendulum-v1", device="cpu", normalize_obs=True)

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
    dist.init_process_group("gloo", store=dist.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1)
    try:
        network = torch.nn.Linear(3, 1)
        policy = TensorDictModule(torch.nn.parallel.DistributedDataParallel(network), ["observation"], ["action"])
        collector = pooled(make, policy, workers=2, sync=sync)
        for _ in range(3):
            batch = collector.next()
            collector.env.all_reduce_statistics()
    finally:
        dist.destroy_process_group()
    torch.testing.assert_close(batch["action"], network(batch["observation"]).detach())
    assert collector.env.transform[0].moments["observation"].count == 62


def test_without_a_process_group_the_error_names_the_fix():
    with pytest.raises(dk.DeviceKitError, match="init_process_group"):
        dk.make_env("Pendulum-v1", device="cpu").all_reduce_statistics()
