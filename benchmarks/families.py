"""PettingZoo and dm_control beside hand-written loops, and TorchRL's own envs beside stock TorchRL, on the CPU."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl import envs as stock
from torchrl.collectors import Collector
from torchrl.modules import MLP

import torchrl_devicekit as dk
from benchmarks import pairs
from benchmarks.timing import Collect

_FLAGS = ("terminated", "truncated")


def spread() -> Any:
    from mpe2 import simple_spread_v4

    return simple_spread_v4.parallel_env(continuous_actions=True)


def cheetah() -> Any:
    from dm_control import suite

    logging.getLogger("absl").setLevel(logging.ERROR)  # MuJoCo warns of the model at every reset.
    return suite.load("cheetah", "run", {"random": 0})


def navigation() -> Any:
    import vmas

    return vmas.make_env("navigation", num_envs=10, max_steps=100, n_agents=2, collisions=False)


def network(inputs: int, outputs: int) -> MLP:
    """Two hidden layers of 64, with the same weights each time. It joins its inputs, and gives values from 0 to 1."""
    torch.manual_seed(0)
    return MLP(inputs, outputs, num_cells=[64, 64]).append(nn.Sigmoid())


class OwnClass(nn.Module):
    """The same network in a class that the engine does not know, and so calls through torch."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(*network(inputs, outputs))

    def forward(self, *parts: torch.Tensor) -> torch.Tensor:
        return self.layers(torch.cat(parts, -1))


def policy(env: stock.EnvBase, keys: list[Any], kind: Any = network) -> TensorDictModule | None:
    """Random actions, if there are no ``keys`` to read."""
    if not keys:
        return None
    inputs = sum(env.observation_spec[key].shape[-1] for key in keys)
    return TensorDictModule(kind(inputs, env.full_action_spec[env.action_key].shape[-1]), keys, [env.action_key])


def ours(make: Callable[[], Any], keys: list[Any], frames: int, kind: Any = network) -> Collect:
    env = dk.make_env(make(), device="cpu", seed=0)
    return iter(dk.make_collector(env, policy(env, keys, kind), frames_per_batch=frames)).__next__


def spread_loop(frames: int) -> Collect:
    """It stacks the agents, casts and stores, and checks nothing."""
    env = spread()
    agents, seen = env.possible_agents, env.reset(seed=0)[0]
    size, actions = len(seen[agents[0]]), env.action_space(agents[0]).shape[0]
    act = nn.Sequential(*network(size, actions))

    def collect() -> Any:
        nonlocal seen
        store = _storage((frames, len(agents)), observation=size, next=size, action=actions)
        for t in range(frames):
            store["observation"][t] = [seen[agent] for agent in agents]
            store["action"][t] = action = act(torch.from_numpy(store["observation"][t])).numpy()
            seen, *results, _ = env.step(dict(zip(agents, action, strict=True)))
            for name, values in zip(("next", "reward", *_FLAGS), (seen, *results), strict=True):
                store[name][t] = [values[agent] for agent in agents]
            if not env.agents:
                seen = env.reset()[0]
        return {name: torch.from_numpy(array) for name, array in store.items()}

    return collect


def cheetah_loop(frames: int) -> Collect:
    """It joins the observation's parts, casts and stores, and checks nothing."""
    env = cheetah()
    step = env.reset()
    seen = np.concatenate(list(step.observation.values()))
    actions = env.action_spec().shape[0]
    act = nn.Sequential(*network(len(seen), actions))

    def collect() -> Any:
        nonlocal seen
        store = _storage((frames,), observation=len(seen), next=len(seen), action=actions)
        for t in range(frames):
            store["observation"][t] = seen
            store["action"][t] = action = act(torch.from_numpy(store["observation"][t])).numpy()
            step = env.step(action)
            store["next"][t] = seen = np.concatenate(list(step.observation.values()))
            store["reward"][t] = step.reward
            if step.last():
                store["truncated" if step.discount else "terminated"][t] = True
                seen = np.concatenate(list(env.reset().observation.values()))
        return {name: torch.from_numpy(array) for name, array in store.items()}

    return collect


#: The raw env, the keys that the policy reads, and the loop.
RAW: dict[str, tuple[Callable[[], Any], list[Any], Callable[[int], Collect]]] = {
    "MPE simple_spread": (spread, [("agent", "observation")], spread_loop),
    "dm_control cheetah-run": (cheetah, ["position", "velocity"], cheetah_loop),
}
#: The TorchRL env, and the keys that the policy reads.
ADAPTED: dict[str, tuple[Callable[[], stock.EnvBase], list[Any]]] = {
    "PettingZooWrapper": (lambda: stock.PettingZooWrapper(spread(), use_mask=True), [("agent", "observation")]),
    "DMControlWrapper": (lambda: stock.DMControlWrapper(cheetah()), ["position", "velocity"]),
    "VmasWrapper, 10 envs": (lambda: stock.VmasWrapper(navigation()), [("agents", "observation")]),
    "PendulumEnv": (lambda: stock.PendulumEnv().append_transform(_angles()), ["observation"]),
    "TicTacToeEnv, random": (stock.TicTacToeEnv, []),
}


def measure(frames: int, repeats: int) -> pairs.Table:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The stock wrappers warn of every version that TorchRL was not tested with.
        rows = [*_raw(frames // 4, repeats), *_adapted(max(frames // 200, 1) * 10, repeats)]
    return f"CPU time, median of {repeats} paired turns", ["env", "ours", "other", *pairs.COLUMNS], rows


def _raw(frames: int, repeats: int) -> Iterator[list[object]]:
    for name, (make, keys, loop) in RAW.items():
        for kind, label in ((network, "MLP"), (OwnClass, "own class")) if _builds(name, make) else ():
            cells = pairs.compare(ours(make, keys, frames, kind), loop(frames), frames, repeats, 1.4)
            yield [name, f"make_collector, {label}", "hand-written", *cells]


def _adapted(frames: int, repeats: int) -> Iterator[list[object]]:
    for name, (make, keys) in ADAPTED.items():
        if not _builds(name, make):
            continue
        env, theirs = dk.make_env(make(), device="cpu"), make()
        if any(spec.dtype == torch.float64 for spec in theirs.observation_spec.values(True, True)):
            theirs = theirs.append_transform(stock.DoubleToFloat())
        steps = frames // env.batch_size.numel()
        mine, other = (partial(e.rollout, steps, policy(e, keys), break_when_any_done=False) for e in (env, theirs))
        yield [name, "rollout", "stock rollout", *pairs.compare(mine, other, frames, repeats, 1.0)]
        collect = iter(Collector(theirs, policy(theirs, keys), frames_per_batch=frames)).__next__
        cells = pairs.compare(ours(make, keys, frames), collect, frames, repeats, 1.0)
        yield [name, "make_collector", "stock Collector", *cells]


def _angles() -> stock.Transform:
    keys = ["th", "thdot"]
    unsqueeze = stock.UnsqueezeTransform(-1, in_keys=keys, in_keys_inv=keys)
    return stock.Compose(unsqueeze, stock.CatTensors(keys, "observation", del_keys=False))


def _builds(name: str, make: Callable[[], Any]) -> bool:
    try:
        make()
    except ImportError as error:
        print(f"{name} is left out: {error}")
        return False
    return True


def _storage(rows: tuple[int, ...], **sizes: int) -> dict[str, Any]:
    floats = {name: np.zeros((*rows, size), np.float32) for name, size in sizes.items()}
    return {**floats, "reward": np.zeros(rows, np.float32), **{flag: np.zeros(rows, bool) for flag in _FLAGS}}
