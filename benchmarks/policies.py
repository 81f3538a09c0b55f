"""The headline: one env under the policies that people train, in long batches and short, and with a transform."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl import envs as stock
from torchrl.collectors import Collector
from torchrl.modules import Actor

import torchrl_devicekit as dk
from benchmarks import pairs, table
from benchmarks.timing import Collect, Turns, judged
from benchmarks.trained import CHEETAH, ONE_LAYER, TRAINED, Trained, network, one_layer


class HalveReward(stock.Transform):
    """A transform of the user's, which takes the fallback."""

    def _call(self, next_tensordict: TensorDictBase) -> TensorDictBase:
        return next_tensordict.set("reward", next_tensordict.get("reward") / 2)


def ours(trained: Trained, frames: int, device: torch.device) -> Collect:
    env = dk.make_env(trained.env, device=device, seed=0)
    return iter(dk.make_collector(env, _policy(trained, env, device), frames_per_batch=frames)).__next__


def stock_torchrl(trained: Trained, frames: int, device: torch.device) -> Collect:
    env = stock.TransformedEnv(stock.GymEnv(trained.env, device="cpu"), stock.DoubleToFloat())
    env.set_seed(0)
    devices = {} if device.type == "cpu" else {"policy_device": device, "storing_device": device}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return iter(Collector(env, _policy(trained, env, device), frames_per_batch=frames, **devices)).__next__


def stable_baselines(trained: Trained, frames: int, device: torch.device) -> Collect:
    """Its own collection into its own buffer, on the CPU, with nothing learned."""
    assert trained.stable_baselines is not None
    model = trained.stable_baselines(trained.env, frames)
    model.train = lambda **options: None
    return lambda: model.learn(frames, reset_num_timesteps=False, log_interval=None)


def hand_written(trained: Trained, frames: int, device: torch.device) -> Collect:
    """A Gymnasium loop that stores the same data into preallocated arrays, and checks nothing."""
    act = trained.by_hand(_policy(trained, dk.make_env(trained.env, device=device), device))
    env = gymnasium.make(trained.env)
    discrete = isinstance(env.action_space, gymnasium.spaces.Discrete)
    observation, first = env.reset(seed=0)[0].astype(np.float32), True
    with torch.no_grad():
        examples = {key: value.cpu().numpy() for key, value in act(torch.tensor(observation).to(device), True).items()}
    examples.update(observation=observation, next=observation, reward=np.zeros((), np.float32))
    examples.update(dict.fromkeys(("terminated", "truncated", "done"), np.zeros((), bool)))

    def collect() -> dict[str, torch.Tensor]:
        nonlocal observation, first
        store = {key: np.empty((frames, *value.shape), value.dtype) for key, value in examples.items()}
        for t in range(frames):
            store["observation"][t] = observation
            for key, value in act(torch.from_numpy(observation).to(device), first).items():
                store[key][t] = value.cpu().numpy()
            action = store["action"][t]
            raw, store["reward"][t], terminated, truncated, _ = env.step(int(action.argmax()) if discrete else action)
            store["terminated"][t], store["truncated"][t] = terminated, truncated
            store["done"][t] = first = terminated or truncated
            store["next"][t] = raw
            observation = (env.reset()[0] if first else raw).astype(np.float32)
        return {key: torch.from_numpy(array).to(device) for key, array in store.items()}

    return collect


CONTENDERS: dict[str, Callable[[Trained, int, torch.device], Collect]] = {
    "hand-written": hand_written,
    "SB3": stable_baselines,
    "stock": stock_torchrl,
    "ours": ours,
}


def compare(frames: int, repeats: int, device: torch.device) -> None:
    """In long batches."""
    rows = []
    for name, trained in TRAINED.items():
        names = [other for other in CONTENDERS if other != "SB3" or trained.stable_baselines]
        turns = Turns({other: CONTENDERS[other](trained, frames, device) for other in names}, repeats, device)
        cells = [f"{turns.micros(other, frames):.0f}" if other in names else "" for other in CONTENDERS]
        gains = [f"{turns.ratio(other, 'ours'):.1f}" if other in names else "" for other in ("stock", "SB3")]
        rows.append([name, trained.env, *cells, *gains, *judged(turns.ratio("ours", "hand-written"), 1.3)])
    header = ["policy", "env", *CONTENDERS, "stock / ours", "SB3 / ours", "ours / hand-written", "target", "verdict"]
    table.show(f"µs a frame, median of {repeats} turns", header, rows)


