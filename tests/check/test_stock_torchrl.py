"""The ways in which stock TorchRL parts break on an accelerator are each explained, with a fix that applies."""

import numpy as np
import pytest
import torch
from torchrl.data import Unbounded
from torchrl.envs import (
    Compose,
    DeviceCastTransform,
    DoubleToFloat,
    GymEnv,
    GymWrapper,
    ObservationNorm,
    RewardSum,
    SerialEnv,
    StepCounter,
    TensorDictPrimer,
    TrajCounter,
    TransformedEnv,
    VecNormV2,
)

from tests.check.faults import doubles, stack, wrapped
from tests.zoo import ZOO, Obs, ZooEnv, box
from torchrl_devicekit import check_env

OBS = "observation"


def plain():
    return wrapped(ZooEnv())


def cast():
    return DeviceCastTransform("mps", "cpu")


def norm():
    return ObservationNorm(torch.zeros(3), torch.ones(3), in_keys=[OBS])


def downcast_and_moved():
    return stack(doubles(), DoubleToFloat(), cast())


def inserted():
    env = downcast_and_moved()
    env.insert_transform(0, norm())
    return env


def key_added_after_first_use():
    env = stack(plain(), DoubleToFloat())
    env.rollout(2)
    env.insert_transform(0, TensorDictPrimer(late=Unbounded((2,), dtype=torch.float64)))
    return env


def with_statistics(base):
    env = stack(base, ObservationNorm(in_keys=[OBS]))
    env.transform[0].init_stats(20)
    return env


def loaded_into_a_new_env():
    env = stack(plain(), ObservationNorm(in_keys=[OBS]))
    env.load_state_dict(with_statistics(plain()).state_dict())
    return env


# The env; the code, key and transform of the finding; and words that it must hold.
BROKEN = {
    "float64 env on the device": (
        lambda: GymEnv("InvertedPendulum-v5", device="mps"),
        ("float64", OBS, None),
        "downcasts on the host",
    ),
    "uint64 space": (lambda: wrapped(ZOO["uint64_obs"]()), ("unsupported-dtype", OBS, None), "signed integer"),
    "collector moves a cast env": (downcast_and_moved, ("moved-env", "action", None), "max_frames_per_traj"),
    "collector moves the tutorial's env": (
        lambda: stack(GymEnv("Hopper-v5"), DoubleToFloat(), StepCounter()),
        ("moved-env", OBS, "DoubleToFloat"),
        "leaves the host side alone",
    ),
    "wrapped again": (
        lambda: TransformedEnv(downcast_and_moved(), StepCounter()),
        ("float64", "action", None),
        "Wrapping a TransformedEnv again",
    ),
    "StepCounter after a cast": (
        lambda: stack(plain(), cast(), StepCounter(5)),
        ("wrong-device", None, "StepCounter"),
        "gets the host's copy",
    ),
    "RewardSum after a cast": (
        lambda: stack(plain(), cast(), RewardSum()),
        ("wrong-device", "reward", "RewardSum"),
        "gets the host's copy",
    ),
    "StepCounter before a cast": (
        lambda: stack(plain(), StepCounter(5), cast()),
        ("wrong-device", "_reset", "StepCounter"),
        "reset mask",
    ),
    "primer before a cast": (
        lambda: stack(plain(), TensorDictPrimer(hidden=Unbounded((2,))), cast()),
        ("wrong-device", "_reset", "TensorDictPrimer"),
        "reset mask",
    ),
    "TrajCounter before a cast": (
        lambda: stack(plain(), TrajCounter(), cast()),
        ("wrong-device", "_reset", "TrajCounter"),
        "reset mask",
    ),
    "partial reset of a batch": (
        lambda: stack(SerialEnv(2, doubles), DoubleToFloat(), cast()),
        ("wrong-device", "_reset", None),
        "reset mask",
    ),
    "buffers after a cast": (
        lambda: TransformedEnv(plain(), Compose(cast(), norm())),
        ("wrong-device", "loc", "ObservationNorm"),
        "which side of the cast",
    ),
    "inserted before a cast": (inserted, ("wrong-device", "loc", "ObservationNorm"), "which side of the cast"),
    "random action of nested envs": (
        lambda: TransformedEnv(stack(plain(), StepCounter()), cast(), auto_unwrap=False),
        ("crash", None, None),
        "one flat TransformedEnv",
    ),
    "no device, so float64 actions": (
        lambda: stack(GymWrapper(ZooEnv(None, box(np.float64))), DoubleToFloat(), DeviceCastTransform("mps")),
        ("float64", "action", "DoubleToFloat"),
        "Pass device='cpu'",
    ),
    "no device, so state on the device": (
        lambda: stack(GymWrapper(ZooEnv()), StepCounter(5), DeviceCastTransform("mps")),
        ("wrong-device", None, "StepCounter"),
        "Pass device='cpu'",
    ),
    "in_keys alone": (
        lambda: stack(doubles(), DoubleToFloat(in_keys=[OBS]), cast()),
        ("float64", "action", "DeviceCastTransform"),
        "DoubleToFloat without keys",
    ),
    "cached keys": (key_added_after_first_use, ("float64", "late", "TensorDictPrimer"), "DoubleToFloat after it"),
    "mistyped key": (
        lambda: stack(doubles(), DoubleToFloat(in_keys=["obs"])),
        ("unknown-key", "obs", "DoubleToFloat"),
        "Correct the key",
    ),
    "bounds past float32": (
        lambda: stack(wrapped(ZooEnv(None, box(np.float64, -1e39, 1e39))), DoubleToFloat()),
        ("illegal-action", "action", None),
        "finite bounds",
    ),
    "Discrete with a start": (
        lambda: wrapped(ZOO["discrete_start_action"]()),
        ("illegal-action", "action", None),
        "misreads the action space",
    ),
    "VecNormV2 off centre": (
        lambda: stack(wrapped(ZooEnv(box(low=99, high=101))), VecNormV2(in_keys=[OBS])),
        ("bad-normaliser", OBS, "VecNormV2"),
        "variance is wrong",
    ),
    "VecNormV2 after a NaN": (
        lambda: stack(wrapped(ZOO["nan_obs"]()), VecNormV2(in_keys=[OBS])),
        ("bad-normaliser", OBS, "VecNormV2"),
        "every later value is NaN",
    ),
    "ObservationNorm loaded": (loaded_into_a_new_env, ("bad-normaliser", None, None), "load a state"),
    "ObservationNorm of a constant": (
        lambda: with_statistics(wrapped(Obs(lambda _, x: x * np.float32([1, 0, 1])))),
        ("bad-normaliser", OBS, "ObservationNorm"),
        "constant in init_stats",
    ),
    "ObservationNorm of integers": (
        lambda: with_statistics(wrapped(ZooEnv(box(np.uint8, 0, 255)))),
        ("bad-normaliser", OBS, "ObservationNorm"),
        "float data",
    ),
}
if torch.__version__ < "2.13":
    # There these two meet another fault first: StepCounter's reset frees the destination of a download.
    for case in ("StepCounter before a cast", "no device, so state on the device"):
        BROKEN[case] = BROKEN[case][0], ("unsafe-copy", None, None), "Before torch 2.13"


@pytest.mark.parametrize("name", BROKEN)
def test_a_stock_failure_is_explained(name):
    env, identity, words = BROKEN[name]
    report = check_env(env, steps=45)
    findings = {(finding.code, finding.key, finding.transform): finding for finding in report.findings}
    assert identity in findings, str(report)
    assert words in " ".join(str(findings.pop(identity)).split())
    assert "crash" not in [code for code, _, _ in findings]
