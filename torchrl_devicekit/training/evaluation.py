"""``evaluate``: whole episodes without exploration, each with a seed of its own."""

from __future__ import annotations

import contextlib
import itertools
import sys
import threading
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import nn
from torchrl.checkpoint import GlobalRNGState
from torchrl.collectors import BaseCollector
from torchrl.envs import Compose, EnvBase, ExplorationType, TransformedEnv, set_exploration_type

from torchrl_devicekit.compat import torchrl_compat, training_compat
from torchrl_devicekit.core.arguments import require_count
from torchrl_devicekit.core.devices import HOST, is_host
from torchrl_devicekit.core.dtypes import to_array, to_env_flags
from torchrl_devicekit.core.keys import as_path
from torchrl_devicekit.core.layers import list_layers
from torchrl_devicekit.core.transfer import move_tensordict
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.state import sub_envs
from torchrl_devicekit.state.values.generators import seed_global_generators
from torchrl_devicekit.state.values.tensors import compute_checksum
from torchrl_devicekit.training import objects
from torchrl_devicekit.training.freezing import Returns, copy_policy, freeze
from torchrl_devicekit.transforms.observation_keys import list_info_keys

#: The time between two lines of progress.
PROGRESS_SECONDS = 10.0
#: Atari's episodes, the longest of the usual tasks, end within 27,000 steps.
LONG_EPISODE = 30_000


def evaluate(
    env: EnvBase,
    policy: Callable[..., Any] | None,
    episodes: int = 10,
    seed: int = 0,
    statistics: EnvBase | BaseCollector | None = None,
    max_steps: int | None = None,
) -> TensorDictBase:
    """Run whole episodes without exploration, and return a row for each.

    A batch of envs runs them in rounds, so the result is the same for any ``num_envs``, unless the policy or the env
    draws from a global generator. The normalisers are frozen. A module acts as a copy in ``eval()`` mode, and a
    recurrent one gets the primers that the env lacks. A function or a method is called as it is. Every ten seconds,
    a line on stderr shows the progress.

    The global generators are seeded and then put back, and a collector that runs under ``start()`` is paused meanwhile.
    Outside the main thread, or if that collector cannot be paused, they are neither seeded nor put back.

    Args:
        env: An env that no open collector uses. It stays open.
        policy: A module or a function on the env's device. ``None`` takes legal random actions, which depend on
            ``num_envs``.
        episodes: The number of episodes.
        seed: Episode ``i`` has the seed ``seed + i``.
        statistics: A training env or its collector, whose statistics the env's normalisers use for this call. An env
            with TorchRL's ``VecNorm`` loads that env's whole state.
        max_steps: The length at which an episode is cut. Without it, one that passes 30,000 steps gives a warning.

    Returns:
        A TensorDict on the host with ``"return"``, ``"length"`` and the last step's ``info_keys``. A return is the sum
        of the rewards before any ``NormalizeReward``, and has a reward's shape. Each group of agents has its own, as
        ``(group, "return")``, and ``"return"`` is then the sum over all agents.

    Raises:
        DeviceKitError: If a collector uses the env, its batch cannot take a seed for each env, its normalisers differ
            from those of ``statistics`` or have none at all, or it keeps running statistics that cannot be frozen.

    Example:
        >>> from torchrl_devicekit import make_env
        >>> evaluate(make_env("Pendulum-v1", num_envs=2), None, episodes=3, max_steps=5)["length"].flatten()
        tensor([5, 5, 5])
    """
    source = statistics.env if isinstance(statistics, BaseCollector) and hasattr(statistics, "env") else statistics
    _require_arguments(env, policy, source)
    require_count("episodes", episodes)
    require_count("seed", seed, least=0)
    if max_steps is not None:
        require_count("max_steps", max_steps)
    no_exploration = set_exploration_type(ExplorationType.DETERMINISTIC, thread_local=True)
    with _borrow_generators(env) as seed_all, freeze(env, source) as unscaled, no_exploration, torch.no_grad():
        if isinstance(policy, nn.Module):
            policy = copy_policy(policy)
            if any(hasattr(module, "make_tensordict_primer") for module in policy.modules()):
                env = TransformedEnv(
                    env, Compose(*training_compat.list_missing_primers(env, policy)), auto_unwrap=False
                )
        act = env.rand_action if policy is None else torchrl_compat.as_policy(policy, env, False)
        rows: list[TensorDictBase] = []
        shown = time.monotonic()
        while len(rows) < episodes:
            seed_all(int(seed) + len(rows))
            for length in _run_round(env, act, unscaled, rows, episodes, max_steps):
                if time.monotonic() - shown >= PROGRESS_SECONDS:
                    shown = time.monotonic()
                    print(f"evaluate: {len(rows)} of {episodes} episodes, step {length:,}", file=sys.stderr)
                if length == LONG_EPISODE and max_steps is None:
                    warnings.warn(
                        f"An episode has taken {length:,} steps. If it has no end, pass max_steps.", stacklevel=2
                    )
    return torch.stack(rows)


