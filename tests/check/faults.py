"""Envs, transforms and policies with one planted fault each, as users write them."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gymnasium
import numpy as np
import torch
from tensordict import TensorDict
from torchrl.data import Bounded, Composite, Unbounded
from torchrl.envs import EnvBase, GymEnv, GymWrapper, Transform, TransformedEnv

from tests.zoo import ZooEnv, box
from torchrl_devicekit import make_env


class Walk(EnvBase):
    """A sound TorchRL env with episodes of 6 steps. ``emit(env, position)`` plants a fault in its observation."""

    def __init__(self, device="cpu", emit=None, dtype=torch.float32, bound=100.0, batch_size=()):
        super().__init__(device=device, batch_size=batch_size)
        position = Bounded(-bound, bound, (*batch_size, 2), device=device, dtype=dtype)
        self.observation_spec = Composite(observation=position, shape=batch_size, device=device)
        self.action_spec = Bounded(-1, 1, (*batch_size, 2), device=device)
        self.reward_spec = Unbounded((*batch_size, 1), device=device)
        self.emit = emit or (lambda env, position: position.clone())
        self.position, self.t = position.zero(), torch.zeros((*batch_size, 1), device=device)

    def _reset(self, tensordict, **kwargs):
        keep = 0 if tensordict is None or "_reset" not in tensordict else ~tensordict["_reset"]
        self.position, self.t = self.position.to(self.device) * keep, self.t.to(self.device) * keep
        return TensorDict(observation=self.emit(self, self.position), batch_size=self.batch_size)

    def _step(self, tensordict):
        self.position += tensordict["action"]
        self.t += 1
        observation = self.emit(self, self.position)
        return TensorDict(observation=observation, reward=self.t / 10, done=self.t >= 6, batch_size=self.batch_size)

    def _set_seed(self, seed):
        pass


class Apply(Transform):
    """Applies ``function(transform, observation)`` at each step, and counts its calls."""

    def __init__(self, function, **buffers):
        super().__init__(in_keys=["observation"], out_keys=["observation"])
        self.function, self.calls = function, 0
        for name, value in buffers.items():
            self.register_buffer(name, value)

    def _apply_transform(self, observation):
        self.calls += 1
        return self.function(self, observation)


class LateMask(Transform):
    def __init__(self):
        super().__init__(in_keys=["observation"], out_keys=["observation"])
        self.mask, self.calls = torch.tensor([True, False, True]), 0

    def _apply_transform(self, observation):
        self.calls += 1
        return observation * self.mask if self.calls > 15 else observation  # The late fault.


class HalveInPlace(Transform):
    def __init__(self):
        super().__init__(in_keys_inv=["action"], out_keys_inv=["action"])

    def _inv_apply_transform(self, action):
        return action.mul_(0.5)


class ScalesItsAction(ZooEnv):
    def step(self, action):
        action *= 0.5
        return super().step(action)


class Breaks(ZooEnv):
    def step(self, action):
        if len(self.actions) == 7:
            raise ZeroDivisionError("planted")
        return super().step(action)


class Everything(gymnasium.Env):
    """Several faults, the first of which stops ``make_env``."""

    observation_space = gymnasium.spaces.Dict(huge=box(np.float64, -np.inf, np.inf), state=box(), late=box())
    action_space = box(np.int8)

    def __init__(self):
        self.state, self.t = np.zeros(3, np.float32), 0

    def reset(self, *, seed=None, options=None):
        return self.step(np.zeros(3, np.int8))[0], {}

    def step(self, action):
        self.t += 1
        self.state[:] = np.sin(self.t)
        observation = {"huge": np.full(3, 1e39), "state": self.state, "late": np.full(3, self.t // 5, np.float32)}
        return observation, float("nan") if self.t > 8 else 0.0, False, False, {}


def spoil_an_upload(transform, observation):
    source = torch.ones(3)
    gain = source.to(observation.device, non_blocking=True)  # The spoiled upload.
    source.zero_()
    return observation * gain


def take_the_mode(transform, observation):
    return observation * 0 + observation.mode().values  # The missing operator.


def race(transform, observation):
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(torch.tanh, observation)
        while not other.done():
            observation.abs()
        return other.result()


def send_to_a_logger(transform, observation):
    sender, receiver = multiprocessing.Pipe()
    with sender, receiver:
        sender.send(observation)
    return observation


def line(text):
    """The location of the one line in this file that holds ``text``."""
    (number,) = (n for n, source in enumerate(Path(__file__).read_text().splitlines(), 1) if text in source)
    return f"{__file__}:{number}"


def summary(report):
    return {(finding.severity, finding.code, finding.key, finding.transform) for finding in report.findings}


def carried(*on_device, env=ZooEnv, device="mps", **options):
    """``make_env`` with transforms on the device side."""
    made = make_env(env, device=device, **options)
    for transform in on_device:
        made.append_transform(transform)
    return made


def wrapped(env, device="cpu"):
    return GymWrapper(env, device=device)


def doubles(device="cpu"):
    return GymWrapper(ZooEnv(box(np.float64), box(np.float64)), device=device)


def stack(base, *transforms):
    env = TransformedEnv(base)
    for transform in transforms:
        env.append_transform(transform)
    return env


def pendulum(device="cpu"):
    return GymEnv("Pendulum-v1", device=device)
