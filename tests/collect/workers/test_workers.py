import gc
import multiprocessing
import runpy
import sys
import threading

import psutil
import pytest
import torch
from torchrl.envs import ActionMask, VecNormV2

import torchrl_devicekit as dk
from tests.collect import parts
from tests.collect.parts import short_env
from tests.collect.workers import worker_checks
from tests.collect.workers.worker_checks import assert_gone

SCRIPT = """
import torch, torchrl_devicekit as dk
from tensordict.nn import TensorDictModule

GAIN = 1.0

class Scaled(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x) * GAIN

if __name__ == "__main__":
    policy = TensorDictModule(Scaled(3, 1), ["observation"], ["action"])
    collector = dk.make_collector(lambda: dk.make_env("Pendulum-v1"), policy, frames_per_batch=2, workers=1)
    acted = [collector.next()["action"].any().item()]
    GAIN = 0.0
    acted.append(collector.next()["action"].any().item())
    collector.shutdown()
"""


def test_collection(accelerator):
    worker_checks.check_collection(accelerator)


def test_a_killed_worker_is_an_error():
    worker_checks.check_a_killed_worker(torch.device("cpu"))


@pytest.mark.one_device
def test_one_worker_gives_the_data_of_none_and_leaks_nothing(accelerator):
    def build(workers):
        torch.manual_seed(0)
        policy = parts.gru(short_env())
        options = {"max_frames_per_traj": 6, "auto_register_policy_transforms": True, "set_truncated": True}

        def make():
            return short_env(normalize_obs=True)

        return dk.make_collector(make, policy, frames_per_batch=16, workers=workers, **options)

    alone, pooled = build(0), build(1)
    batches = iter(pooled)
    for ours, theirs, _ in zip(batches, alone, range(2), strict=False):
        parts.assert_same(ours[0].exclude("collector"), theirs.exclude("collector"))
    gc.collect()  # Earlier tests may have dropped children.
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]

    def usage():
        return sum(process.num_fds() for process in processes), sum(process.memory_info().rss for process in processes)

    descriptors, memory = usage()
    for _ in range(40):
        next(batches)
    assert usage()[0] == descriptors
    assert usage()[1] < memory + 10e6
    pooled.shutdown()


@pytest.mark.one_device
def test_masks_hold_in_a_worker_and_shutdown_ends_it(accelerator):
    def make():
        return short_env(name="info_action_mask", info_keys=["action_mask"]).append_transform(ActionMask())

    before = {child.pid for child in multiprocessing.active_children()}
    collector = dk.make_collector(
        make, parts.epsilon_greedy(make()), frames_per_batch=40, total_frames=80, workers=1, init_random_frames=40
    )
    workers = {child.pid for child in multiprocessing.active_children()} - before
    assert [bool(batch["action_mask"][batch["action"].bool()].all()) for batch in collector] == [True, True]
    assert len(workers) == 1
    collector.shutdown()
    collector.shutdown()
    assert_gone(workers, seconds=0)


def test_workers_follow_a_global_of_the_main_script(tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    assert runpy.run_path(str(script), run_name="__main__")["acted"] == [True, False]


def test_statistics_that_cannot_be_merged_are_refused():
    def make():
        return short_env("cpu").append_transform(VecNormV2(in_keys=["observation"]))

    with pytest.raises(dk.DeviceKitError, match=r"VecNormV2.*normalize_obs=True"):
        dk.make_collector(make, None, frames_per_batch=8, workers=2)


def test_an_env_function_that_cannot_be_sent_gets_a_clear_error():
    lock = threading.Lock()
    with pytest.raises(dk.DeviceKitError, match="env function cannot be sent"):
        dk.make_collector(lambda: lock and short_env("cpu"), None, frames_per_batch=8, workers=2)


def test_without_ray_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(dk.DeviceKitError, match=r"torchrl-devicekit\[ray\]"):
        dk.make_collector(lambda: short_env("cpu"), None, frames_per_batch=8, workers=2, backend="ray")