def _require_arguments(env: object, policy: object, source: object) -> None:
    if not isinstance(env, EnvBase):
        raise DeviceKitError(f"env is {env!r:.60}, expected a TorchRL env. Pass it through make_env.")
    if policy is not None and not callable(policy):
        raise DeviceKitError(f"policy is {policy!r:.60}, expected a module, a function or None.")
    if source is not None and not isinstance(source, EnvBase):
        raise DeviceKitError(f"statistics is {source!r:.60}, expected the training env or its open collector.")
    if any(layer.collector is not None and not layer.collector.closed for layer in list_layers(env)):
        raise DeviceKitError(
            "An open collector uses this env, and seeding it would repeat training's episodes. Evaluate on a second "
            "env, and pass this one as statistics."
        )


def _seed(env: EnvBase, with_globals: bool, first: int) -> None:
    try:
        sub_envs.set_seed(env, [first + index for index in range(env.batch_size.numel())])
    except DeviceKitError as error:
        raise DeviceKitError(
            f"evaluate needs a seed for each env, which a {type(list_layers(env)[-1]).__name__} batch cannot take. "
            "Evaluate on a single env, or pass make_env a function for one env, with num_envs."
        ) from error
    if with_globals:
        seed_global_generators(first)
        if not is_host(env.device):
            torch.manual_seed(first)


@contextlib.contextmanager
def _borrow_generators(env: EnvBase) -> Iterator[Callable[[int], None]]:
    """Yield a function that seeds a round. It seeds the global generators too, if training cannot draw meanwhile."""
    with contextlib.ExitStack() as stack:
        is_alone = threading.current_thread() is threading.main_thread()
        try:
            for collector in training_compat.list_started_collectors() if is_alone else ():
                stack.enter_context(collector.pause())
        except (DeviceKitError, NotImplementedError):  # Under its device_lock, or a stock collector.
            is_alone = False
        before = objects.save_part(generators := GlobalRNGState())
        if is_alone:
            stack.callback(objects.load_part, generators, before)
        yield partial(_seed, env, is_alone)
        _seed(env, False, compute_checksum(before) // 2)  # Or its later episodes would repeat after each evaluation.


def _run_round(
    env: EnvBase, act: Callable[..., Any], unscaled: Returns, rows: list[Any], episodes: int, max_steps: int | None
) -> Iterator[int]:
    """Run an episode in each env, yield the length after each step, and add the ``rows`` that are still wanted.

    An env that has ended goes on, and is not looked at.
    """
    count, info_keys = env.batch_size.numel(), list_info_keys(env)
    wanted = min(count, episodes - len(rows))
    done_key = min((key for key in env.done_keys if as_path(key)[-1] == "done"), key=lambda key: len(as_path(key)))
    ended: dict[int, TensorDictBase] = {}
    returns: Returns = defaultdict(float)
    unscaled.clear()
    data = env.reset()
    for length in itertools.count(1):
        stepped, data = torchrl_compat.run_step_mdp(env, env.step(act(data)))
        outputs = stepped["next"]
        for key in env.reward_keys:
            returns[key] += to_array(outputs[key]).astype(np.float64)
        done = to_env_flags(outputs[done_key], count)
        for index in set(np.flatnonzero(done[:wanted] | (length == max_steps)).tolist()) - set(ended):
            ended[index] = _make_row(outputs.select(*info_keys, strict=False), returns | unscaled, length, index)
        if len(ended) == wanted:
            break
        data = env.maybe_reset(data) if done.any() else data
        yield length
    rows.extend(ended[index] for index in range(wanted))


def _make_row(info: TensorDictBase, returns: Returns, length: int, index: int) -> TensorDictBase:
    place = tuple(map(int, np.unravel_index(index, info.batch_size)))
    row = move_tensordict(info, HOST)[place].clone()
    for key, value in returns.items():
        *group, name = as_path(key)
        row[(*group, "return" if name == "reward" else f"{name}_return")] = torch.from_numpy(value[place]).float()
    by_group = [value[place] for key, value in returns.items() if as_path(key)[-1] == "reward"]
    if by_group and "reward" not in returns:
        by_agent = np.concatenate([each.reshape(-1, each.shape[-1]) for each in by_group])
        row["return"] = torch.from_numpy(by_agent.sum(0)).float()
    row["length"] = torch.tensor([length], device=HOST)
    return row
