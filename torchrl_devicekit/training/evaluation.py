"""``evaluate``: whole episodes without exploration, each with a seed of its own."""

from __future__ import annotations

import contextlib
import itertools
import sys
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
from torchrl_devicekit.compat.torchrl_compat import Policy
from torchrl_devicekit.core.arguments import require_count
from torchrl_devicekit.core.arrays import Array
from torchrl_devicekit.core.devices import HOST, is_host
from torchrl_devicekit.core.dtypes import to_array, to_env_flags
from torchrl_devicekit.core.flat import as_array
from torchrl_devicekit.core.keys import Key, as_path
from torchrl_devicekit.core.layers import list_layers
from torchrl_devicekit.core.transfer import move_tensordict
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.state import sub_envs
from torchrl_devicekit.state.values.generators import seed_global_generators
from torchrl_devicekit.state.values.tensors import compute_checksum
from torchrl_devicekit.training import freezing, parts
from torchrl_devicekit.transforms import NormalizeReward
from torchrl_devicekit.transforms.observation_keys import list_info_keys

#: The time between two lines of progress.
PROGRESS_SECONDS = 10.0
#: Atari's episodes, the longest of the usual tasks, end within 27,000 steps.
LONG_EPISODE = 30_000

#: The sum of each reward over the running episodes, with a row for each env.
Returns = defaultdict[Key, Any]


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
    draws from a global generator. Those are seeded, and put back afterwards. The normalisers are frozen. A module acts
    as a copy in ``eval()`` mode, and a recurrent one gets the primers that the env lacks. A function is called as it
    is. Every ten seconds, a line on stderr shows the progress.

    Args:
        env: An env that no open collector uses. It stays open.
        policy: A module or a function on the env's device. ``None`` takes legal random actions.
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
            from those of ``statistics``, or it keeps running statistics that cannot be frozen.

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
    with (
        _seed_apart(env),
        freezing.freeze(env, source),
        _sum_unscaled_rewards(env) as unscaled,
        set_exploration_type(ExplorationType.DETERMINISTIC, thread_local=True),
        torch.no_grad(),
    ):
        if isinstance(policy, nn.Module):
            policy = freezing.copy_policy(policy)
            env = _add_primers(env, policy)
        act = env.rand_action if policy is None else torchrl_compat.as_policy(policy, env, False)
        rounds, rows = _Rounds(env, act, unscaled, episodes, max_steps), []
        for first in range(0, episodes, env.batch_size.numel()):
            rows += rounds.run(first, seed)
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


def _seed(env: EnvBase, first: int) -> None:
    try:
        sub_envs.set_seed(env, [first + index for index in range(env.batch_size.numel())])
    except DeviceKitError as error:
        raise DeviceKitError(
            f"evaluate needs a seed for each env, which a {type(list_layers(env)[-1]).__name__} batch cannot take. "
            "Evaluate on a single env, or pass make_env a function for one env, with num_envs."
        ) from error
    seed_global_generators(first)
    if not is_host(env.device):
        torch.manual_seed(first)


@contextlib.contextmanager
def _seed_apart(env: EnvBase) -> Iterator[None]:
    """Put the global generators back after the block, and keep the env's later episodes from repeating."""
    before = parts.save_part(generators := GlobalRNGState())
    try:
        yield
        _seed(env, compute_checksum(before) // 2)
    finally:
        parts.load_part(generators, before)


def _add_primers(env: EnvBase, policy: nn.Module) -> EnvBase:
    is_recurrent = any(hasattr(module, "make_tensordict_primer") for module in policy.modules())
    missing = training_compat.list_missing_primers(env, policy) if is_recurrent else []
    return TransformedEnv(env, Compose(*missing), auto_unwrap=False) if missing else env


class _Rounds:
    """Runs one episode in each env of a batch at a time. An env that has ended goes on, and is not looked at."""

    def __init__(self, env: EnvBase, act: Policy, unscaled: Returns, episodes: int, max_steps: int | None) -> None:
        self._env, self._act, self._unscaled, self._episodes, self._max_steps = env, act, unscaled, episodes, max_steps
        self._info_keys = list_info_keys(env)
        self._done_key = min(
            (key for key in env.done_keys if as_path(key)[-1] == "done"), key=lambda k: len(as_path(k))
        )
        self._shown = time.monotonic()

    def run(self, first: int, seed: int) -> list[TensorDictBase]:
        """Return the rows of episode ``first`` and of those that run beside it."""
        env, count = self._env, self._env.batch_size.numel()
        wanted = min(count, self._episodes - first)
        rows: dict[int, TensorDictBase] = {}
        returns: Returns = defaultdict(float)
        _seed(env, seed + first)
        self._unscaled.clear()
        data = env.reset()
        for length in itertools.count(1):
            stepped, data = torchrl_compat.run_step_mdp(env, env.step(self._act(data)))
            outputs = stepped["next"]
            for key in env.reward_keys:
                returns[key] += to_array(outputs[key]).astype(np.float64)
            done = to_env_flags(outputs[self._done_key], count)
            for index in set(np.flatnonzero(done[:wanted] | (length == self._max_steps)).tolist()) - set(rows):
                info = outputs.select(*self._info_keys, strict=False)
                rows[index] = _make_row(info, returns | self._unscaled, length, index)
            if len(rows) == wanted:
                break
            data = env.maybe_reset(data) if done.any() else data
            self._report(first + len(rows), length)
        return [rows[index] for index in range(wanted)]

    def _report(self, ended: int, length: int) -> None:
        if time.monotonic() - self._shown >= PROGRESS_SECONDS:
            self._shown = time.monotonic()
            print(f"evaluate: {ended} of {self._episodes} episodes, step {length:,}", file=sys.stderr)
        if length == LONG_EPISODE and self._max_steps is None:
            message = f"An episode has not ended in {length:,} steps. If the env has no end, pass max_steps."
            warnings.warn(message, stacklevel=4)


@contextlib.contextmanager
def _sum_unscaled_rewards(env: EnvBase) -> Iterator[Returns]:
    """Sum each reward as it enters the first ``NormalizeReward`` that writes it. Clipping leaves no way back."""
    sums: Returns = defaultdict(float)
    first: dict[Key, NormalizeReward] = {}

    def add_and_scale(normalizer: NormalizeReward, outputs: Any, targets: Any, *others: Any) -> None:
        targets = list(targets)
        for in_key, out_key, _ in targets:
            if first.setdefault(out_key, normalizer) is normalizer:
                sums[out_key] += as_array(outputs[in_key]).astype(np.float64)
        type(normalizer).process_step(normalizer, outputs, targets, *others)

    with contextlib.ExitStack() as stack:
        for normalizer in freezing.list_transforms(env, NormalizeReward):
            vars(normalizer)["process_step"] = partial(add_and_scale, normalizer)
            stack.callback(vars(normalizer).pop, "process_step")
        yield sums


def _make_row(info: TensorDictBase, returns: dict[Key, Array], length: int, index: int) -> TensorDictBase:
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
