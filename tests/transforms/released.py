"""Makes the samples of what a release pickled, and says how each sample is run.

To make a release's samples, run this file as a script with that release first on ``PYTHONPATH``:
``python released.py ../data/pickles_<commit>.xz``. It uses only names that the releases have.
"""

import contextlib
import io
import lzma
import pickle
import sys
from functools import partial
from pathlib import Path

import gymnasium
import torch
from tensordict import TensorDict
from torchrl import envs
from torchrl.data import TensorSpec

import torchrl_devicekit as dk
from torchrl_devicekit.testing import simulate

# A collector closes its env when it is freed.
COLLECTORS = []


def dump(value, name):
    if "torch.save" not in name:
        return pickle.dumps(value)
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def load(data, name):
    return torch.load(io.BytesIO(data), weights_only=False) if "torch.save" in name else pickle.loads(data)


def run(value, name):
    """What a loaded sample gives, as lists of numbers by name."""
    if isinstance(value, TensorSpec):
        assert value.is_in(value.rand())
        found = {"low": value["observation"].low, "high": value["observation"].high}
    elif name.startswith("statistics"):
        data = TensorDict({key: torch.full(moments.mean.shape, 0.5) for key, moments in value.moments.items()})
        found = {**value(data).flatten_keys().to_dict(), **value.state_dict()}
    else:
        reward_dtype = torch.float32 if isinstance(value, dk.DeviceCast) else torch.float64
        env = envs.TransformedEnv(dk.GymnasiumEnv("Pendulum-v1", seed=1, reward_dtype=reward_dtype), value)
        found = env.rollout(3, lambda td: td.set("action", env.action_spec.zero() + 1))["next"].to_dict()
    return {f"{key} {tensor.dtype} {tensor.device}": tensor.flatten().tolist() for key, tensor in found.items()}


def use(source, *transforms, **options):
    env = dk.make_env(source, transforms=[envs.RewardSum(), *transforms], seed=0, **options)
    env.rollout(5)
    COLLECTORS.append(dk.make_collector(env, None, frames_per_batch=8))
    next(iter(COLLECTORS[-1]))
    return env


def make_samples():
    """Yields each sample's name and object. Those with "mps" in their name come while MPS is simulated."""
    is_first_release = not hasattr(dk, "NormalizeReward")
    for device in ("cpu", "mps"):
        with simulate("mps") if device == "mps" else contextlib.nullcontext():
            rewards = [] if is_first_release else [dk.NormalizeReward()]
            env = use("Pendulum-v1", dk.NormalizeObservation(), *rewards, device=device)
            env.append_transform(envs.InitTracker()).rollout(2)
            for transform in list(env.transform)[1:-1]:
                yield f"{type(transform).__name__} {device}", transform
            yield f"Compose {device}", env.transform
            yield f"Compose {device} torch.save", env.transform
            yield f"clone {device} torch.save", env.transform[1].clone()
            env = use("CartPole-v1", device=device)
            yield f"spec {device}", env.observation_spec
    yield "unused", envs.Compose(dk.NormalizeObservation(), dk.FloatAction(), dk.DoubleToFloat(), dk.DeviceCast("cpu"))
    sources = {
        "batch": ("CartPole-v1", {"num_envs": 2, "frame_skip": 2, "info_keys": {"cost": 0.0}}),
        "parallel": ("Pendulum-v1", {"num_envs": 1, "parallel": True}),
        "vector": (gymnasium.vector.SyncVectorEnv([partial(gymnasium.make, "Pendulum-v1")] * 2), {}),
        "stock": (envs.GymEnv("Pendulum-v1"), {}),
        "serial": (partial(envs.GymEnv, "Pendulum-v1"), {"num_envs": 2, "frame_skip": 2}),
    }
    if not is_first_release:
        from pettingzoo.classic import tictactoe_v3

        sources["pettingzoo"] = tictactoe_v3.env(), {}
    for family, (source, options) in sources.items():
        env = use(source, normalizer := dk.NormalizeObservation(), device="cpu", **options)
        yield f"statistics {family}", normalizer
        env.close()
    if (Path(dk.__file__).parent / "libs").exists():  # From 2350b54 on.
        yield from make_stock_samples(sources)


def scaling():
    return envs.RewardScaling(loc=1.0, scale=2.0)


def make_stock_samples(sources):
    """Stock transforms. Each refers to its env, so its pickle names the classes of all that is in that env."""
    sources = {
        **sources,
        "one": ("Blackjack-v1", {"frame_skip": 2}),
    }
    for family, (source, options) in sources.items():
        env = dk.make_env(source, transforms=[counter := envs.StepCounter(2)], device="cpu", **options)
        COLLECTORS.append(dk.make_collector(env, None, frames_per_batch=8, resumable=True))
        next(iter(COLLECTORS[-1]))
        yield f"StepCounter {family}", counter
    make = partial(dk.make_env, "Pendulum-v1", max_steps=2, device="cpu")
    COLLECTORS.append(dk.make_collector(make, None, frames_per_batch=8, workers=1))
    yield "StepCounter workers", COLLECTORS[-1].env.transform[0]
    COLLECTORS[-1].shutdown()
    stock = envs.TransformedEnv(envs.GymEnv("Pendulum-v1"), envs.Compose(scaling(), envs.StepCounter()))
    use(stock, device="cpu"), stock.rollout(2)
    yield "taken", stock.transform[0]
    yield "taken Compose", stock.transform
    inner = dk.make_env("Pendulum-v1", device="cpu", normalize_obs=True)
    outer = envs.TransformedEnv(inner, envs.Compose(scaling(), envs.StepCounter()))
    outer.rollout(2)
    yield "wrapper", outer.transform[0]
    yield "wrapper Compose", outer.transform


def main(path):
    samples = {}
    for name, value in make_samples():
        data = dump(value, name)
        # The releases could attach a loaded transform to a new env only as a clone.
        samples[name] = data, run(load(data, name).clone(), name)
    Path(path).write_bytes(lzma.compress(pickle.dumps(samples)))


if __name__ == "__main__":
    main(sys.argv[1])
