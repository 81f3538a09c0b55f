"""Ways to run an env, and to compare what comes out."""

from __future__ import annotations

import pytest
import torch
from tensordict import is_non_tensor
from torchrl.collectors import Collector
from torchrl.envs import Transform

from torchrl_devicekit import DeviceEnv, DeviceKitError

STEPS = 18  # Two resets or more in every env of the zoo.


class Unknown(Transform):
    """Changes nothing, but an env cannot know that, and so gives it the fallback."""

    def forward(self, tensordict):
        return tensordict

    def _step(self, tensordict, next_tensordict):
        return next_tensordict

    def _inv_call(self, tensordict):
        return tensordict

    def _reset(self, tensordict, tensordict_reset):
        return tensordict_reset


class SteppedByTorchRL(DeviceEnv):
    stepper = None


def general(env):
    """``env``, made to step through TorchRL's own machinery."""
    env.__class__ = SteppedByTorchRL
    return env


def mixed(env):
    """``env``, with a transform that takes the fallback."""
    assert env.append_transform(Unknown()).lean is None
    return env


#: The simulated device follows the installed torch, and so reports this fault of TorchRL's where a Mac would have it.
stock_downloads_unsafely = pytest.mark.xfail(
    torch.__version__ < "2.13",
    reason="stock TorchRL frees the destination of a non_blocking download, which MPS mishandles before torch 2.13",
    raises=DeviceKitError,
)


def roll(env, policy=None, steps=STEPS):
    """A rollout through resets, with seeded random actions."""
    torch.manual_seed(0)
    return env.rollout(steps, policy, break_when_any_done=False)


def collect(env, policy=None, steps=STEPS, **options):
    """Two batches of the stock Collector, end to end."""
    frames = steps * env.batch_size.numel()
    collector = Collector(env, policy, frames_per_batch=frames // 2, total_frames=frames, **options)
    torch.manual_seed(0)
    batches = [batch.clone() for batch in collector]
    collector.shutdown()
    return torch.cat(batches, -1)


def counting_policy(env):
    """Actions that depend on nothing but the number of calls, so that they are the same on every device."""
    spec = env.full_action_spec.to("cpu")
    calls = iter(range(10**6))

    def policy(tensordict):
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(next(calls))
            with torch.device("cpu"):
                action = spec.rand()
        return tensordict.update(action.to(env.device, non_blocking=False))

    return policy


def assert_on(data, device):
    """Assert that all of an env's data is on ``device``. Where the Collector keeps its own is up to it."""
    assert data.device == device or "collector" in data
    for key, value in data.exclude("collector").items(True, True):
        assert not isinstance(value, torch.Tensor) or value.device == device, key


def assert_same(found, expected, tolerance=0.0):
    """Assert equal keys, shapes, dtypes and values, wherever the two tensordicts are."""
    assert found.batch_size == expected.batch_size
    assert set(found.keys()) == set(expected.keys())
    for key, value in expected.items():
        if isinstance(value, torch.Tensor):
            torch.testing.assert_close(
                found.get(key).cpu(),
                value.cpu(),
                rtol=tolerance,
                atol=tolerance,
                equal_nan=True,
                msg=lambda text, key=key: f"{key}: {text}",
            )
        elif is_non_tensor(value):
            assert found.get(key).tolist() == value.tolist(), key
        else:
            assert_same(found.get(key), value, tolerance)