def short_batches(frames: int, repeats: int, device: torch.device) -> None:
    """As DQN and SAC collect."""
    rows, frames = [], max(frames // 5 // 4, 1) * 4
    policies = {name: TRAINED[name] for name in ("Q-values, ε-greedy", "TanhNormal")} | {"one layer": ONE_LAYER}
    for name, trained in policies.items():
        for size in (1, 4):
            collectors = {other: CONTENDERS[other](trained, size, device) for other in ("stock", "ours")}
            turns = Turns({other: _repeated(one, frames // size) for other, one in collectors.items()}, repeats, device)
            cells = [f"{turns.micros(other, frames):.0f}" for other in collectors]
            rows.append([name, trained.env, size, *cells, *judged(turns.ratio("ours", "stock"), 0.35)])
    header = ["policy", "env", "frames_per_batch", "stock", "ours", "ours / stock", "target", "verdict"]
    table.show("µs a frame in short batches", header, rows)


def under_stock_collector(repeats: int) -> None:
    """The stock ``Collector`` on our env with ``normalize_obs=True``, and on a stock env with ``ObservationNorm``."""
    frames, rows = 250, []
    for name in ("Pendulum-v1", "InvertedDoublePendulum-v5"):
        norm = stock.ObservationNorm(in_keys=["observation"], standard_normal=True)
        theirs = stock.TransformedEnv(stock.GymEnv(name, device="cpu"), stock.Compose(norm, stock.DoubleToFloat()))
        theirs.set_seed(0)
        norm.init_stats(frames)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            mine, other = (
                iter(Collector(env, one_layer(env), frames_per_batch=frames)).__next__
                for env in (dk.make_env(name, device="cpu", normalize_obs=True, seed=0), theirs)
            )
        rows.append([name, *pairs.compare(mine, other, frames, repeats, 0.58)])
    table.show("The stock Collector on our env, over the same on a stock env", ["env", *pairs.COLUMNS], rows)


def resumable(repeats: int) -> None:
    """What keeping the running episodes adds to a batch."""
    frames, trained = 1000, TRAINED["TanhNormal"]

    def collector(resumable: bool) -> Collect:
        env = dk.make_env(CHEETAH, device="cpu", seed=0)
        return iter(dk.make_collector(env, trained.modules(env), frames_per_batch=frames, resumable=resumable)).__next__

    turns = 15 * repeats  # The difference is far smaller than the noise of one turn.
    cells = pairs.compare(collector(True), collector(False), frames, turns, 1.05)
    table.show(f"resumable=True over the default: {CHEETAH}, TanhNormal", pairs.COLUMNS, [cells])


def transforms(frames: int, repeats: int, device: torch.device) -> None:
    """What one more transform costs, under the cheapest policy, where it shows most."""

    def collector(before: Any = None, after: Any = None) -> Collect:
        env = dk.make_env(CHEETAH, device=device, seed=0, transforms=[before] if before else [])
        policy = network(17, 6, torch.nn.Tanh()).to(device)
        env = env.append_transform(after) if after else env
        actor = dk.make_collector(env, Actor(policy), frames_per_batch=frames)
        return iter(actor).__next__

    added = {
        "the user's, host side": (collector(before=HalveReward()), 1.7),
        "the user's, device side": (collector(after=HalveReward()), 1.7),
        "ClipTransform": (collector(after=stock.ClipTransform(["observation"], low=-5.0, high=5.0)), 1.25),
    }
    turns = Turns({"none": collector(), **{name: collect for name, (collect, _) in added.items()}}, repeats, device)
    rows = [
        [n, f"{turns.micros(n, frames):.0f}", *judged(turns.ratio(n, "none"), most)] for n, (_, most) in added.items()
    ]
    header = ["transform", "µs a frame", "over none", "target", "verdict"]
    table.show(
        f"One more transform: {CHEETAH}", header, [["none", f"{turns.micros('none', frames):.0f}", "", "", ""], *rows]
    )


def _policy(trained: Trained, env: stock.EnvBase, device: torch.device) -> Any:
    policy = trained.modules(env)
    return None if policy is None else policy.to(device)


def _repeated(collect: Collect, times: int) -> Collect:
    return lambda: [collect() is None for _ in range(times)]
