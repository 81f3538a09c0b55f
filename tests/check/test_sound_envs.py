"""Sound envs of many builds get no finding."""

import numpy as np
import pytest
import torch
from gymnasium import wrappers
from gymnasium.spaces import Dict, Discrete
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from torchrl import envs
from torchrl.data import Unbounded

from tests.check.faults import Apply, Walk, carried, stack, wrapped
from tests.zoo import WithInfo, ZooEnv, box
from torchrl_devicekit import NormalizeObservation, check_env

OBS = ["observation"]


def masked():
    return WithInfo(lambda env: {"action_mask": np.arange(4) != env.t % 4}, Discrete(4))


def lazy_state(transform, observation):
    transform.__dict__.setdefault("zeros", torch.zeros_like(observation))
    return observation + transform.zeros


SOUND = {
    "normalised batch": lambda: carried(env="InvertedPendulum-v5", num_envs=3, normalize_obs=True, max_steps=7),
    "batch with device transforms": lambda: carried(
        envs.RewardSum(), envs.InitTracker(), envs.StepCounter(5), envs.CatFrames(2, -1, OBS), num_envs=2
    ),
    "normalised on the device": lambda: carried(NormalizeObservation(), envs.RewardScaling(0, 0.1), envs.TrajCounter()),
    "buffers on the device": lambda: carried(
        envs.ObservationNorm(torch.zeros(3), torch.full((3,), 2.0), OBS), envs.TensorDictPrimer(h=Unbounded((2,)))
    ),
    "images": lambda: carried(envs.ToTensorImage(in_keys=OBS), env=lambda: ZooEnv(box(np.uint8, 0, 255, (8, 8, 3)))),
    "frame skip": lambda: carried(frame_skip=3, max_steps=2),
    "indices": lambda: carried(env="FrozenLake-v1", categorical_action_encoding=True),
    "action mask": lambda: carried(envs.ActionMask(), env=masked, info_keys=["action_mask"]),
    "renamed": lambda: carried(envs.RenameTransform(OBS, ["state"]), envs.UnsqueezeTransform(-2, in_keys=["state"])),
    "joined": lambda: carried(envs.CatTensors(["a", "b"], "c"), env=lambda: ZooEnv(Dict(a=box(np.float64), b=box()))),
    "discretised": lambda: carried(envs.ActionDiscretizer(torch.tensor([3, 3]))),
    "TorchRL batch in float64": lambda: carried(env=lambda: Walk(dtype=torch.float64), num_envs=2),
    "TorchRL env on the host": Walk,
    "TorchRL env given the device": lambda device: Walk(device, batch_size=(3,)),
    "state made at the first step": lambda: stack(Walk(), Apply(lazy_state)),
    "stock on the device": lambda: stack(wrapped(ZooEnv(), "mps"), envs.StepCounter(5), envs.RewardSum()),
    "stock without a device": lambda: stack(envs.GymEnv("CartPole-v1"), envs.StepCounter(5), envs.InitTracker()),
    "stock batch": lambda: envs.SerialEnv(2, lambda: wrapped(ZooEnv())),
    "stock batch that resets itself": lambda: envs.GymWrapper(
        SyncVectorEnv([ZooEnv] * 2, autoreset_mode=AutoresetMode.SAME_STEP)
    ),
    "Gymnasium's wrappers": lambda: wrappers.FrameStackObservation(wrappers.NormalizeObservation(ZooEnv()), 3),
}


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_env_has_no_findings(name):
    report = check_env(SOUND[name], steps=8)
    assert report.findings == [], str(report)
    assert report.episodes > 0


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_a_sound_env_has_no_findings_on_other_devices(device):
    report = check_env(lambda device: carried(envs.RewardSum(), device=device, num_envs=2), device=device, steps=12)
    assert (report.findings, report.device) == ([], device)
