"""The ways to collect a batch. Each builds what it needs, and returns a function that collects one on the device."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecNormalize
from tensordict.nn import TensorDictModule
from torchrl import envs as stock
from torchrl.collectors import Collector

import torchrl_devicekit as dk
from benchmarks.tasks import Task
from benchmarks.timing import Collect

MAX_STEPS = 1000


def our_env(task: Task) -> stock.EnvBase:
    count = None if task.envs == 1 else task.envs
    return dk.make_env(
        task.make, device=task.device, num_envs=count, normalize_obs=task.normalised, max_steps=MAX_STEPS, seed=0
    )


def stock_env(task: Task) -> stock.EnvBase:
    """On the host, since stock TorchRL cannot put these on MPS. Its loops move the data for the policy."""

    def one() -> stock.EnvBase:
        return stock.GymWrapper(task.make(), device="cpu")

    norm = [stock.ObservationNorm(in_keys=["observation"], standard_normal=True)] if task.normalised else []
    base = one() if task.envs == 1 else stock.SerialEnv(task.envs, one)
    env = stock.TransformedEnv(base, stock.Compose(*norm, stock.DoubleToFloat(), stock.StepCounter(MAX_STEPS)))
    env.set_seed(0)
    if norm:
        norm[0].init_stats(200, reduce_dim=tuple(range(env.ndim + 1)), cat_dim=env.ndim)
    return env


def policy(task: Task, on_stock_env: bool = False) -> TensorDictModule:
    key = "pixels" if on_stock_env and not task.normalised else "observation"
    return TensorDictModule(task.network(), [key], ["action"])


def our_rollout(task: Task) -> Collect:
    return partial(our_env(task).rollout, task.steps, policy(task), break_when_any_done=False)


def stock_rollout(task: Task) -> Collect:
    across = task.device.type != "cpu"
    run = partial(stock_env(task).rollout, task.steps, policy(task, on_stock_env=True), break_when_any_done=False)
    return lambda: run(auto_cast_to_device=across).to(task.device)


def our_collector(task: Task) -> Collect:
    return iter(dk.make_collector(our_env(task), policy(task), frames_per_batch=task.frames)).__next__


def stock_collector(task: Task, build: Callable[[Task], stock.EnvBase] = stock_env) -> Collect:
    devices = {} if task.device.type == "cpu" else {"policy_device": task.device, "storing_device": task.device}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        acting = policy(task, on_stock_env=build is stock_env)
        return iter(Collector(build(task), acting, frames_per_batch=task.frames, **devices)).__next__


def stable_baselines(task: Task) -> Collect:
    """SB3's envs under a bare loop: its own rollout buffer and policy classes would add to the time."""
    env: VecEnv = DummyVecEnv([task.make] * task.envs)
    env = VecNormalize(env, norm_reward=False) if task.normalised else env
    env.seed(0)
    network, observation = task.network(), env.reset()

    def collect() -> Any:
        nonlocal observation
        store = _storage(task, env.observation_space, env.action_space, (task.envs,))
        for t in range(task.steps):
            store["observation"][t] = observation
            action = network(torch.from_numpy(store["observation"][t]).to(task.device)).cpu().numpy()
            observation, store["reward"][t], store["terminated"][t], _ = env.step(action)
            store["action"][t], store["next"][t] = action, observation
        return _sent(store, task)

    return collect


def hand_written(task: Task) -> Collect:
    """A Gymnasium loop that normalises, casts and stores, and checks nothing."""
    envs, network, single = [task.make() for _ in range(task.envs)], task.network(), task.envs == 1
    first = np.stack([env.reset(seed=index)[0] for index, env in enumerate(envs)])
    normalise = _RunningNormaliser(first.shape[1:]) if task.normalised else lambda values: values
    observation = normalise(first[0] if single else first)

    def step_one(store: dict[str, Any], t: int, action: Any) -> Any:
        raw, store["reward"][t], terminated, truncated, _ = envs[0].step(action)
        store["terminated"][t], store["truncated"][t] = terminated, truncated
        store["next"][t] = following = normalise(raw)
        return normalise(envs[0].reset()[0]) if terminated or truncated else following

    def step_all(store: dict[str, Any], t: int, actions: Any) -> Any:
        steps = [env.step(action) for env, action in zip(envs, actions, strict=True)]
        raw, store["reward"][t], store["terminated"][t], store["truncated"][t], _ = zip(*steps, strict=True)
        store["next"][t] = following = normalise(np.array(raw))
        if ended := np.flatnonzero(store["terminated"][t] | store["truncated"][t]).tolist():
            following[ended] = normalise(np.array([envs[index].reset()[0] for index in ended]))
        return following

    def collect() -> Any:
        nonlocal observation
        store = _storage(task, envs[0].observation_space, envs[0].action_space, () if single else (task.envs,))
        for t in range(task.steps):
            store["observation"][t] = observation
            store["action"][t] = action = (
                network(torch.from_numpy(store["observation"][t]).to(task.device)).cpu().numpy()
            )
            observation = (step_one if single else step_all)(store, t, action)
        return _sent(store, task)

    return collect


class _RunningNormaliser:
    def __init__(self, shape: tuple[int, ...]) -> None:
        self.count, self.mean, self.m2 = 0, np.zeros(shape), np.zeros(shape)

    def __call__(self, values: Any) -> Any:
        single, delta = values.ndim == self.mean.ndim, values - self.mean
        self.count += 1 if single else len(values)
        self.mean += (delta if single else delta.sum(0)) / self.count
        centred = values - self.mean
        self.m2 += delta * centred if single else (delta * centred).sum(0)
        return centred / np.sqrt(self.m2 / self.count + 1e-8)


def _storage(task: Task, observations: Any, actions: Any, batch: tuple[int, ...]) -> dict[str, Any]:
    observation = (observations.shape, np.float32 if task.normalised else np.uint8)
    fields: dict[str, Any] = {"observation": observation, "next": observation, "action": (actions.shape, np.float32)}
    fields |= {"reward": ((), np.float32), "terminated": ((), bool), "truncated": ((), bool)}
    return {name: np.zeros((task.steps, *batch, *shape), dtype) for name, (shape, dtype) in fields.items()}


def _sent(store: dict[str, Any], task: Task) -> dict[str, torch.Tensor]:
    return {name: torch.from_numpy(array).to(task.device) for name, array in store.items()}


CONTENDERS: dict[str, Callable[[Task], Collect]] = {
    "hand-written": hand_written,
    "SB3": stable_baselines,
    "stock rollout": stock_rollout,
    "stock Collector": stock_collector,
    "our rollout": our_rollout,
    "Collector, our env": partial(stock_collector, build=our_env),
    "make_collector": our_collector,
}
