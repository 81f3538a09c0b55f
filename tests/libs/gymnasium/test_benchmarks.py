"""The benchmarks of Gymnasium envs compare like with like. Their times are not tested."""

import pytest
import torch

import torchrl_devicekit as dk
from benchmarks import envpool, porting, vector_loop
from benchmarks.tasks import Task

TASK = Task("HalfCheetah-v5", 2, 10, torch.device("cpu"))


def test_the_loop_on_a_vector_env_collects_what_make_collector_does():
    pytest.importorskip("envpool")
    with torch.no_grad():
        theirs = vector_loop.hand_written(TASK, envpool.pool(2))()
    ours = next(iter(vector_loop.collector(TASK, dk.make_env(envpool.pool(2), device="cpu")))).transpose(0, 1)
    torch.testing.assert_close(ours["next", "observation"], theirs["next"], rtol=1e-3, atol=1e-3)


def test_a_table_has_a_verdict_for_each_row():
    _, header, rows = porting.measure(frames=16, repeats=1)
    assert [len(row) for row in rows] == [len(header)] * 2 and all(row[-1] in ("met", "MISSED") for row in rows)
